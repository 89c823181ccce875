"""What all kinds of loader have in common: their interface, collating, and loader workers."""

import multiprocessing
import pickle
import random
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, get_worker_info

from lockstep.batches.randomness import derive, seed_host
from lockstep.distributed import pickling, processes
from lockstep.distributed.group import Group
from lockstep.messages import UsageError
from lockstep.sharding.mesh import Mesh

ENOUGH_SHARED_MEMORY = 256 * 2**20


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


class Loader:
    """Reads one of the user's loaders, the `original`, as batches. There is a `mesh` if they are cut."""

    can_hang = True  # false where no code of the user's runs

    def __init__(self, original: Any, seed: int, group: Group, mesh: Mesh | None) -> None:
        self.original, self.seed, self.group, self.mesh = original, seed, group, mesh

    def batches(self, epoch: int, start: Position) -> Iterator[tuple[Batch, Position]]:
        """The rest of a lap. Each batch comes with the position after it."""
        raise NotImplementedError

    def catch_up(self, epoch: int, end: Position, exhausted: bool) -> None:
        """Become as if this earlier epoch had been read to `end`, and with `exhausted` been asked for more."""

    def close(self) -> None:
        """End any workers."""

    def key(self, epoch: int, lap: int) -> tuple:
        """What the random numbers of a lap are derived from."""
        return (self.seed, epoch, "lap", lap) if lap else (self.seed, epoch)


def collate(function: Any, seed: int, key: Any, samples: Any) -> Any:
    seed_host(derive(seed, key))
    # Collators often pop a key, and the same samples may be collated again.
    return function(
        [dict(each) if type(each) is dict else each for each in samples] if type(samples) is list else samples
    )


def packed(value: Any) -> Any:
    """In a loader worker, one message, where its queue would open a file for each tensor."""
    return value if get_worker_info() is None else pickling.pickled(value)


def unpacked(value: Any) -> Any:
    return pickle.loads(value) if isinstance(value, bytes) else value


class WorkerStart:
    """The `worker_init_fn` of our own DataLoaders, whose data set wraps the user's."""

    def __init__(self, original: DataLoader) -> None:
        self.users = original.worker_init_fn

    def __call__(self, worker: int) -> None:
        processes.start_loader_worker()
        info: Any = get_worker_info()
        object.__setattr__(info, "dataset", info.dataset.dataset)  # the user's code expects the user's data set
        if self.users is not None:
            self.users(worker)


def worker_options(original: DataLoader) -> dict[str, Any]:
    names = ("num_workers", "prefetch_factor", "persistent_workers", "multiprocessing_context", "timeout")
    return {name: getattr(original, name) for name in names} | {"worker_init_fn": WorkerStart(original)}


def start(loader: DataLoader) -> Iterator:
    method = (loader.multiprocessing_context or multiprocessing).get_start_method(allow_none=True)
    forks = loader.num_workers and method in ("fork", None)  # a fork server would keep the mask for good
    with processes.stop_signals_held() if forks else nullcontext(), processes.noting_loader_workers():
        return iter(loader)


def unless_stuck(batches: Iterator, group: Group, may_stop: Callable[[], bool], save: Callable[[], None]) -> Iterator:
    """The batches, until a stop signal finds a rank's loader stuck. All ranks then `save` and stop.

    They agree on that before each step, since a rank that has begun one has no state left to resume from.
    """
    while True:
        if not may_stop():
            batch = next(batches, None)
        else:
            batch, stuck = None, None
            try:
                try:
                    with processes.abandonable():
                        batch = next(batches, None)
                except processes.Interrupted as stop:
                    stuck = stop  # kept until after the save, since freeing a loader waits for its workers
                number = max(group.exchange("the loading of a batch", processes.received if stuck else 0))
            except UsageError:  # on all ranks at once, if the stuck one has missed an exchange of the loader's own
                if not (number := processes.received):
                    raise
            if number:
                save()
                processes.received = 0
                raise processes.Interrupted(number)
        if batch is None:
            return
        yield batch


def unchanged(item: Any) -> Any:
    return item


def shared_memory() -> int:
    """Bytes through which workers can hand over tensors."""
    return shutil.disk_usage("/dev/shm").total if Path("/dev/shm").is_dir() else ENOUGH_SHARED_MEMORY


@contextmanager
def host_generators_kept() -> Iterator[None]:
    """Afterwards torch's, Python's and NumPy's generators are as they were."""
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        random.setstate(states[1])
        np.random.set_state(states[2])
