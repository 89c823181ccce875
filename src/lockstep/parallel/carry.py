"""What a run carries from batch to batch outside its state dict: metric states and the lists that steps fill."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torchmetrics import Metric

from lockstep.messages import notice
from lockstep.parallel import attributes, metrics


def capture(module: nn.Module, lists: Iterable[str]) -> dict[str, dict]:
    states = {
        name: {key: _copy(value) for key, value in part.metric_state.items()} | {"_update_count": part.update_count}
        for name, part in module.named_modules()
        if isinstance(part, Metric)
    }
    return {"metrics": states, "lists": {name: _copy(getattr(module, name)) for name in lists}}


def restore(module: nn.Module, carried: dict[str, dict], device: torch.device | None = None) -> None:
    """With a `device`, the tensors come from a checkpoint, which was loaded on the CPU."""
    if device is not None:
        carried = apply_to_collection(carried, Tensor, Tensor.to, device)
    for name, state in carried["metrics"].items():
        metrics.load(module.get_submodule(name), state)  # type: ignore[arg-type]
    for name, value in carried["lists"].items():
        target = getattr(module, name, None)
        if isinstance(target, dict):  # in place, to keep a defaultdict one
            target.clear()
            target.update(value)
        else:
            setattr(module, name, value)


def storable(carried: dict[str, dict]) -> dict[str, dict]:
    """Without what would keep the checkpoint from loading with `weights_only=True`."""
    kept = {kind: {name: value for name, value in held.items() if _plain(value)} for kind, held in carried.items()}
    for name in (name for kind, held in carried.items() for name in held if name not in kept[kind]):
        notice(f"Warning: self.{name} holds more than tensors, numbers and text, so the checkpoint leaves it out.")
    return kept


def all_lists(module: nn.Module) -> list[str]:
    return list(attributes.containers(module))


def _copy(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _copy(item) for key, item in value.items()}
    if isinstance(value, list):
        return copy.copy(value) if value and isinstance(value[0], Tensor) else [_copy(item) for item in value]
    return value.detach().clone() if isinstance(value, Tensor) else value


def _plain(value: Any) -> bool:
    if type(value) is dict:
        return all(map(_plain, value.items()))
    if type(value) in (list, tuple):
        return all(map(_plain, value))
    return type(value) in (Tensor, int, float, bool, str, type(None))
