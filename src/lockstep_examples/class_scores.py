"""Precision and recall for each class."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

import lockstep


class ClassCounts(Metric):
    """How often each class was predicted rightly, was predicted, and was true. It needs no confusion matrix."""

    full_state_update = False
    counts: Tensor

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.add_state("counts", torch.zeros(3, classes, dtype=torch.int64), dist_reduce_fx="sum")

    def update(self, predicted: Tensor, true: Tensor) -> None:
        classes = torch.arange(self.counts.shape[1], device=true.device)
        is_predicted = predicted[:, None] == classes
        is_true = true[:, None] == classes
        self.counts += torch.stack([(is_predicted & is_true).sum(0), is_predicted.sum(0), is_true.sum(0)])

    def compute(self) -> Tensor:
        return self.counts


class ScoredByClass(lockstep.Module):
    """A classifier that logs test/precision/CLASS and test/recall/CLASS, and in eval.py the same for validation."""

    def __init__(self, classes: Sequence[Any]) -> None:
        super().__init__()
        self.classes = list(classes)
        self.class_counts = ClassCounts(len(self.classes))

    def count_classes(self, predicted: Tensor, true: Tensor) -> None:
        """Call in `evaluation_step`."""
        if self.trainer.state.fn != "fit":  # two curves for each class would bury the others
            self.class_counts.update(predicted, true)

    def on_validation_epoch_end(self) -> None:
        if self.trainer.state.fn != "fit":
            self._log_by_class("val")

    def on_test_epoch_end(self) -> None:
        self._log_by_class("test")

    def _log_by_class(self, stage: str) -> None:
        """A class that is never predicted has a precision of 0. One that is never true has no recall."""
        for name, (right, predicted, true) in zip(self.classes, self.class_counts.compute().T.tolist(), strict=True):
            if predicted or true:
                self.log(f"{stage}/precision/{name}", right / max(predicted, 1))
            if true:
                self.log(f"{stage}/recall/{name}", right / true)
        self.class_counts.reset()
