"""Scalars whose whole-batch value is known without a rehearsal, because the step itself said what they are."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any


@dataclass
class Mark:
    """A shard's value, with what is known about it."""

    value: Any


@dataclass
class Weighted(Mark):
    """A mean over `weight` things."""

    weight: Any


@dataclass
class Counted(Weighted):
    """A mean over something other than samples, whose total is known only once all shards have run."""


@dataclass
class ValueOf(Mark):
    """What a metric's call returned. The whole batch's value is what that call returns when it is replayed."""

    metric: str
    call: int
    key: Any  # if the call returned a dict


class BatchIndex(int):
    """`batch_idx` or `dataloader_idx`, which must not be added up like a count."""


def bare(value: Any) -> Any:
    if isinstance(value, Mark):
        return value.value
    return int(value) if isinstance(value, BatchIndex) else value


def weighted_mean(values: Sequence[Any], weights: Sequence[float]) -> Any:
    total = sum(weights)
    if len(values) == 1 or not total:
        return values[0]
    # A mean over nothing is NaN, and must not spoil the others.
    return add_up([value * (weight / total) for value, weight in zip(values, weights, strict=True) if weight])


def add_up(values: Sequence[Any]) -> Any:
    """Gives floats and float64 tensors the same bits, which Python's `sum` does not."""
    return reduce(add, values)
