"""torchvision's Faster R-CNN, arranged so that each device loops over its own pictures.

As it comes it gives the same results on any number of devices, but every device then does the work of each picture.
Here that work is declared `per_shard`. So its random choices are keyed by picture, and its losses name their counts.
"""

import math
from copy import copy
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.roi_heads import RoIHeads, fastrcnn_loss
from torchvision.models.detection.rpn import RegionProposalNetwork

import lockstep


def convert(net: FasterRCNN) -> None:
    """In place. The subclasses add no state, so the weights and their names stay as they are."""
    net.__class__, net.rpn.__class__, net.roi_heads.__class__ = Detector, ProposalNetwork, Heads
    for part in (net.rpn, net.roi_heads):
        part.fg_bg_sampler = Sampler(part.fg_bg_sampler.batch_size_per_image, part.fg_bg_sampler.positive_fraction)


class Detector(FasterRCNN):
    """Only the padding and the backbone's BatchNorm look across pictures."""

    def forward(self, images: list[Tensor], targets: Any = None) -> Any:
        if torch.jit.is_tracing():  # for export, which would freeze the sizes below
            return super().forward(images, targets)
        originals = [tuple(image.shape[-2:]) for image in images]
        images, targets = lockstep.per_shard(self._resized)(images, targets)
        sizes, step = [tuple(image.shape[-2:]) for image in images], self.transform.size_divisible
        height, width = (math.ceil(max(sides) / step) * step for sides in zip(*sizes, strict=True))
        batch = lockstep.per_shard(_padded)(images, height, width)
        return lockstep.per_shard(self._heads)(batch, self.backbone(batch), sizes, originals, targets)

    def _resized(self, images: list[Tensor], targets: Any) -> tuple[list[Tensor], Any]:
        transform, choices = copy(self.transform), [0] * len(images)
        if self.training and len(transform.min_size) > 1:
            noise = lockstep.randn_like(torch.empty(len(images), device=images[0].device))
            choices = (torch.special.ndtr(noise.double()) * len(transform.min_size)).long().tolist()
        transform.torch_choice = lambda sizes: sizes[choices.pop(0)]
        pairs = [
            transform.resize(transform.normalize(image), targets and dict(targets[at]))
            for at, image in enumerate(images)
        ]
        return [image for image, _ in pairs], targets and [target for _, target in pairs]

    def _heads(self, batch: Tensor, features: dict[str, Tensor], sizes: list, originals: list, targets: Any) -> Any:
        proposals, proposal_losses = self.rpn(ImageList(batch, sizes), features, targets)
        detections, losses = self.roi_heads(features, proposals, sizes, targets)
        return losses | proposal_losses if self.training else self.transform.postprocess(detections, sizes, originals)


def _padded(images: list[Tensor], height: int, width: int) -> Tensor:
    return torch.stack([pad(image, (0, width - image.shape[-1], 0, height - image.shape[-2])) for image in images])


class Sampler:
    """Picks the anchors or regions to train on. A picture's choice does not depend on the pictures beside it."""

    def __init__(self, batch_size_per_image: int, positive_fraction: float) -> None:
        self.batch_size_per_image, self.positive_fraction = batch_size_per_image, positive_fraction

    def counts(self, labels: Tensor) -> tuple[int, int]:
        """How many objects (labels from 1) and how much background (label 0) to take of one picture."""
        positive = min(int((labels >= 1).sum()), int(self.batch_size_per_image * self.positive_fraction))
        return positive, min(int((labels == 0).sum()), self.batch_size_per_image - positive)

    def __call__(self, labels: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """A mask of the chosen objects for each picture, and one of the chosen background."""
        noise = lockstep.randn_like(torch.empty(len(labels), max(map(len, labels)), device=labels[0].device))
        positives, negatives = [], []
        for own, priority in zip(labels, noise, strict=True):
            positive, negative = self.counts(own)
            positives.append(_highest(priority[: len(own)], own >= 1, positive))
            negatives.append(_highest(priority[: len(own)], own == 0, negative))
        return positives, negatives


def _highest(priority: Tensor, allowed: Tensor, count: int) -> Tensor:
    chosen = priority.masked_fill(~allowed, -torch.inf).topk(count).indices
    return torch.zeros_like(allowed).index_fill_(0, chosen, True)


class ProposalNetwork(RegionProposalNetwork):
    """Its two losses are means over the sampled anchors, of which a picture may have fewer than its share."""

    def compute_loss(
        self, objectness: Tensor, pred_bbox_deltas: Tensor, labels: list[Tensor], regression_targets: list[Tensor]
    ) -> tuple[Tensor, ...]:
        count = sum(sum(self.fg_bg_sampler.counts(own)) for own in labels)
        labels = [own.to(objectness.dtype) for own in labels]  # they are float32, and the loss would take their dtype
        losses = super().compute_loss(objectness, pred_bbox_deltas, labels, regression_targets)
        return tuple(lockstep.mean_over(loss, count) for loss in losses)


class Heads(RoIHeads):
    """Its two losses are means over the sampled regions, of which a picture may have fewer than its share."""

    def forward(self, features: Any, proposals: list[Tensor], image_shapes: Any, targets: Any = None) -> Any:
        if not self.training:
            return super().forward(features, proposals, image_shapes, targets)
        # They come by score, where rounding alone swaps a few, and the sampler would then pick others.
        proposals = [boxes[boxes.sum(1).argsort(stable=True)] for boxes in proposals]
        regions, _, labels, regression_targets = self.select_training_samples(proposals, targets)
        logits, deltas = self.box_predictor(self.box_head(self.box_roi_pool(features, regions, image_shapes)))
        losses = zip(
            ("loss_classifier", "loss_box_reg"), fastrcnn_loss(logits, deltas, labels, regression_targets), strict=True
        )
        return [], {name: lockstep.mean_over(loss, len(logits)) for name, loss in losses}
