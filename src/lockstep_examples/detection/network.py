"""torchvision's Faster R-CNN, built without downloading anything."""

import inspect
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops import FrozenBatchNorm2d

from lockstep import UsageError, trees
from lockstep_examples.detection import whole_batch
from lockstep_examples.detection.roi_align import RoIAlign

BACKBONES = ("resnet18", "resnet34", "resnet50", "resnet101", "resnet152")
PYRAMID_LEVELS = 5

Tree = TypeVar("Tree")


def build_detector(
    num_classes: int,
    pretrained: bool,
    backbone: str,
    trainable_layers: int,
    anchor_sizes: Sequence[int],
    options: dict[str, object],
) -> FasterRCNN:
    """Build what `fasterrcnn_resnet50_fpn` does, on any ResNet. `options` go to torchvision's `FasterRCNN`.

    That function freezes BatchNorm only when it downloads weights, so it cannot rebuild a trained model offline.
    """
    _check(backbone, trainable_layers, anchor_sizes, options)
    features = resnet_fpn_backbone(
        backbone_name=backbone,
        weights=None,
        norm_layer=FrozenBatchNorm2d if pretrained else nn.SyncBatchNorm,  # over the whole batch
        trainable_layers=trainable_layers if pretrained else 5,
    )
    anchors = AnchorGenerator([(size,) for size in anchor_sizes], [(0.5, 1.0, 2.0)] * PYRAMID_LEVELS)
    options = {"box_roi_pool": RoIAlign(), **options}
    net = FasterRCNN(features, num_classes, rpn_anchor_generator=anchors, **options)
    whole_batch.convert(net)
    for part in (net.backbone, net.rpn.head, net.roi_heads.box_predictor):
        part.register_forward_hook(_leave_half_precision)
    return net


def _check(backbone: str, trainable_layers: int, anchor_sizes: Sequence[int], options: dict[str, object]) -> None:
    if backbone not in BACKBONES:
        raise UsageError(f"model.backbone={backbone} is unknown. Choose one of {', '.join(BACKBONES)}.")
    if trainable_layers not in range(6):
        raise UsageError(f"model.trainable_layers is {trainable_layers}. Give a number from 0 to 5.")
    if len(anchor_sizes) != PYRAMID_LEVELS:
        raise UsageError("model.anchor_sizes needs one size for each of five levels, such as [16,32,64,128,256].")
    # torchvision ignores arguments that it does not know.
    unknown = options.keys() - inspect.signature(FasterRCNN).parameters.keys()
    if unknown:
        raise UsageError(f"torchvision's FasterRCNN has no argument {min(unknown)}. Check model.options.")


def _leave_half_precision(module: nn.Module, inputs: object, outputs: Tree) -> Tree:
    """Anchors and boxes take the dtype of these outputs, and bfloat16 counts in steps of 4 pixels beyond 512."""
    return trees.map_leaves(Tensor, lambda x: x.float() if torch.is_autocast_enabled(x.device.type) else x, outputs)
