"""What all kinds of loader have in common: their interface, and collating."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from lockstep.batches.generators import Generators
from lockstep.batches.randomness import derive, host_generators, set_host_generators
from lockstep.distributed import one_rank, processes
from lockstep.distributed.group import Group
from lockstep.sharding import batch_state
from lockstep.sharding.mesh import Mesh


class Batch(NamedTuple):
    """One batch of all ranks."""

    indices: list[int]  # of its samples
    open: Callable[[], Any]  # gives its data. All ranks call it together, since each may hold only its own rows.
    numbered: bool = True  # else the indices only count the rows, and do not tell which samples those are

    @property
    def rows(self) -> int:
        return len(self.indices)


class Position(NamedTuple):
    """How far a loader has got in an epoch. Checkpoints hold it as a dict."""

    lap: int = 0  # beside a longer loader, a loader is read several times in one epoch
    done: int = 0  # batches of this lap
    rows: int = 0  # samples of this lap, which give a stream its indices
    orders: int = 0  # that the sampler has drawn in the whole run before this lap's
    bookmarks: tuple = ()  # for each worker of a stream
    last_worker: int = 0
    states: tuple = ()  # what `state_dict` gave, one for each worker


class Setting(NamedTuple):
    """Where a loader is read."""

    label: str  # such as "val_dataloader 0"
    group: Group
    mesh: Mesh | None  # if batches are cut
    device: torch.device
    stop_at: tuple[object, ...]  # what a data set may lead to without owning it, such as the Trainer
    may_be_split: bool  # the data was set up where each rank could take its own part

    @property
    def shards_to_send(self) -> int | None:
        """Into how many a batch is cut for sending. Bit for bit it is cut later, just as in a single process."""
        return None if self.mesh is None or self.mesh.ordered else self.mesh.shard_count

    def pins(self, loader: object) -> bool:
        return bool(getattr(loader, "pin_memory", False)) and self.device.type == "cuda"


class Loader:
    """Reads one of the user's loaders, the `original`, as batches."""

    can_hang = True  # false where no code of the user's runs

    def __init__(self, original: Any, seed: int, setting: Setting) -> None:
        self.original = original
        self.seed = seed
        self.setting = setting
        self.group = setting.group
        self.mesh = setting.mesh

    def batches(self, epoch: int, start: Position) -> Iterator[tuple[Batch, Position]]:
        """The rest of a lap. Each batch comes with the position after it."""
        raise NotImplementedError

    def catch_up(self, epoch: int, end: Position, exhausted: bool) -> None:
        """Become as if this earlier epoch had been read to `end`, and with `exhausted` been asked for more."""

    def close(self) -> None:
        """End any workers."""

    def key(self, epoch: int, lap: int) -> tuple:
        return lap_key(self.seed, epoch, lap)


def lap_key(seed: int, epoch: int, lap: int) -> tuple:
    """What the random numbers of a lap are derived from."""
    return (seed, epoch, "lap", lap) if lap else (seed, epoch)


class Collate:
    """Calls the user's collate function, with all generators seeded for the batch."""

    def __init__(self, function: Callable, setting: Setting) -> None:
        self.function = function
        self.generators = Generators(function, setting.stop_at, setting.label)

    def __call__(self, seed: int, key: object, samples: Any) -> Any:
        with self.generators.kept():
            self.generators.seed(derive(seed, key))
            batch = self.function(copied(samples))
        return self(seed, key, samples) if self.generators.finds_more() else batch


def copied(samples: Any) -> Any:
    """Collators often pop a key, and the same samples may be collated again."""
    return [dict(each) if type(each) is dict else each for each in samples] if type(samples) is list else samples


class _Stuck(processes.Interrupted):
    """Raised on all ranks at once: a stop signal has found the loader of one of them stuck."""

    def __init__(self, numbers: list[int]) -> None:
        super().__init__(max(numbers))


def unless_stuck(batches: Iterator, group: Group, may_stop: Callable[[], bool], save: Callable[[], None]) -> Iterator:
    """The batches, until a stop signal finds a rank's loader stuck. All ranks then `save` and stop.

    A rank that has begun a step has no state left to resume from. But the ranks exchange whatever they have loaded, so
    the others still wait for the stuck one, and serve its request.
    """

    def stop(numbers: list[int]) -> None:
        raise _Stuck(numbers)

    def next_unless_stuck() -> Any:
        try:
            with processes.abandonable(may_leave=lambda: not group.is_talking):
                return next(batches, None)
        except _Stuck:
            raise
        except processes.Interrupted:  # held until after the save, since freeing a loader waits for its workers
            group.request("stop", processes.received)
            stop([processes.received])  # a single rank serves no requests

    group.servers["stop"] = stop
    while True:
        try:
            batch = next_unless_stuck() if may_stop() else next(batches, None)
        except _Stuck:
            save()
            processes.received = 0
            raise
        if batch is None:
            return
        yield batch


@contextmanager
def reading() -> Iterator[None]:
    """For the user's loading code. No other rank runs it alike, so it finds no ranks and no step, even inside one."""
    outer = batch_state.current
    batch_state.current = None
    try:
        with one_rank.loading(is_alone=True):
            yield
    finally:
        batch_state.current = outer


def unchanged(item: Any) -> Any:
    return item


@contextmanager
def host_generators_kept() -> Iterator[None]:
    """Afterwards torch's, Python's and NumPy's generators are as they were."""
    states = host_generators()
    try:
        yield
    finally:
        set_host_generators(states)
