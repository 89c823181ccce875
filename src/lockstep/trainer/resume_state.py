"""What a run carries from batch to batch outside its state dict: metric states and the lists that it fills."""

from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torchmetrics import Metric

from lockstep.merging import attributes, metrics
from lockstep.messages import notice

Carried = dict[str, Any]


class ResumeState:
    def __init__(self, module: nn.Module, device: torch.device) -> None:
        self.module, self.device = module, device
        self._at_first = self._lengths()

    def _lengths(self) -> dict[str, int]:
        return {name: _length(value) for name, value in attributes.containers(self.module).items()}

    def filled(self) -> list[str]:
        return [name for name, length in self._lengths().items() if length != self._at_first.get(name, 0)]

    def capture(self, every_list: bool = False) -> Carried:
        states = {
            name: _copy(part.metric_state) | {"_update_count": part.update_count}
            for name, part in self.module.named_modules()
            if isinstance(part, Metric)
        }
        names = self._lengths() if every_list else self.filled()
        return {"metrics": states, "lists": {name: _copy(getattr(self.module, name)) for name in names}}

    def undo(self, earlier: Carried) -> None:
        """Back to a capture of every list."""
        self._put(earlier["metrics"], {name: earlier["lists"].get(name, []) for name in self.filled()})

    def for_checkpoint(self, carried: Carried) -> Carried:
        """Without what would keep the checkpoint from loading with `weights_only=True`."""
        kept: Carried = {kind: {} for kind in ("metrics", "lists")}
        for kind, held in kept.items():
            for name, value in carried[kind].items():
                if is_plain(value):
                    held[name] = value
                else:
                    notice(
                        f"Warning: self.{name} holds more than tensors, numbers and text, so it is not saved.",
                        once=True,
                    )
        # A checkpoint loads on the CPU, and a step may or may not have moved what it appended.
        placed: list[bool] = []
        apply_to_collection(kept["lists"], Tensor, lambda tensor: placed.append(tensor.device.type == self.device.type))
        return kept | {"on_device": placed}

    def load(self, stored: Carried) -> None:
        placed = iter(stored["on_device"])
        lists = apply_to_collection(stored["lists"], Tensor, lambda t: t.to(self.device) if next(placed) else t)
        self._put(apply_to_collection(stored["metrics"], Tensor, Tensor.to, self.device), lists)

    def _put(self, states: dict[str, dict], lists: dict[str, Any]) -> None:
        for name, state in states.items():
            metrics.load(self.module.get_submodule(name), state)  # type: ignore[arg-type]
        for name, value in lists.items():
            target = getattr(self.module, name, None)
            if isinstance(target, dict):  # in place, so that a defaultdict stays one
                target.clear()
                target.update(value)
            else:
                setattr(self.module, name, value)


def _length(value: Any) -> int:
    if isinstance(value, dict):
        return sum(map(_length, value.values()))
    return len(value) + sum(map(_length, value)) if isinstance(value, list) else 0


def _copy(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _copy(item) for key, item in value.items()}
    if isinstance(value, list):  # its tensors are appended and then left alone, so they need no copy
        return [item if isinstance(item, Tensor) else _copy(item) for item in value]
    return value.detach().clone() if isinstance(value, Tensor) else value


def is_plain(value: Any) -> bool:
    if type(value) is dict:
        return all(map(is_plain, value.items()))
    if type(value) in (list, tuple):
        return all(map(is_plain, value))
    return type(value) in (Tensor, int, float, bool, str, type(None))
