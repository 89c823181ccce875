"""Logged values over an epoch: the same on every rank, and kept as plain numbers."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric

from lockstep.lightning_api import pl
from lockstep.trainer import internals

MOST_UNREAD = 1000  # values of one key
ACROSS: dict[str, Callable] = {"sum": sum, "min": min, "max": max}


class Key(NamedTuple):
    """What `self.log` was told about a value. Checkpoints store it."""

    hook: str
    name: str
    on_step: bool
    on_epoch: bool
    reduction: str
    prog_bar: bool
    logger: bool
    add_dataloader_idx: bool
    metric: str | None  # the attribute's name, if a metric object was logged


@dataclass(slots=True)
class _Tally:
    """The values of one key in this epoch. Tensors are read only when needed, since that waits for the GPU."""

    last: Any = None
    total: float = 0.0
    weight: float = 0.0
    computed: Tensor | None = None
    unread: list[tuple[Any, float]] = field(default_factory=list)

    def add(self, value: float, weight: float, reduction: str) -> None:
        if reduction == "mean":
            self.total += value * weight
        else:
            self.total = ACROSS[reduction]([self.total, value]) if self.weight else value
        self.weight += weight

    def read(self, reduction: str) -> "_Tally":
        unread, self.unread = self.unread, []
        for value, weight in unread:
            self.add(float(value), weight, reduction)
        return self

    def value(self, reduction: str) -> float:
        self.read(reduction)
        if reduction != "mean":
            return self.total
        return self.total / self.weight if self.weight else math.nan


class _Values(dict):
    """What Lightning calls `metrics`. The progress bar's are numbers, so they are made only if it asks."""

    def __missing__(self, kind: str) -> dict[str, float]:
        return {name: value.item() for name, value in self[f"{kind} tensors"].items()}


@cache
def _reduction(function: Any, on_step: bool, on_epoch: bool) -> str:
    """The name of a `reduce_fx`, after Lightning's own checks."""
    return internals.LogMetadata("", "", on_step=on_step, on_epoch=on_epoch, reduce_fx=function).reduce_fx.__name__


def _key(hook: str, name: str, levels: tuple[bool, bool], reduction: str, metric: str | None, options: dict) -> Key:
    flags = bool(options.get("prog_bar")), options.get("logger") is not False, options.get("add_dataloader_idx", True)
    return Key(hook, name, *levels, reduction, *flags, metric)


