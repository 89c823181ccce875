"""The detector as an ONNX file."""

import io
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from lockstep import UsageError, notice
from lockstep.run.exporter import Exporter, Inputs

# Rounding can tip a box over the score's threshold, or change which of two equal rivals is suppressed.
UNMATCHED_SHARE = 0.05
MATCH = 1e-4  # the largest gap between two detections that count as the same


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
        places = torch.zeros(0, dtype=torch.long)
        labels = torch.zeros(0, dtype=torch.long)
        boxes = torch.zeros(0, 4)
        scores = torch.zeros(0)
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
        """Return the batch's pictures as one tensor, cut to the size of the smallest."""
        images = batch[0]
        height = min(image.shape[1] for image in images)
        width = min(image.shape[2] for image in images)
        return [torch.stack([image[:, :height, :width] for image in images])]

    def to_program(self, example: Inputs) -> NoReturn:
        raise UsageError("torch.export cannot follow torchvision's detectors. Use output=model.onnx.")

    def to_onnx(self, example: Inputs) -> bytes:
        first_picture = example[0][0]
        traced = torch.jit.trace(self.detect, first_picture, check_trace=False)
        scripted = torch.jit.script(EachPicture(traced))
        axes = self.axes(example)
        content = io.BytesIO()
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
        own = Detections(*found.values())
        wanted = Detections(*expected.values())
        if not len(own.scores) or not len(wanted.scores):
            notice(
                "The model finds nothing in some of the pictures, which shows little. Try data.images=DIR.", once=True
            )
            return torch.inf if len(own.scores) or len(wanted.scores) else 0.0
        scale = wanted.boxes.max().clamp(min=1)
        rows = [torch.column_stack(each._replace(boxes=each.boxes / scale)) for each in (own, wanted)]
        gaps = torch.cdist(rows[0], rows[1], p=torch.inf)
        nearest = torch.cat([gaps.amin(0), gaps.amin(1)])
        unmatched = int((nearest > MATCH).sum())
        if unmatched > UNMATCHED_SHARE * len(nearest):
            return float(nearest.max())
        if unmatched:
            notice(f"{unmatched} of the {len(nearest)} detections of the file and the model have no counterpart.")
        return float(nearest[nearest <= MATCH].max())
