"""An MLP that predicts a class from a row of a table."""

import warnings

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torchmetrics.classification import MulticlassAccuracy, MulticlassAUROC

from lockstep_examples.class_scores import ScoredByClass


class TableClassifier(ScoredByClass):
    """Takes standardised numbers and category codes, and returns a logit for each of `classes`."""

    takes = "rows of a table with a class to predict"

    def __init__(self, numbers: int, categories: int, classes: list[str], hidden: int, dropout: float) -> None:
        super().__init__(classes)
        self.numbers = nn.Linear(numbers, hidden)
        # A linear layer on one-hot columns, without their memory. Row 0, for unseen categories, stays at zero.
        self.categories = nn.Embedding(categories + 1, hidden, padding_idx=0)
        nn.init.zeros_(self.categories.weight)
        self.head = nn.Sequential(
            nn.ReLU(), nn.Dropout(dropout), nn.Linear(hidden, hidden), nn.ReLU(), nn.Linear(hidden, len(classes))
        )
        self.accuracy = MulticlassAccuracy(len(classes), average="micro", validate_args=False)
        # Weighted by the classes' sizes. The plain mean would count a class that a split lacks as an AUROC of 0.
        self.auroc = MulticlassAUROC(len(classes), average="weighted", validate_args=False)
        warnings.filterwarnings("ignore", "No positive samples in targets")  # about such a class, whose weight is 0

    def forward(self, numbers: Tensor, categories: Tensor) -> Tensor:
        return self.head(self.numbers(numbers.to(self.dtype)) + self.categories(categories).sum(1))

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        numbers, categories, target = batch
        loss = cross_entropy(self(numbers, categories), target)
        self.log("train/loss", loss)
        return loss

    def evaluation_step(self, batch: list[Tensor], stage: str) -> dict[str, Tensor]:
        numbers, categories, target = batch
        logits = self(numbers, categories)
        self.accuracy.update(logits, target)
        self.count_classes(logits.argmax(1), target)
        self.auroc.update(logits.softmax(1, torch.float64), target)  # in float32, confident rows would tie at 1
        self.log(f"{stage}/loss", cross_entropy(logits, target))
        self.log_dict({f"{stage}/accuracy": self.accuracy, f"{stage}/auroc": self.auroc})
        return {"prediction": logits.argmax(1), "target": target}

    def predict_step(self, batch: list[Tensor], batch_idx: int) -> dict[str, Tensor | list[str]]:
        probabilities = self(*batch[:2]).softmax(1, torch.float64)
        confidence, best = probabilities.max(1)
        by_class = {f"p({name})": column for name, column in zip(self.classes, probabilities.T, strict=True)}
        # By name, since the place of a class among codes such as 3 to 8 would pass for a code.
        return {"prediction": [self.classes[at] for at in best.tolist()], "confidence": confidence, **by_class}
