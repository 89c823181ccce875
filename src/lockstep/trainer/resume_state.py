"""What a run carries from batch to batch outside its state dict: metric states, lists and running totals."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torchmetrics import Metric

from lockstep.lightning_api import pl
from lockstep.messages import notice

Carried = dict[str, Any]

_BUILT_IN = {*vars(pl.LightningModule()), "_hparams", "_hparams_initial"}
LARGEST_WATCHED_DICT = 256  # a larger one that no step has changed yet is taken for a table to look things up in


class ResumeState:
    """Captures and restores what steps gather on the module, for checkpoints and to undo the sanity check."""

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        self.module, self.device = module, device
        self._at_first = self._lengths()
        self.totals: set[str] = set()  # attributes with numbers or tensors that steps have changed

    @contextmanager
    def noting_totals(self) -> Iterator[None]:
        """Wraps a step. No tensor's value is read."""
        before = self._stamps()
        yield
        if (after := self._stamps()) != before:
            # A total exists before the step adds to it, on the instance or as the class's default.
            before = {name: _stamp(getattr(type(self.module), name, None)) for name in after} | before
            self.totals |= {name for name, stamp in after.items() if before[name] not in (stamp, None)}

    def _stamps(self) -> dict[str, Any]:
        state = vars(self.module)
        return {name: _stamp(state[name]) for name in state.keys() - _BUILT_IN - self.totals}

    def _lengths(self) -> dict[str, int]:
        """Of the module's own lists and dicts that a step might fill, and not of those that hold layers."""
        return {
            name: _length(value)
            for name, value in vars(self.module).items()
            if name not in _BUILT_IN and (type(value) is list or isinstance(value, dict)) and not _holds_layers(value)
        }

    def filled(self) -> list[str]:
        return [name for name, length in self._lengths().items() if length != self._at_first.get(name, 0)]

    def capture(self, everything: bool = False) -> Carried:
        """With `everything`, also what no step has changed so far."""
        states = {
            name: _copy(part.metric_state) | {"_update_count": part.update_count}
            for name, part in self.module.named_modules()
            if isinstance(part, Metric)
        }
        names = self._lengths() if everything else self.filled()
        totals = {
            name: _copy(value)
            for name, value in vars(self.module).items()
            if (name in self.totals or (everything and name not in _BUILT_IN)) and _is_total(value)
        }
        lists = {name: _copy(getattr(self.module, name)) for name in names}
        return {"metrics": states, "lists": lists, "totals": totals}

    def undo(self, earlier: Carried) -> None:
        """Back to a capture of everything."""
        lists = {name: earlier["lists"].get(name, []) for name in self.filled()}
        totals = {name: earlier["totals"].get(name, getattr(type(self.module), name, None)) for name in self.totals}
        self._put(earlier["metrics"], lists | {name: value for name, value in totals.items() if _is_total(value)})

    def for_checkpoint(self, carried: Carried) -> Carried:
        """Without what would keep the checkpoint from loading with `weights_only=True`."""
        kept: Carried = {kind: {} for kind in ("metrics", "lists", "totals")}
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
        attached = kept["lists"] | kept["totals"]
        apply_to_collection(attached, Tensor, lambda tensor: placed.append(tensor.device.type == self.device.type))
        return kept | {"on_device": placed}

    def load(self, stored: Carried) -> None:
        placed, totals = iter(stored["on_device"]), stored.get("totals", {})
        self.totals |= totals.keys()
        lists = apply_to_collection(
            stored["lists"] | totals, Tensor, lambda t: t.to(self.device) if next(placed) else t
        )
        self._put(apply_to_collection(stored["metrics"], Tensor, Tensor.to, self.device), lists)

    def _put(self, states: dict[str, dict], lists: dict[str, Any]) -> None:
        for name, state in states.items():
            vars(self.module.get_submodule(name)).update(state, _computed=None)
        for name, value in lists.items():
            setattr(self.module, name, _filled(getattr(self.module, name, None), value))


def _filled(target: Any, value: Any) -> Any:
    """Dicts are filled in place, so that a defaultdict or a Counter stays one."""
    if not (isinstance(target, dict) and isinstance(value, dict)):
        return value
    items = {key: _filled(target.get(key), item) for key, item in value.items()}
    target.clear()
    for key, item in items.items():
        target[key] = item
    return target


def _holds_layers(value: Any) -> bool:
    first = next(iter(value.values() if isinstance(value, dict) else value), None)
    return isinstance(first, nn.Parameter) or callable(first)


def _is_total(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_is_total, value.values()))
    return type(value) in (int, float, Tensor)


def _stamp(value: Any) -> Any:
    """Changes when a number, a tensor or a dict of them does. None for anything else."""
    kind = type(value)
    if kind is Tensor:
        return id(value), 0 if value.is_inference() else value._version
    if isinstance(value, dict) and len(value) <= LARGEST_WATCHED_DICT and _is_total(value):
        return [_stamp(item) for item in value.values()]
    return value if kind is int or kind is float else None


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
