"""COCO's box metrics as a torchmetrics metric. hotcoco does the matching."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from lockstep import extras
from lockstep_data.boxes import Target
from lockstep_examples.detection.outputs import Prediction

SIZES = ("small", "medium", "large")
# COCO's rules know no `difficult`, but they ignore a box whose area is in no range, with the ordinary overlap.
IGNORED_AREA = 1e12


class AveragePrecision(Metric):
    """Takes xyxy `boxes` and `labels`, with `scores` in predictions and `area`, `iscrowd`, `difficult` in targets.

    The last three are optional. Figures for a size or a class without true boxes are left out, where COCO gives -1.
    """

    full_state_update = False
    detections: list[Tensor]  # for each image, rows of x1, y1, x2, y2, label, score
    truths: list[Tensor]  # for each image, rows of x1, y1, x2, y2, label, area, iscrowd

    def __init__(self, classes: Sequence[str], max_detections: int = 100) -> None:
        super().__init__()
        extras.require("detection", "hotcoco", purpose="Scoring a detector")
        self.classes = list(classes)
        self.limits = sorted({1, min(10, max_detections), max_detections})
        self.add_state("detections", default=[], dist_reduce_fx=None)
        self.add_state("truths", default=[], dist_reduce_fx=None)

    def update(self, predictions: Sequence[Prediction], targets: Sequence[Target]) -> None:
        for found, true in zip(predictions, targets, strict=True):
            self.detections.append(torch.column_stack([found["boxes"], found["labels"], found["scores"]]))
            boxes = true["boxes"]
            labels = true["labels"]
            area = true["area"] if "area" in true else (boxes[:, 2:] - boxes[:, :2]).prod(1)
            if "difficult" in true:
                area = area.masked_fill(true["difficult"].bool(), IGNORED_AREA)
            is_crowd = true.get("iscrowd", torch.zeros_like(labels))
            self.truths.append(torch.column_stack([boxes, labels, area, is_crowd]))

    def compute(self) -> dict[str, Tensor]:
        figures = {"map": 0.0, "map_50": 0.0, "map_75": 0.0}  # always there, so that they can be monitored
        if any(len(rows) for rows in self.truths):
            for name, cells in self._evaluate().items():
                defined = cells[cells >= 0]
                if defined.size:
                    figures[name] = defined.mean()
        return {name: torch.tensor(value, dtype=torch.float64) for name, value in figures.items()}

    def _evaluate(self) -> dict[str, np.ndarray]:
        """Return the cells of COCO's tables that each figure averages."""
        import hotcoco

        true_images, true = _flatten(self.truths)
        found_images, found = _flatten(self.detections)
        truth = hotcoco.COCO.from_arrays(
            [{"id": image, "width": 0, "height": 0} for image in range(len(self.truths))],
            [{"id": label, "name": str(label)} for label in range(len(self.classes))],
            image_ids=true_images,
            category_ids=true[:, 4],
            boxes=true[:, :4],
            area=true[:, 5],
            iscrowd=true[:, 6] > 0,
        )
        results = truth.load_res(np.column_stack([found_images, found[:, [0, 1, 2, 3, 5, 4]]]))  # score, then label
        evaluation = hotcoco.COCOeval(truth, results, "bbox")
        evaluation.params.max_dets = self.limits
        evaluation.evaluate()
        evaluation.accumulate()
        assert evaluation.eval is not None
        precision = np.asarray(evaluation.eval["precision"])[..., -1]  # overlap, recall, class, size
        recall = np.asarray(evaluation.eval["recall"])  # overlap, class, size, limit
        return {
            "map": precision[..., 0],
            "map_50": precision[0, ..., 0],
            "map_75": precision[5, ..., 0],
            **{f"map_{size}": precision[..., i] for i, size in enumerate(SIZES, 1)},
            **{f"mar_{limit}": recall[..., 0, i] for i, limit in enumerate(self.limits)},
            **{f"mar_{size}": recall[..., i, -1] for i, size in enumerate(SIZES, 1)},
            **{f"ap/{name}": precision[..., label, 0] for label, name in enumerate(self.classes)},
        }


def _flatten(per_image: list[Tensor]) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's image number, and all rows with their boxes as x, y, width, height."""
    rows = torch.cat(per_image).cpu().double().numpy()
    rows[:, 2:4] -= rows[:, :2]
    return np.repeat(np.arange(len(per_image)), [len(part) for part in per_image]), rows
