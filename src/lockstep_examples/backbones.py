"""Image classifiers by name: a small one of our own, torchvision's and timm's."""

import difflib
from collections.abc import Sequence
from typing import Any

import torchvision
from torch import nn

from lockstep import UsageError, extras

SMALL = "small"
TIMM = "timm/"
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# torchvision's googlenet and inception_v3 return several outputs in training. timm's inception_v3 does not.
TORCHVISION = sorted({*torchvision.models.list_models(torchvision.models)} - {"googlenet", "inception_v3"})


def build(name: str, classes: int) -> tuple[nn.Module, Sequence[float], Sequence[float]]:
    """An untrained network, and the mean and deviation by which its pictures are normalised. Downloads nothing."""
    if name == SMALL:
        return _small(classes), *IMAGENET
    if name in TORCHVISION:
        preparation = torchvision.models.get_model_weights(name)["DEFAULT"].transforms()
        return torchvision.models.get_model(name, num_classes=classes), preparation.mean, preparation.std
    if not name.startswith(TIMM):
        raise _unknown(name, TORCHVISION)
    extras.require("timm", "timm", purpose="A timm backbone")
    import timm

    known = [TIMM + each for each in (*timm.list_models(), *timm.list_pretrained())]
    if name not in known:  # timm would also take an address, which a stranger's checkpoint must not choose
        raise _unknown(name, known)
    net: Any = timm.create_model(name.removeprefix(TIMM), num_classes=classes)
    return net, net.pretrained_cfg["mean"], net.pretrained_cfg["std"]


def load_pretrained(net: nn.Module, name: str) -> None:
    """Download the backbone's weights, and load all that fit: the last layer is for other classes."""
    try:
        if name.startswith(TIMM):
            import timm

            trained = timm.create_model(name.removeprefix(TIMM), pretrained=True).state_dict()
        else:
            trained = torchvision.models.get_model(name, weights="DEFAULT").state_dict()
    except Exception as error:  # the two clients share no narrower type
        raise UsageError(
            f"Could not download the weights of {name} ({' '.join(str(error).split())[:200]}). "
            "Choose another, such as model.backbone=timm/resnet18.a1_in1k, or set model.pretrained=false."
        ) from error
    own = net.state_dict()
    net.load_state_dict(
        own | {key: trained[key] for key in own.keys() & trained if trained[key].shape == own[key].shape}
    )


def last_layer(net: Any) -> nn.Module:
    """The layer that gives the logits."""
    if hasattr(net, "get_classifier"):  # timm's, of which a distilled one has two
        layers = net.get_classifier()
        return nn.ModuleList(layers) if isinstance(layers, tuple) else layers
    return [layer for layer in net.modules() if isinstance(layer, nn.Linear | nn.Conv2d)][-1]


def _small(classes: int) -> nn.Module:
    net = nn.Sequential()
    for before, after, stride in ((3, 16, 2), (16, 32, 2), (32, 64, 2), (64, 128, 2), (128, 128, 1)):
        net.extend([nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after), nn.ReLU()])
    return net.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, classes)])


def _unknown(name: str, known: list[str]) -> UsageError:
    close = "".join(f" Did you mean {each}?" for each in difflib.get_close_matches(name, known, 1))
    return UsageError(
        f"model.backbone={name} is unknown.{close} Give {SMALL}, one of torchvision's such as resnet18, "
        "or one of timm's such as timm/resnet18.a1_in1k."
    )