class Results(dict):
    """Takes the place of Lightning's result collection, which syncs key by key and costs 450 µs a value."""

    def __init__(self, training: bool, metric_named: Callable[[str], Metric]) -> None:
        super().__init__()
        self.training, self._metric_named = training, metric_named
        self.batch = self.batch_size = None  # Lightning sets these
        self.dataloader_idx: int | None = None
        self.rows = 0  # of the batch under way; 0 between batches
        self._keys: dict[tuple, Key] = {}

    @torch.compiler.disable
    def log(self, fx: str, name: str, value: Any, on_step: bool, on_epoch: bool, **options: Any) -> None:
        """The end of Lightning's `self.log`, which has made the value a metric or a copy with no dimensions."""
        metric = options["metric_attribute"] if isinstance(value, Metric) else None
        key = _key(fx, name, (on_step, on_epoch), _reduction(options["reduce_fx"], on_step, on_epoch), metric, options)
        if self._keys.setdefault((fx, name, self.dataloader_idx), key) != key:
            raise pl.utilities.exceptions.MisconfigurationException(
                f"You called `self.log({name}, ...)` twice in `{fx}` with different arguments. Use two names."
            )
        size = None if options["batch_size"] is None else int(options["batch_size"])
        self.add(key, value, size or self.rows or 1)

    def add(self, key: Key, value: Any, weight: float) -> None:
        """`value` is a number, or a tensor with no dimensions that nothing changes later."""
        if (tally := self.get((key, self.dataloader_idx))) is None:
            tally = self[key, self.dataloader_idx] = _Tally()
        tally.computed = None
        tally.last = self._metric_named(key.metric)._forward_cache if key.metric else value
        if key.metric:
            return
        if not isinstance(value, Tensor):
            tally.read(key.reduction).add(value, weight, key.reduction)
        elif key.on_epoch:
            tally.unread.append((value, weight))
            if len(tally.unread) >= MOST_UNREAD:
                tally.read(key.reduction)

    def copy(self) -> dict:
        return {place: replace(tally, unread=list(tally.unread)) for place, tally in self.items()}

    def replace(self, earlier: dict) -> None:
        """Go back to a `copy`."""
        self.clear()
        self.update(earlier)

    def _value(self, key: Key, tally: _Tally, on_step: bool) -> Tensor | None:
        if on_step and isinstance(tally.last, float):
            return torch.scalar_tensor(tally.last, dtype=torch.float64)
        if on_step:
            return None if tally.last is None else torch.as_tensor(tally.last, dtype=torch.float64).detach()
        if tally.computed is None and key.metric:
            tally.computed = self._metric_named(key.metric).compute()
            if not isinstance(tally.computed, Tensor):
                raise ValueError(f"The `compute()` return of {key.name!r} must be a tensor, not {tally.computed!r}")
        elif tally.computed is None:
            tally.computed = torch.tensor(tally.value(key.reduction), dtype=torch.float64)
        return tally.computed

    def metrics(self, on_step: bool) -> dict[str, dict]:
        """The values for callbacks, loggers and the progress bar, under the names that Lightning gives them."""
        found = _Values({"callback": {}, "log": {}, "pbar tensors": {}})
        for (key, loader), tally in self.items():
            if loader != self.dataloader_idx or not (key.on_step if on_step else key.on_epoch):
                continue
            if (value := self._value(key, tally, on_step)) is None:
                continue
            suffix = f"/dataloader_idx_{loader}" if loader is not None and key.add_dataloader_idx else ""
            level = ("_step" if on_step else "_epoch") if key.on_step and key.on_epoch else ""
            forked = key.name + level + suffix
            if key.logger:
                found["log"][forked] = value
            if self.training or not on_step:
                found["callback"][key.name + suffix] = found["callback"][forked] = value
            if key.prog_bar:
                found["pbar tensors"][forked] = value
        return found

    def reset(self, metrics: bool | None = None, fx: str | None = None) -> None:
        if fx and self.rows:  # Lightning asks in a loop's first batch, which after a resume is not the epoch's first
            return
        for key, loader in list(self):
            if fx is None or (key.hook == fx and not key.metric):
                del self[key, loader]
                if key.metric:
                    self._metric_named(key.metric).reset()

    def cpu(self) -> None:
        """Lightning calls this at the end."""
        for (key, _), tally in self.items():
            tally.read(key.reduction)

    def state(self) -> list[tuple]:
        self.cpu()
        return [(tuple(key), loader, tally.total, tally.weight) for (key, loader), tally in self.items()]

    def restore(self, state: list[tuple]) -> None:
        self.update({(Key(*key), loader): _Tally(None, total, weight) for key, loader, total, weight in state})

    def agree(self, states: list[list[tuple]]) -> dict[str, dict[int, float]]:
        """Adopt the value of the first rank that logged each key. Returns those that differed, by rank."""
        differing = {}
        by_key: dict[tuple, dict[int, tuple]] = {}
        for rank, state in enumerate(states):
            for key, loader, *sums in state:
                by_key.setdefault((Key(*key), loader), {})[rank] = tuple(sums)
        for (key, loader), ranks in by_key.items():
            if key.metric:
                self.setdefault((key, loader), _Tally())
                continue
            self[key, loader] = _Tally(None, *next(iter(ranks.values())))
            values = {rank: _Tally(None, *sums).value(key.reduction) for rank, sums in ranks.items()}
            if len(set(map(repr, values.values()))) > 1:
                differing[key.name] = values
        return differing
