"""A classifier for your own pictures, on any backbone of torchvision or timm."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torchmetrics.classification import MulticlassAccuracy

import lockstep
from lockstep_examples import backbones


class ImageClassifier(lockstep.Module):
    """Takes RGB pictures of `size`×`size` from 0 to 1, and gives a logit for each of `classes`."""

    takes = "labelled pictures"
    mean: Tensor
    std: Tensor

    def __init__(self, classes: Sequence[str], size: int, backbone: str = "small", pretrained: bool = True) -> None:
        super().__init__()
        self.classes, self.size, self.backbone, self.pretrained = list(classes), size, str(backbone), pretrained
        self.net, mean, std = backbones.build(self.backbone, len(classes))
        self.register_buffer("mean", torch.tensor(mean).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(3, 1, 1))
        self.accuracy = MulticlassAccuracy(len(classes), average="micro", validate_args=False)
        self.example_input_array = torch.rand(2, 3, size, size, generator=torch.Generator().manual_seed(0))
        self._check_size()

    def load_pretrained(self) -> None:
        if self.pretrained and self.backbone != backbones.SMALL:
            backbones.load_pretrained(self.net, self.backbone)

    def forward(self, pictures: Tensor) -> Tensor:
        return self.net((pictures - self.mean) / self.std)

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        pictures, labels = batch
        loss = cross_entropy(self(pictures), labels)
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def evaluation_step(self, batch: list[Tensor], stage: str) -> dict[str, Tensor]:
        pictures, labels = batch
        logits = self(pictures)
        self.accuracy.update(logits.argmax(1), labels)
        self.log(f"{stage}/loss", cross_entropy(logits, labels))
        self.log(f"{stage}/accuracy", self.accuracy, prog_bar=True)
        return {"prediction": logits.argmax(1), "target": labels}

    def predict_step(self, batch: list[Tensor], batch_idx: int) -> dict[str, Any]:
        confidence, labels = self(batch[0]).softmax(1).max(1)
        return {"prediction": labels, "label": [self.classes[at] for at in labels.tolist()], "confidence": confidence}

    @torch.no_grad()
    def _check_size(self) -> None:
        """A transformer takes one size only, and a deep convolutional network has a smallest."""
        try:
            self.eval()(self.example_input_array)
        except (AssertionError, RuntimeError) as error:
            raise lockstep.UsageError(
                f"{self.backbone} cannot take pictures of {self.size}×{self.size} ({error}). "
                "Set data.size to the size that it was made for, which is often 224."
            ) from error
        self.train()
