"""Image classifiers by name: a small one of our own, torchvision's and timm's."""

import difflib
from collections.abc import Sequence
from typing import NamedTuple

import torchvision
from torch import nn

from lockstep import UsageError, extras

SMALL = "small"
TIMM = "timm/"
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
# torchvision's googlenet and inception_v3 return several outputs in training. timm's inception_v3 does not.
TORCHVISION = sorted({*torchvision.models.list_models(torchvision.models)} - {"googlenet", "inception_v3"})


class Backbone(NamedTuple):
    """A network, and the mean and standard deviation by which its pictures are normalised."""

    net: nn.Module
    mean: Sequence[float]
    std: Sequence[float]


def build(name: str, classes: int) -> Backbone:
    """Return an untrained network. This downloads nothing."""
    if name == SMALL:
        return Backbone(_small(classes), IMAGENET_MEAN, IMAGENET_STD)
    if name in TORCHVISION:
        preparation = torchvision.models.get_model_weights(name)["DEFAULT"].transforms()
        return Backbone(torchvision.models.get_model(name, num_classes=classes), preparation.mean, preparation.std)
    if not name.startswith(TIMM):
        raise _unknown(name, TORCHVISION)
    extras.require("timm", "timm", purpose="A timm backbone")
    import timm

    known = [TIMM + each for each in (*timm.list_models(), *timm.list_pretrained())]
    if name not in known:  # timm would also take an address, which a stranger's checkpoint must not choose
        raise _unknown(name, known)
    net = timm.create_model(name.removeprefix(TIMM), num_classes=classes)
    config = timm.data.resolve_model_data_config(net)
    return Backbone(net, config["mean"], config["std"])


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
    fitting = {key: value for key, value in trained.items() if key in own and value.shape == own[key].shape}
    net.load_state_dict(own | fitting)


def last_layer(net: nn.Module) -> nn.Module:
    """Return the layer that gives the logits."""
    get_classifier = getattr(net, "get_classifier", None)
    if get_classifier is not None:  # timm's, of which a distilled one has two
        layers = get_classifier()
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
