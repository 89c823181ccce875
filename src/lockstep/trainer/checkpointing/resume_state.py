"""What a run carries from batch to batch outside its state dict: metric states, lists and running totals.

self.accuracy.update(...)     a metric
self.outputs.append(...)      a list, or a dict of lists
self.seen += len(batch)       a total: a number, a tensor or a dict of them, which a step has changed
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple, TypedDict, TypeVar

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lockstep import trees
from lockstep.lightning_api import pl
from lockstep.messages import notice
from lockstep.trainer.checkpointing.contents import Contents

T = TypeVar("T")

LARGEST_WATCHED_DICT = 256  # a larger one that no step has changed yet is taken for a table to look things up in
_LIGHTNINGS_ATTRIBUTES = {*vars(pl.LightningModule()), "_hparams", "_hparams_initial"}

_MetricStates = dict[str, dict[str, object]]  # by the metric's name in the module, and then by the state's


class Captured(TypedDict):
    """What steps have gathered on the module, by name."""

    metrics: _MetricStates
    lists: dict[str, object]
    totals: dict[str, object]


class StoredState(Captured):
    """The same in a checkpoint."""

    on_device: list[bool]  # for each tensor in `lists` and `totals`, whether it was on the run's device


class Snapshot(NamedTuple):
    """The module as it was before something that will be undone."""

    metrics: _MetricStates
    attributes: dict[str, object]  # the objects themselves
    contents: Contents  # of those that can change in place
    buffers: dict[str, Tensor | None]


class ResumeState:
    """Captures and restores what steps gather on the module: for checkpoints, and to undo a sanity check or a batch."""

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        self._module = module
        self._device = device
        self._first_lengths = self._lengths()
        self._totals: set[str] = set()  # the names of those that steps have changed

    @contextmanager
    def noting_totals(self) -> Iterator[None]:
        """Wraps a step, and notes which totals it changes. No tensor's value is read."""
        before = self._stamps()
        yield
        after = self._stamps()
        if after == before:
            return
        for name, stamp in after.items():
            # A total exists before the step adds to it, on the instance or as the class's default.
            of_default = _stamp(getattr(type(self._module), name, None))
            earlier = before.get(name, of_default)
            if earlier is not None and earlier != stamp:
                self._totals.add(name)

    def _stamps(self) -> dict[str, object]:
        attributes = vars(self._module)
        return {name: _stamp(attributes[name]) for name in attributes.keys() - _LIGHTNINGS_ATTRIBUTES - self._totals}

    def _own_attributes(self) -> dict[str, object]:
        return {name: value for name, value in vars(self._module).items() if name not in _LIGHTNINGS_ATTRIBUTES}

    def _lengths(self) -> dict[str, int]:
        """Return the lengths of the module's own lists and dicts that a step might fill."""
        return {name: _length(value) for name, value in self._own_attributes().items() if _may_be_filled(value)}

    def _metric_states(self) -> _MetricStates:
        states: _MetricStates = {}
        for name, part in self._module.named_modules():
            if isinstance(part, Metric):
                states[name] = {state: _copy(value) for state, value in part.metric_state.items()}
                states[name]["_update_count"] = part.update_count
        return states

    def _set_metric_states(self, states: _MetricStates) -> None:
        for name, state in states.items():
            vars(self._module.get_submodule(name)).update(state, _computed=None)

    # Checkpoints

    def capture(self, everything: bool = False) -> Captured:
        """Return a copy of what steps have gathered so far. With `everything`, also of what no step has changed."""
        attributes = self._own_attributes()
        totals = {}
        for name, value in attributes.items():
            if (everything or name in self._totals) and _is_total(value):
                totals[name] = _copy(value)
        lists = {}
        for name, length in self._lengths().items():
            if everything or length != self._first_lengths.get(name, 0):
                lists[name] = _copy(attributes[name])
        return Captured(metrics=self._metric_states(), lists=lists, totals=totals)

    def for_checkpoint(self, captured: Captured) -> StoredState:
        """Return it without what would keep the checkpoint from loading with `weights_only=True`."""
        metrics = _only_plain(captured["metrics"])
        lists = _only_plain(captured["lists"])
        totals = _only_plain(captured["totals"])
        # A checkpoint loads on the CPU, and a step may or may not have moved what it appended.
        on_device = [tensor.device.type == self._device.type for tensor in trees.leaves(Tensor, lists | totals)]
        return StoredState(metrics=metrics, lists=lists, totals=totals, on_device=on_device)

    def load(self, stored: StoredState) -> None:
        """Give the module what `for_checkpoint` returned."""
        totals = stored.get("totals", {})
        self._totals |= totals.keys()
        was_on_device = iter(stored["on_device"])

        def put_back(tensor: Tensor) -> Tensor:
            return tensor.to(self._device) if next(was_on_device) else tensor

        self._set_metric_states(trees.map_leaves(Tensor, lambda tensor: tensor.to(self._device), stored["metrics"]))
        for name, value in trees.map_leaves(Tensor, put_back, stored["lists"] | totals).items():
            setattr(self._module, name, _filled(getattr(self._module, name, None), value))

    # Undoing

    def snapshot(self) -> Snapshot:
        attributes = self._own_attributes()
        return Snapshot(self._metric_states(), attributes, Contents(attributes.values()), dict(self._module._buffers))

    def undo(self, earlier: Snapshot) -> None:
        """Give the module's metrics and attributes the values that they had, and remove attributes that are new."""
        module = self._module
        attributes = vars(module)
        for name in attributes.keys() - _LIGHTNINGS_ATTRIBUTES - earlier.attributes.keys():
            del attributes[name]
        # A name may have been given a layer or a parameter meanwhile, which torch keeps elsewhere.
        registered = module._modules.keys() | module._parameters.keys() | module._buffers.keys()
        attributes.update({name: value for name, value in earlier.attributes.items() if name not in registered})
        module._buffers.update(earlier.buffers)
        earlier.contents.restore()
        self._set_metric_states(earlier.metrics)


