"""The detector as an ONNX file."""

import io
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lockstep import UsageError, notice
from lockstep.run.exporter import Exporter, Inputs

# Rounding can tip a box over the score's threshold, or change which of two equal rivals is suppressed.
UNMATCHED_SHARE = 0.05
MATCH = 1e-4


class Detections(NamedTuple):
    """A row for each detection in a batch. `picture` is its picture's place in the batch."""

    picture: Tensor
    boxes: Tensor
    labels: Tensor
    scores: Tensor


class OnePicture(nn.Module):
    """torchvision's detector, with a tensor in and tensors out."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, picture: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        (found,) = self.net([picture])
        return found["boxes"], found["labels"], found["scores"]


class EachPicture(nn.Module):
    """A trace of the detector fixes the number of pictures. This loop, once scripted, leaves it free."""

    def __init__(self, detect: nn.Module) -> None:
        super().__init__()
        self.detect = detect

    def forward(self, pictures: Tensor) -> Detections:
        places, labels = torch.zeros(0, dtype=torch.long), torch.zeros(0, dtype=torch.long)
        boxes, scores = torch.zeros(0, 4), torch.zeros(0)
        for at in range(pictures.size(0)):
            own_boxes, own_labels, own_scores = self.detect(pictures[at])
            places = torch.cat([places, torch.ones_like(own_labels) * at])
            boxes = torch.cat([boxes, own_boxes])
            labels = torch.cat([labels, own_labels])
            scores = torch.cat([scores, own_scores])
        return Detections(places, boxes, labels, scores)


class DetectorExporter(Exporter):
    """Uses the TorchScript exporter, the only one for which torchvision's detectors are written."""

    def __init__(self, net: nn.Module) -> None:
        self.detect = OnePicture(net).eval()
        super().__init__(EachPicture(self.detect).eval())
        self.free_axes = {"pictures": {2: "height", 3: "width"}}

    def inputs_in(self, batch: Any) -> Sequence[Tensor]:
        images = batch[0]
        height, width = (min(image.shape[axis] for image in images) for axis in (1, 2))
        return [torch.stack([image[:, :height, :width] for image in images])]

    def to_program(self, example: Inputs) -> Any:
        raise UsageError("torch.export cannot follow torchvision's detectors. Use output=model.onnx.")

    def to_onnx(self, example: Inputs) -> bytes:
        scripted = torch.jit.script(EachPicture(torch.jit.trace(self.detect, example[0][0], check_trace=False)))
        axes, content = self.axes(example), io.BytesIO()
        torch.onnx.export(
            scripted,
            example,
            content,  # type: ignore[arg-type]
            input_names=list(axes),
            output_names=list(Detections._fields),
            dynamic_axes=axes | {name: {0: "detections"} for name in Detections._fields},
            opset_version=17,
            dynamo=False,
        )
        return content.getvalue()

    def difference(self, found: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> float:
        """Each detection is compared with its nearest counterpart, since equal scores come in any order."""
        own, wanted = Detections(*found.values()), Detections(*expected.values())
        if not len(own.scores) or not len(wanted.scores):
            notice(
                "The model finds nothing in some of the pictures, which shows little. Try data.images=DIR.", once=True
            )
            return torch.inf if len(own.scores) or len(wanted.scores) else 0.0
        scale = wanted.boxes.max().clamp(min=1)
        rows = [torch.column_stack(each._replace(boxes=each.boxes / scale)) for each in (own, wanted)]
        gaps = torch.cdist(rows[0], rows[1], p=torch.inf)
        nearest = torch.cat([gaps.amin(0), gaps.amin(1)])
        if unmatched := int((nearest > MATCH).sum()):
            if unmatched > UNMATCHED_SHARE * len(nearest):
                return float(nearest.max())
            notice(f"{unmatched} of the {len(nearest)} detections of the file and the model have no counterpart.")
        return float(nearest[nearest <= MATCH].max())
