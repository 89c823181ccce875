"""A detector's starting weights: torchvision's COCO detector, a backbone from the Hugging Face hub, or a file."""

import re
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from torchvision.models.detection import FasterRCNN, FasterRCNN_ResNet50_FPN_Weights

from lockstep import UsageError, extras, notice
from lockstep.files import check_archive
from lockstep.run.weights import by_class_name, stored_classes

COCO = FasterRCNN_ResNet50_FPN_Weights.COCO_V1
HEAD = "roi_heads.box_predictor."
FILE_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors")
HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
CHOICES = (
    "The choices are model.weights=coco (torchvision's detector, for resnet50), an ImageNet backbone from the Hugging "
    "Face hub such as model.weights=timm/resnet50.a1_in1k or timm/resnet18.a1_in1k, model.weights=FILE, "
    "and model.weights=null to train from scratch."
)

State = dict[str, Tensor]


def load_weights(net: FasterRCNN, source: str, classes: Sequence[str]) -> None:
    """Load what model.weights names into `net`. A class that the weights have under the same name keeps its own."""
    state, trained_classes = _fetch(source)
    if "conv1.weight" in state:  # a ResNet alone
        without_classifier = {key: value for key, value in state.items() if not key.startswith("fc.")}
        _load(net.backbone.body, without_classifier, source)
        return
    head = net.roi_heads.box_predictor.state_dict(prefix=HEAD)
    if source == "coco" or Path(source).name == Path(COCO.url).name:
        state |= _without_epsilon(state, net.backbone.body.bn1.eps) | _coco_head(state, head, classes)
    elif trained_classes and head.keys() <= state.keys():
        state |= {key: by_class_name(fresh, state[key], 0, classes, trained_classes) for key, fresh in head.items()}
    elif any(key in state and state[key].shape != value.shape for key, value in head.items()):
        notice(f"{source} was trained on another number of classes, so the last layer starts anew.")
        state |= head
    _load(net, state, source)


def _fetch(source: str) -> tuple[State, list[str] | None]:
    """Return the weights, and the names of their classes if they are from a Lockstep checkpoint."""
    extras.require("detection", "huggingface_hub", "safetensors", purpose="Loading a detector's weights")
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    path = Path(source).expanduser()
    if source != "coco":
        if path.is_file():
            return _read(path)
        if path.suffix in FILE_SUFFIXES or not HUB_NAME.fullmatch(source):
            raise UsageError(f"model.weights={source} is not a file. {CHOICES}")
    try:
        if source == "coco":
            return dict(COCO.get_state_dict(check_hash=True, weights_only=True)), None
        return load_file(hf_hub_download(source, "model.safetensors")), None
    except Exception as error:  # the two clients share no narrower type
        raise UsageError(f"Could not download model.weights={source} ({_first_line(error)}). {CHOICES}") from error


def _read(path: Path) -> tuple[State, list[str] | None]:
    from safetensors.torch import load_file

    check_archive(path)
    try:
        if path.suffix == ".safetensors":
            return load_file(path), None
        saved = torch.load(path, "cpu", weights_only=True)
        state = saved.get("state_dict", saved.get("model", saved))
        return {key.removeprefix("net."): value for key, value in state.items()}, stored_classes(saved)
    except Exception as error:  # a damaged pickle can raise anything
        raise UsageError(
            f"{path} is damaged, or holds more than tensors. Save it with torch.save(model.state_dict(), FILE)."
        ) from error


def _load(module: nn.Module, state: State, source: str) -> None:
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
        raise UsageError(
            f"model.weights={source} does not fit this model. Set model.backbone to the ResNet it is for. {CHOICES}"
        ) from error


def _without_epsilon(state: State, epsilon: float) -> State:
    """The COCO weights expect BatchNorm's epsilon to be 0. Rescaling them keeps that fact in the checkpoint."""
    variances = {key.removesuffix("running_var"): var for key, var in state.items() if key.endswith("running_var")}
    return {f"{norm}weight": state[f"{norm}weight"] * (1 + epsilon / var).sqrt() for norm, var in variances.items()}


def _coco_head(state: State, head: State, classes: Sequence[str]) -> State:
    """Return a new last layer, in which classes that COCO has under the same name keep what they learnt."""
    known = {name.lower(): row for row, name in enumerate(COCO.meta["categories"])}
    rows = {label: known[name.lower()] for label, name in enumerate(classes) if name.lower() in known}
    if rows:
        rows[0] = 0  # scores are relative to the background's
    for key, new in head.items():
        old = state[key].reshape(len(COCO.meta["categories"]), -1)
        for label, row in rows.items():
            new.view(len(classes), -1)[label] = old[row]
    return head


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
