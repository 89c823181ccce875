"""Shards, the unit of work, and what a step may ask about the one it runs on."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from lockstep.batches.randomness import derive, keyed_normal

Items = TypeVar("Items", bound=Sequence)


def cut(items: Items, count: int) -> list[Items]:
    """Cut into `count` contiguous parts, as even as possible. The first parts get the extra items."""
    size, extra = divmod(len(items), count)
    edges = [part * size + min(part, extra) for part in range(count + 1)]
    return [items[edges[part] : edges[part + 1]] for part in range(count)]  # type: ignore[misc]


class Shard(NamedTuple):
    number: int
    indices: list[int]
    data: Any


class Batch(NamedTuple):
    """One global batch, of which this process has loaded its own shards."""

    indices: list[list[int]]  # of every shard, empty ones and other ranks' too
    shards: list[Shard]
    whole: Any  # this process's samples collated as one, if a hook will read them
    load: Callable[[Sequence[range]], list[Shard]] | None = None  # any rows by their positions, a shard for each range
    several: bool = False  # from several loaders, of which `indices` are the first's

    @property
    def rows(self) -> int:
        return sum(map(len, self.indices))

    @property
    def own_indices(self) -> list[int]:
        return [index for shard in self.shards for index in shard.indices]


class Weighted(NamedTuple):
    """A shard's mean over `weight` things."""

    value: Any
    weight: float


class Counted(Weighted):
    """A mean over something other than samples, whose total is known only once all shards have run."""


class BatchIndex(int):
    """`batch_idx` or `dataloader_idx`, marked so that merging the shards' outputs does not add it up like a count."""


@dataclass
class ShardContext:
    """The shard that a thread is running."""

    shard: Shard
    share: float  # of the batch's samples
    noise_seed: int
    draws: int = 0
    marks: list[tuple[Tensor, Any]] = field(default_factory=list)  # scalars that are not plain means over samples

    def mark_of(self, value: Any) -> Any:
        """The mark on this scalar, which survives `.detach()` and `.item()`."""
        for marked, mark in self.marks:
            if isinstance(value, Tensor):
                if value.numel() == 1 and value.data_ptr() == marked.data_ptr():
                    return mark
            elif isinstance(value, float) and value and marked.numel() == 1 and repr(value) == repr(marked.item()):
                return mark
        return None


class _Running(threading.local):
    turn: ShardContext | None = None


running = _Running()


@contextmanager
def uncut_step(shard: Shard, noise_seed: int) -> Iterator[None]:
    """Wraps a step on a batch that is not cut, so that `randn_like` gives each sample its own noise."""
    running.turn = ShardContext(shard, 1, noise_seed)
    try:
        yield
    finally:
        running.turn = None


def gather_rows(rows: Tensor) -> Tensor:
    return rows


def batch_sum(value: Tensor) -> Tensor:
    return value


def randn_like(rows: Tensor) -> Tensor:
    """Normal noise for a tensor with one row per sample. A sample gets the same noise however the batch is cut.

    In training the noise is new at every step. In evaluation it is the same in every epoch.
    """
    turn = running.turn
    if turn is None:
        return torch.randn_like(rows)
    if len(rows) != len(turn.shard.indices):
        raise ValueError(f"lockstep.randn_like needs one row per sample: {len(turn.shard.indices)}, not {len(rows)}")
    turn.draws += 1
    seed = derive(turn.noise_seed, turn.draws)
    return keyed_normal(seed, turn.shard.indices, rows[0].numel(), rows.dtype, rows.device).view(rows.shape)


def summed(total: Tensor) -> Tensor:
    """Declare that a loss or a logged value is a sum over the batch: `loss = lockstep.summed(loss)`."""
    turn = running.turn
    if turn is None or turn.share == 1:
        return total
    # The mean of these estimates, weighted by samples, is the batch's sum.
    estimate = total / turn.share
    turn.marks.append((estimate, Weighted(None, len(turn.shard.indices))))
    return estimate


def mean_over(mean: Tensor, count: Tensor | float) -> Tensor:
    """Declare that a loss or a logged value is a mean over `count` things, such as tokens, and not over samples.

    Return or log the result as it is: `loss = lockstep.mean_over(loss, mask.sum())`.
    """
    turn = running.turn
    if turn is not None and turn.share != 1:
        turn.marks.append((mean, Counted(None, float(count))))
    return mean
