"""Logged values: merged over the shards, the same on every rank, and kept as plain numbers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from lockstep.batches.shards import Weighted
from lockstep.merging.metrics import ValueOf
from lockstep.merging.rules import weighted_mean

ACROSS: dict[str, Callable] = {"sum": sum, "min": min, "max": max}


class Key(NamedTuple):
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
class Log:
    """One call of `self.log`."""

    key: Key
    value: Any
    batch_size: int | None
    mark: Any = None


def snapshot(scalar: Tensor) -> Tensor | float:
    """Its value now, since the step may go on to change it in place. On a GPU a copy, since reading it would wait."""
    return scalar.item() if scalar.is_cpu else scalar.detach().reshape(()).clone()


class LogMerger:
    def __init__(self, shard_count: int) -> None:
        self._shard_count = shard_count
        self._first_sizes: dict[Key, int | None] = {}

    def merge(self, shards: Sequence[list[Log]], sizes: Sequence[int], metric_values: dict) -> Any:
        """Add the whole batch's value for each key that any shard logged."""
        calls: dict[tuple[Key, int], list[tuple[Log, int]]] = {}
        for logs, size in zip(shards, sizes, strict=True):
            repeats: dict[Key, int] = {}
            for log in logs:
                repeats[log.key] = repeats.get(log.key, 0) + 1
                calls.setdefault((log.key, repeats[log.key]), []).append((log, size))
        for (key, _), made in calls.items():
            yield (key, None if key.metric else _batch_value(made, metric_values), self._batch_weight(key, made))

    def _batch_weight(self, key: Key, made: list[tuple[Log, int]]) -> float:
        given = [log.batch_size for log, _ in made]
        first = self._first_sizes.setdefault(key, given[0])
        if all(log.batch_size in (None, size) for log, size in made):
            return sum(size for _, size in made)
        if first and all(size == first for size in given):  # a constant weighs every batch alike, however it is cut
            return first * self._shard_count
        return sum(size or 0 for size in given)


def _batch_value(made: list[tuple[Log, int]], metric_values: dict) -> float:
    first = made[0][0]
    values = [float(log.value) for log, _ in made]
    from_metric = isinstance(first.mark, ValueOf) and all(log.mark == first.mark for log, _ in made)
    if from_metric and (whole := metric_values.get(first.mark[:2])) is not None:
        return float(whole if first.mark.key is None else whole[first.mark.key])
    if all(isinstance(log.mark, Weighted) for log, _ in made):
        return weighted_mean(values, [log.mark.weight for log, _ in made])
    if first.key.reduction != "mean":
        return ACROSS[first.key.reduction](values)
    given = [log.batch_size or 0 for log, _ in made]
    return weighted_mean(values, given if len(set(given)) > 1 else [size for _, size in made])
