"""Pictures with boxes for Weights & Biases, whose viewer can filter them by class and by score."""

from collections.abc import Sequence
from itertools import islice
from typing import TYPE_CHECKING

from torch import Tensor
from torchvision.transforms.functional import to_pil_image

from lockstep_examples.detection.outputs import Outputs

if TYPE_CHECKING:
    import wandb

MOST_PICTURES = 100


def box_overlays(outputs: Outputs, classes: Sequence[str]) -> list["wandb.Image"]:
    """Return each picture with a layer of predicted boxes and a layer of true ones."""
    import wandb

    overlays = []
    rows = zip(outputs["image"], outputs["prediction"], outputs["target"], strict=True)
    for image, found, true in islice(rows, MOST_PICTURES):
        layers = {
            "prediction": _layer(classes, found["boxes"], found["labels"], found["scores"]),
            "target": _layer(classes, true["boxes"], true["labels"]),
        }
        overlays.append(wandb.Image(to_pil_image(image.float().clamp(0, 1)), boxes=layers))
    return overlays


def _layer(classes: Sequence[str], boxes: Tensor, labels: Tensor, scores: Tensor | None = None) -> dict[str, object]:
    entries = []
    for at, (x1, y1, x2, y2) in enumerate(boxes.tolist()):
        position = {"minX": x1, "minY": y1, "maxX": x2, "maxY": y2}
        entry = {"position": position, "domain": "pixel", "class_id": int(labels[at])}
        if scores is not None:
            entry["scores"] = {"score": float(scores[at])}
        entries.append(entry)
    return {"box_data": entries, "class_labels": dict(enumerate(classes))}
