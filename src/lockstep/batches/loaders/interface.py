"""What every kind of loader takes and gives.

A `Loader` reads one of the user's loaders in laps. A lap is one pass over it. An epoch is one lap, except that a short
loader beside a longer one may be read several times.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from lockstep.distributed import one_rank
from lockstep.distributed.group import Group
from lockstep.sharding import batch_state
from lockstep.sharding.mesh import Mesh

Original = TypeVar("Original")
Item = TypeVar("Item")
LapKey = tuple[int | str, ...]  # see `lap_key`


class Batch(NamedTuple):
    """One global batch, of which this rank may hold only its own rows."""

    indices: list[int]  # of its samples
    open: Callable[[], Any]  # returns its data. All ranks call it together, since it may communicate.
    numbered: bool = True  # else the indices only count the rows, and do not tell which samples those are

    @property
    def rows(self) -> int:
        return len(self.indices)


class Position(NamedTuple):
    """How far a loader has got in an epoch. Checkpoints hold it as a dict, so its values are plain."""

    lap: int = 0
    done: int = 0  # batches of this lap
    rows: int = 0  # samples of this lap, which give a stream its indices
    orders: int = 0  # that the sampler has drawn in the whole run before this lap's
    bookmarks: tuple[tuple[int, str], ...] = ()  # the `Bookmark` of each worker of a stream
    last_worker: int = 0  # of a stream: the one that made the last batch
    states: tuple[object, ...] = ()  # what `state_dict` gave, one for each worker


class Setting(NamedTuple):
    """Where a loader is read."""

    label: str  # such as "val_dataloader 0"
    group: Group
    mesh: Mesh | None  # if batches are sharded
    device: torch.device
    stop_at: tuple[object, ...]  # what a data set may refer to without owning it, such as the Trainer
    may_be_split: bool  # the data was set up where each rank could take its own part

    @property
    def shards_to_send(self) -> int | None:
        """Into how many shards a batch is split for sending, or None to send it whole.

        A bit-for-bit run sends it whole, so that it is sharded later just as in a single process.
        """
        if self.mesh is None or self.mesh.ordered:
            return None
        return self.mesh.shard_count

    def pins(self, loader: object) -> bool:
        """Whether the batches of the user's loader go into pinned memory."""
        return bool(getattr(loader, "pin_memory", False)) and self.device.type == "cuda"


class Loader(Generic[Original]):
    """Reads one of the user's loaders, the `original`. Its batches are the same on any number of ranks."""

    can_hang = True  # false where no code of the user's runs

    def __init__(self, original: Original, seed: int, setting: Setting) -> None:
        self.original = original
        self.seed = seed
        self.setting = setting
        self.group = setting.group
        self.mesh = setting.mesh

    def batches(self, epoch: int, start: Position) -> Iterator[tuple[Batch, Position]]:
        """Yield the rest of a lap, each batch with the position after it. All ranks iterate together."""
        raise NotImplementedError

    def catch_up(self, epoch: int, end: Position, exhausted: bool) -> None:
        """For a resumed run: take the state that reading this earlier epoch up to `end` would have left.

        With `exhausted`, the loader was then asked for one more batch, and had none.
        """

    def close(self) -> None:
        """End any workers."""


def lap_key(seed: int, epoch: int, lap: int) -> LapKey:
    """Return what the seeds of a lap are derived from, as in `derive(*key, batch_number)`."""
    if lap == 0:
        return seed, epoch
    return seed, epoch, "lap", lap


@contextmanager
def reading() -> Iterator[None]:
    """Run the user's loading code as if in a single process and outside any step, even if a step is fetching.

    No other rank runs the same code, so it must not communicate.
    """
    outer = batch_state.current
    batch_state.current = None
    try:
        with one_rank.loading(is_alone=True):
            yield
    finally:
        batch_state.current = outer


def identity(item: Item) -> Item:
    """The collate function of our own DataLoaders, and what opens a batch that is whole already."""
    return item
