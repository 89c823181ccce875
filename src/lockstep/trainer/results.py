"""Logged values over an epoch: the same on every rank, and kept as plain numbers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lockstep.lightning_api import pl
from lockstep.trainer import internals

MOST_UNREAD = 1000  # values of one key
_COMBINE: dict[str, Callable[[list[float]], float]] = {"sum": sum, "min": min, "max": max}


class Key(NamedTuple):
    """What `self.log` was told about a value. Checkpoints store it."""

    hook: str
    name: str
    on_step: bool
    on_epoch: bool
    reduction: str  # "mean", "sum", "min" or "max"
    prog_bar: bool
    logger: bool
    add_dataloader_idx: bool
    metric: str | None  # the attribute's name, if a metric object was logged


@dataclass(slots=True)
class _Tally:
    """The values of one key in this epoch. Tensors are read only when needed, since that waits for the GPU."""

    last: Tensor | float | None = None
    total: float = 0.0
    weight: float = 0.0
    computed: Tensor | None = None  # the epoch's value, until another is added
    unread: list[tuple[Tensor, float]] = field(default_factory=list)  # each with its weight

    def add(self, value: float, weight: float, reduction: str) -> None:
        if reduction == "mean":
            self.total += value * weight
        elif self.weight:
            self.total = _COMBINE[reduction]([self.total, value])
        else:
            self.total = value
        self.weight += weight

    def read(self, reduction: str) -> None:
        """Add the tensors that have been waiting."""
        unread = self.unread
        self.unread = []
        for value, weight in unread:
            self.add(float(value), weight, reduction)

    def value(self, reduction: str) -> float:
        self.read(reduction)
        if reduction != "mean":
            return self.total
        if not self.weight:
            return math.nan
        return self.total / self.weight


Tallies = dict[tuple[Key, int | None], _Tally]  # by the key and the `dataloader_idx`
# A tally in a checkpoint, which holds only plain tuples: the key's fields, the `dataloader_idx`, the total, the weight.
StoredTally = tuple[tuple[str, str, bool, bool, str, bool, bool, bool, str | None], int | None, float, float]


class _Values(dict[str, dict[str, Tensor]]):
    """What Lightning calls `metrics`: the values for "callback", "log" and "pbar".

    The progress bar's are numbers, so they are made from "pbar tensors" only if it asks.
    """

    def for_progress_bar(self) -> dict[str, float]:
        return {name: value.item() for name, value in self["pbar tensors"].items()}

    def __missing__(self, kind: str) -> dict[str, float]:
        if kind != "pbar":
            raise KeyError(kind)
        return self.for_progress_bar()


@cache
def _reduction_name(reduce_fx: Callable[..., object], on_step: bool, on_epoch: bool) -> str:
    """Return the name of a `reduce_fx`, after Lightning's own checks."""
    return internals.LogMetadata("", "", on_step=on_step, on_epoch=on_epoch, reduce_fx=reduce_fx).reduce_fx.__name__