def is_plain(value: object) -> bool:
    """Whether a checkpoint that holds it still loads with `weights_only=True`."""
    if type(value) is dict:
        return all(map(is_plain, value.items()))
    if type(value) is list or type(value) is tuple:
        return all(map(is_plain, value))
    return type(value) in (Tensor, int, float, bool, str, type(None))


def _only_plain(by_name: Mapping[str, T]) -> dict[str, T]:
    plain = {}
    for name, value in by_name.items():
        if is_plain(value):
            plain[name] = value
        else:
            notice(f"Warning: self.{name} holds more than tensors, numbers and text, so it is not saved.", once=True)
    return plain


def _filled(target: object, value: object) -> object:
    """Return what an attribute becomes. A dict is filled in place, so that a defaultdict or a Counter stays one."""
    if not (isinstance(target, dict) and isinstance(value, dict)):
        return value
    items = {key: _filled(target.get(key), item) for key, item in value.items()}
    target.clear()
    for key, item in items.items():
        target[key] = item
    return target


def _may_be_filled(value: object) -> bool:
    """Whether it is a list or a dict, other than one of layers or weights."""
    if isinstance(value, dict):
        first = next(iter(value.values()), None)
    elif type(value) is list:
        first = next(iter(value), None)
    else:
        return False
    return not isinstance(first, nn.Parameter) and not callable(first)


def _length(value: object) -> int:
    """Return the number of items in all the lists that it holds."""
    if isinstance(value, dict):
        return sum(map(_length, value.values()))
    if isinstance(value, list):
        return len(value) + sum(map(_length, value))
    return 0


def _is_total(value: object) -> bool:
    if isinstance(value, dict):
        return all(map(_is_total, value.values()))
    return type(value) in (int, float, Tensor)


def _stamp(value: object) -> object:
    """Return something that changes when a number, a tensor or a dict of them does, and None for any other value."""
    if type(value) is Tensor:
        return id(value), 0 if value.is_inference() else value._version
    if isinstance(value, dict) and len(value) <= LARGEST_WATCHED_DICT and _is_total(value):
        return [_stamp(item) for item in value.values()]
    if type(value) is int or type(value) is float:
        return value
    return None


def _copy(value: object) -> object:
    """Return a copy that later steps do not change. Any kind of dict becomes a plain one."""
    if isinstance(value, dict):
        return {key: _copy(item) for key, item in value.items()}
    if isinstance(value, list):  # its tensors are appended and then left alone, so they need no copy
        return [item if isinstance(item, Tensor) else _copy(item) for item in value]
    if isinstance(value, Tensor):
        return value.detach().clone()
    return value
