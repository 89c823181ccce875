"""Shards, the unit of work, and the one that a thread is running."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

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


@dataclass
class ShardContext:
    """The shard that a thread is running. On a batch that is cut it is the engine's `CutContext`."""

    shard: Shard
    noise_seed: int
    draws: int = 0  # calls of `randn_like` so far


class _Running(threading.local):
    context: ShardContext | None = None


running = _Running()


@contextmanager
def running_as(context: ShardContext | None) -> Iterator[None]:
    earlier, running.context = running.context, context
    try:
        yield
    finally:
        running.context = earlier


def uncut_step(shard: Shard, noise_seed: int) -> AbstractContextManager:
    """Wraps a step on a batch that is not cut, so that `randn_like` gives each sample its own noise."""
    return running_as(ShardContext(shard, noise_seed))