class Results(Tallies):
    """Takes the place of Lightning's result collection, which syncs key by key and costs 450 µs a value.

    Lightning calls `log`, `metrics`, `reset` and `cpu`, and sets `batch`, `batch_size` and `dataloader_idx`.
    """

    def __init__(self, module: nn.Module, training: bool) -> None:
        super().__init__()
        self.training = training
        self.batch: object = None
        self.batch_size: int | None = None
        self.dataloader_idx: int | None = None
        self.rows = 0  # of the batch under way; 0 between batches
        self._module = module
        self._keys: dict[tuple[str, str, int | None], Key] = {}  # by the hook, the name and the `dataloader_idx`

    @torch.compiler.disable
    def log(
        self,
        fx: str,
        name: str,
        value: Tensor | Metric,
        *,
        on_step: bool,
        on_epoch: bool,
        reduce_fx: Callable[..., object],
        batch_size: int | None,
        metric_attribute: str | None,
        prog_bar: bool = False,
        logger: bool | None = None,
        add_dataloader_idx: bool = True,
        **_about_syncing: object,
    ) -> None:
        """The end of Lightning's `self.log`, which has made the value a metric or a copy with no dimensions."""
        key = Key(
            hook=fx,
            name=name,
            on_step=on_step,
            on_epoch=on_epoch,
            reduction=_reduction_name(reduce_fx, on_step, on_epoch),
            prog_bar=bool(prog_bar),
            logger=logger is not False,
            add_dataloader_idx=add_dataloader_idx,
            metric=metric_attribute if isinstance(value, Metric) else None,
        )
        if self._keys.setdefault((fx, name, self.dataloader_idx), key) != key:
            raise pl.utilities.exceptions.MisconfigurationException(
                f"You called `self.log({name}, ...)` twice in `{fx}` with different arguments. Use two names."
            )
        tally = self.get((key, self.dataloader_idx))
        if tally is None:
            tally = self[key, self.dataloader_idx] = _Tally()
        tally.computed = None
        if isinstance(value, Metric):  # it keeps its own totals
            tally.last = self._metric_of(key)._forward_cache
            return
        tally.last = value
        if on_epoch:
            given_rows = 0 if batch_size is None else int(batch_size)
            tally.unread.append((value, given_rows or self.rows or 1))
            if len(tally.unread) >= MOST_UNREAD:
                tally.read(key.reduction)

    def metrics(self, on_step: bool) -> _Values:
        """Return the last step's values or else the epoch's, under the names that Lightning gives them."""
        found = _Values({"callback": {}, "log": {}, "pbar tensors": {}})
        for (key, loader), tally in self.items():
            is_at_this_level = key.on_step if on_step else key.on_epoch
            if loader != self.dataloader_idx or not is_at_this_level:
                continue
            value = _step_value(tally) if on_step else self._epoch_value(key, tally)
            if value is None:
                continue
            suffix = ""
            if loader is not None and key.add_dataloader_idx:
                suffix = f"/dataloader_idx_{loader}"
            level = ""
            if key.on_step and key.on_epoch:
                level = "_step" if on_step else "_epoch"
            full_name = key.name + level + suffix
            if key.logger:
                found["log"][full_name] = value
            if self.training or not on_step:
                found["callback"][key.name + suffix] = value
                found["callback"][full_name] = value
            if key.prog_bar:
                found["pbar tensors"][full_name] = value
        return found

    def reset(self, metrics: bool | None = None, fx: str | None = None) -> None:
        """Forget all values, or only the numbers that the hook `fx` has logged."""
        if fx and self.rows:  # Lightning asks in a loop's first batch, which after a resume is not the epoch's first
            return
        for key, loader in list(self):
            if fx is None or (key.hook == fx and not key.metric):
                del self[key, loader]
                if key.metric:
                    self._metric_of(key).reset()

    def cpu(self) -> None:
        """Read every tensor that is waiting, so that the totals are complete. Lightning calls this at the end."""
        for (key, _), tally in self.items():
            tally.read(key.reduction)

    def logged_metric_names(self) -> list[str]:
        """Return the names in the module of the metric objects that have been logged."""
        return [key.metric for key, _ in self if key.metric]

    def _metric_of(self, key: Key) -> Metric:
        return self._module.get_submodule(key.metric)  # type: ignore[arg-type, return-value]

    def _epoch_value(self, key: Key, tally: _Tally) -> Tensor:
        if tally.computed is not None:
            return tally.computed
        if key.metric:
            value = self._metric_of(key).compute()
            if not isinstance(value, Tensor):
                raise ValueError(f"The `compute()` return of {key.name!r} must be a tensor, not {value!r}")
        else:
            value = torch.tensor(tally.value(key.reduction), dtype=torch.float64)
        tally.computed = value
        return value

    # For a batch that is skipped

    def snapshot(self) -> Tallies:
        return {place: replace(tally, unread=list(tally.unread)) for place, tally in self.items()}

    def undo(self, snapshot: Tallies) -> None:
        self.clear()
        self.update(snapshot)

    # For checkpoints and the other ranks

    def state(self) -> list[StoredTally]:
        self.cpu()
        return [((*key,), loader, tally.total, tally.weight) for (key, loader), tally in self.items()]

    def restore(self, state: list[StoredTally]) -> None:
        for fields, loader, total, weight in state:
            self[Key(*fields), loader] = _Tally(total=total, weight=weight)

    def agree(self, states: Sequence[list[StoredTally]]) -> dict[str, dict[int, float]]:
        """Given every rank's `state`, adopt the value of the first rank that logged each key.

        Returns the values that differed, by name and then by rank.
        """
        everyones: dict[tuple[Key, int | None], dict[int, _Tally]] = {}
        for rank, state in enumerate(states):
            for fields, loader, total, weight in state:
                by_rank = everyones.setdefault((Key(*fields), loader), {})
                by_rank[rank] = _Tally(total=total, weight=weight)
        differing = {}
        for (key, loader), by_rank in everyones.items():
            if key.metric:
                self.setdefault((key, loader), _Tally())
                continue
            self[key, loader] = by_rank[min(by_rank)]
            values = {rank: tally.value(key.reduction) for rank, tally in by_rank.items()}
            if len(set(map(repr, values.values()))) > 1:  # as text, in which NaN equals NaN
                differing[key.name] = values
        return differing


def _step_value(tally: _Tally) -> Tensor | None:
    if tally.last is None:
        return None
    return torch.as_tensor(tally.last, dtype=torch.float64).detach()
