"""A classifier for your own pictures, on any backbone of torchvision or timm."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torchmetrics.classification import MulticlassAccuracy
from torchvision.transforms import v2

import lockstep
from lockstep_examples import backbones
from lockstep_examples.class_scores import ScoredByClass
from lockstep_examples.pictures.mistakes import Mistake, wrong_pictures


class ImageClassifier(ScoredByClass):
    """Takes RGB pictures of `size`×`size` from 0 to 1, and gives a logit for each of `classes`."""

    takes = "labelled pictures"
    mean: Tensor
    std: Tensor
    class_weights: Tensor | None

    def __init__(
        self,
        classes: Sequence[str],
        size: int,
        backbone: str = "small",
        pretrained: bool = True,
        freeze: bool = False,
        label_smoothing: float = 0.0,
        mixup: float = 0.0,
        cutmix: float = 0.0,
        class_weights: str | None = None,
        class_counts: Sequence[int] = (),
    ) -> None:
        super().__init__(classes)
        if not 0 <= label_smoothing < 1 or min(mixup, cutmix) < 0:
            raise lockstep.UsageError(
                "model.label_smoothing must be from 0 to below 1, and mixup and cutmix 0 or more."
            )
        if class_weights not in (None, "balanced") or not isinstance(freeze, bool):
            raise lockstep.UsageError("model.class_weights must be balanced or null, and model.freeze true or false.")
        self.size = size
        self.backbone = str(backbone)
        self.pretrained = pretrained
        self.label_smoothing = label_smoothing
        alphas = {v2.MixUp: mixup, v2.CutMix: cutmix}
        self.mixers = [mixer(alpha=float(alpha), num_classes=len(classes)) for mixer, alpha in alphas.items() if alpha]
        weights = None
        if class_weights and len(class_counts):
            # As scikit-learn's "balanced": each class weighs the same in all, and the mean over the samples is 1.
            counts = torch.tensor(class_counts).clamp(min=1)
            weights = counts.sum() / (len(classes) * counts)
        self.register_buffer("class_weights", weights, persistent=False)
        self.net, mean, std = backbones.build(self.backbone, len(classes))
        self.register_buffer("mean", torch.tensor(mean).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(3, 1, 1))
        self.accuracy = MulticlassAccuracy(len(classes), average="micro", validate_args=False)
        self.example_input_array = torch.rand(2, 3, size, size, generator=torch.Generator().manual_seed(0))
        if freeze:
            self.net.requires_grad_(False)
            backbones.last_layer(self.net).requires_grad_(True)
        self._check_size()

    def train(self, mode: bool = True) -> Self:
        """Frozen parts stay in eval mode, or BatchNorm would go on changing their statistics."""
        super().train(mode)
        for part in self.net.modules():
            weights = list(part.parameters())
            if weights and not any(weight.requires_grad for weight in weights):
                part.eval()
        return self

    def load_pretrained(self) -> None:
        if self.pretrained and self.backbone != backbones.SMALL:
            backbones.load_pretrained(self.net, self.backbone)

    def forward(self, pictures: Tensor) -> Tensor:
        return self.net((pictures - self.mean) / self.std)

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        pictures, labels = batch
        if self.mixers:
            mix = self.mixers[int(torch.randint(len(self.mixers), ()))]
            pictures, labels = mix(pictures, labels)
            labels = labels.to(pictures.dtype)  # each class's share of the picture
        logits = self(pictures)
        # The plain mean, since torch's weighted one would undo the weights within each small batch.
        loss = cross_entropy(logits, labels, self.class_weights, reduction="none", label_smoothing=self.label_smoothing)
        loss = loss.mean()
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def evaluation_step(self, batch: list[Tensor], stage: str) -> dict[str, Tensor]:
        pictures, labels = batch
        logits = self(pictures)
        self.accuracy.update(logits.argmax(1), labels)
        self.count_classes(logits.argmax(1), labels)
        self.log(f"{stage}/loss", cross_entropy(logits, labels))
        self.log(f"{stage}/accuracy", self.accuracy, prog_bar=True)
        return {"prediction": logits.argmax(1), "target": labels, "confidence": logits.softmax(1).amax(1)}

    def mistakes(self, batch: list[Tensor], outputs: dict[str, Tensor]) -> list[Mistake]:
        return wrong_pictures(batch[0], outputs, self.classes)

    def predict_step(self, batch: list[Tensor], batch_idx: int) -> dict[str, Tensor | list[str]]:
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
