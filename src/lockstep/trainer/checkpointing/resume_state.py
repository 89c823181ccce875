"""What a run carries from batch to batch outside its state dict: metric states, lists and running totals."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torchmetrics import Metric

from lockstep.lightning_api import pl
from lockstep.messages import notice
from lockstep.sharding.tensor import version

Carried = dict[str, Any]

_BUILT_IN = {*vars(pl.LightningModule()), "_hparams", "_hparams_initial"}
LARGEST_WATCHED_DICT = 256  # a larger one that no step has changed yet is taken for a table to look things up in


class Snapshot(NamedTuple):
    """The module as it was before something that will be undone."""

    metrics: dict[str, dict]
    attributes: dict[str, object]  # the objects themselves
    contents: list[tuple]  # each of those that can change in place, with a copy
    buffers: dict[str, Tensor | None]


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
        """What steps have gathered so far. With `everything`, also what no step has changed."""
        state = vars(self.module)
        names = state.keys() - _BUILT_IN if everything else self.totals
        totals = {name: _copy(value) for name, value in state.items() if name in names and _is_total(value)}
        lists = {name: _copy(state[name]) for name in (self._lengths() if everything else self.filled())}
        return {"metrics": self._metric_states(), "lists": lists, "totals": totals}

    def _metric_states(self) -> dict[str, dict]:
        return {
            name: _copy(part.metric_state) | {"_update_count": part.update_count}
            for name, part in self.module.named_modules()
            if isinstance(part, Metric)
        }

    def snapshot(self) -> Snapshot:
        """For `undo`."""
        attributes = {name: value for name, value in vars(self.module).items() if name not in _BUILT_IN}
        contents: dict[int, tuple] = {}
        for value in attributes.values():
            _note_contents(value, contents)
        return Snapshot(self._metric_states(), attributes, list(contents.values()), dict(self.module._buffers))

    def undo(self, earlier: Snapshot) -> None:
        """Give the module's metrics and attributes the values that they had, and remove attributes that are new."""
        state = vars(self.module)
        for name in state.keys() - _BUILT_IN - earlier.attributes.keys():
            del state[name]
        # A name may have been given a layer or a parameter meanwhile, which torch keeps elsewhere.
        registered = self.module._modules.keys() | self.module._parameters.keys() | self.module._buffers.keys()
        state.update({name: value for name, value in earlier.attributes.items() if name not in registered})
        self.module._buffers.update(earlier.buffers)
        for holder, contents in earlier.contents:
            _put_contents(holder, contents)
        self._put(earlier.metrics, {})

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


def _note_contents(value: object, found: dict[int, tuple]) -> None:
    """Of a tensor or a container, and of the containers in it. A list's tensors are appended and then left alone."""
    if id(value) in found:
        return
    if type(value) is Tensor:
        found[id(value)] = value, (version(value), value.detach().clone())
    elif isinstance(value, dict):
        found[id(value)] = value, dict(value)
        for item in value.values():
            _note_contents(item, found)
    elif isinstance(value, list | deque | set):
        found[id(value)] = value, list(value)
        for item in value:
            if not isinstance(item, Tensor):
                _note_contents(item, found)


def _put_contents(holder: Any, contents: Any) -> None:
    if type(holder) is Tensor:
        known_version, values = contents
        if holder.is_inference() or version(holder) != known_version:
            holder.data = values
        return
    holder.clear()
    if isinstance(holder, dict):
        for key, item in contents.items():  # not by `update`, with which a Counter adds
            holder[key] = item
    elif isinstance(holder, set):
        holder.update(contents)
    else:
        holder.extend(contents)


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
