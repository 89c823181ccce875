"""torchvision's Faster R-CNN, arranged so that each device loops over its own pictures.

As it comes it gives the same results on any number of devices, but every device then does the work of each picture.
Here that work is declared `per_shard`. So its random choices are keyed by picture, and its losses name their counts.
"""

import math
from copy import copy

import torch
from torch import Tensor
from torch.nn.functional import pad
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.roi_heads import RoIHeads, fastrcnn_loss
from torchvision.models.detection.rpn import RegionProposalNetwork

import lockstep

Objects = dict[str, Tensor]  # of one picture: its targets or its detections
Losses = dict[str, Tensor]
Size = tuple[int, ...]  # height and width


def convert(net: FasterRCNN) -> None:
    """Give `net` and its parts the classes below. They add no state, so the weights keep their names."""
    net.__class__ = Detector
    net.rpn.__class__ = ProposalNetwork
    net.roi_heads.__class__ = Heads
    for part in (net.rpn, net.roi_heads):
        part.fg_bg_sampler = Sampler(part.fg_bg_sampler.batch_size_per_image, part.fg_bg_sampler.positive_fraction)


class Detector(FasterRCNN):
    """Only the padding and the backbone's BatchNorm look across pictures."""

    def forward(self, images: list[Tensor], targets: list[Objects] | None = None) -> Losses | list[Objects]:
        """Return the losses in train mode, and else each picture's detections."""
        if torch.jit.is_tracing():  # for export, which would freeze the sizes below
            return super().forward(images, targets)
        original_sizes = [tuple(image.shape[-2:]) for image in images]
        images, targets = lockstep.per_shard(self._resized)(images, targets)
        sizes = [tuple(image.shape[-2:]) for image in images]
        step = self.transform.size_divisible
        height, width = (math.ceil(max(sides) / step) * step for sides in zip(*sizes, strict=True))
        batch = lockstep.per_shard(_padded)(images, height, width)
        features = self.backbone(batch)
        return lockstep.per_shard(self._heads)(batch, features, sizes, original_sizes, targets)

    def _resized(
        self, images: list[Tensor], targets: list[Objects] | None
    ) -> tuple[list[Tensor], list[Objects] | None]:
        """Normalise and scale each picture. Of several `min_size`s, training draws one for each, keyed by picture."""
        transform = copy(self.transform)
        choices = [0] * len(images)
        if self.training and len(transform.min_size) > 1:
            noise = lockstep.randn_like(torch.empty(len(images), device=images[0].device))
            uniform = torch.special.ndtr(noise.double())
            choices = (uniform * len(transform.min_size)).long().tolist()
        transform.torch_choice = lambda sizes: sizes[choices.pop(0)]

        resized_images = []
        resized_targets = []
        for at, image in enumerate(images):
            target = dict(targets[at]) if targets else None  # a copy, since `resize` changes it
            image, resized_target = transform.resize(transform.normalize(image), target)
            resized_images.append(image)
            resized_targets.append(resized_target)
        if not targets:
            return resized_images, targets
        return resized_images, resized_targets

    def _heads(
        self,
        batch: Tensor,
        features: dict[str, Tensor],
        sizes: list[Size],
        original_sizes: list[Size],
        targets: list[Objects] | None,
    ) -> Losses | list[Objects]:
        proposals, proposal_losses = self.rpn(ImageList(batch, sizes), features, targets)
        detections, losses = self.roi_heads(features, proposals, sizes, targets)
        if self.training:
            return losses | proposal_losses
        return self.transform.postprocess(detections, sizes, original_sizes)


def _padded(images: list[Tensor], height: int, width: int) -> Tensor:
    return torch.stack([pad(image, (0, width - image.shape[-1], 0, height - image.shape[-2])) for image in images])


class Sampler:
    """Picks the anchors or regions to train on. A picture's choice does not depend on the pictures beside it."""

    def __init__(self, batch_size_per_image: int, positive_fraction: float) -> None:
        self.batch_size_per_image = batch_size_per_image
        self.positive_fraction = positive_fraction

    def counts(self, labels: Tensor) -> tuple[int, int]:
        """Return how many objects (labels from 1) and how much background (label 0) to take of one picture."""
        positive = min(int((labels >= 1).sum()), int(self.batch_size_per_image * self.positive_fraction))
        negative = min(int((labels == 0).sum()), self.batch_size_per_image - positive)
        return positive, negative

    def __call__(self, labels: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Return a mask of the chosen objects for each picture, and one of the chosen background."""
        noise = lockstep.randn_like(torch.empty(len(labels), max(map(len, labels)), device=labels[0].device))
        positives = []
        negatives = []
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

    def forward(
        self,
        features: dict[str, Tensor],
        proposals: list[Tensor],
        image_shapes: list[Size],
        targets: list[Objects] | None = None,
    ) -> tuple[list[Objects], Losses]:
        if not self.training:
            return super().forward(features, proposals, image_shapes, targets)
        # They come by score, where rounding alone swaps a few, and the sampler would then pick others.
        proposals = [boxes[boxes.sum(1).argsort(stable=True)] for boxes in proposals]
        regions, _, labels, regression_targets = self.select_training_samples(proposals, targets)
        pooled = self.box_roi_pool(features, regions, image_shapes)
        logits, deltas = self.box_predictor(self.box_head(pooled))
        class_loss, box_loss = fastrcnn_loss(logits, deltas, labels, regression_targets)
        return [], {
            "loss_classifier": lockstep.mean_over(class_loss, len(logits)),
            "loss_box_reg": lockstep.mean_over(box_loss, len(logits)),
        }
