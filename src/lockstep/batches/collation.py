"""What all kinds of loader have in common: their interface, collating shards, and loader workers."""

import multiprocessing
import random
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, get_worker_info

from lockstep.batches.randomness import derive, seed_host
from lockstep.batches.shards import Batch, Shard
from lockstep.distributed import processes

ENOUGH_SHARED_MEMORY = 256 * 2**20


class Cutting(NamedTuple):
    """How the batches of one epoch are cut, and what this process loads of them."""

    shard_count: int
    own: range  # the numbers of this process's shards
    whole: bool = False  # also its samples collated as one, for a hook that reads the batch
    everything: bool = False  # `Batch.load` will be asked for all rows of every batch

    def mine(self, parts: list) -> list:
        return [parts[number] for number in self.own if parts[number]]

    def batch(self, indices: list[list[int]], data: list, load: Any) -> Batch:
        """`data` holds this process's shards that have rows, and then the whole if that was asked for."""
        shards = [Shard(number, indices[number], part) for number, part in zip(self.own, data, strict=False)]
        shards = [shard for shard in shards if shard.indices]
        return Batch(indices, shards, data[-1] if self.whole and shards else None, load)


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
    """Reads one of the user's loaders, the `original`, as batches of shards."""

    def __init__(self, original: Any, seed: int) -> None:
        self.original, self.seed = original, seed

    def batches(self, epoch: int, start: Position, cutting: Cutting) -> Iterator[tuple[Batch, Position]]:
        """The rest of a lap. Each batch comes with the position after it."""
        raise NotImplementedError

    def catch_up(self, epoch: int, end: Position, exhausted: bool) -> None:
        """Become as if this earlier epoch had been read to `end`, and with `exhausted` been asked for more."""

    def close(self) -> None:
        """End any workers."""

    def key(self, epoch: int, lap: int) -> tuple:
        """What the random numbers of a lap are derived from."""
        return (self.seed, epoch, "lap", lap) if lap else (self.seed, epoch)


def collate(function: Any, seed: int, indices: list, shards: list[list], whole: bool) -> list:
    """Collate each shard's samples, and with `whole` also all of them together."""
    jobs = list(zip(indices, shards, strict=True))
    if whole and shards:
        jobs.append(([], [sample for samples in shards for sample in samples]))
    collated = []
    for key, samples in jobs:
        seed_host(derive(seed, key))
        # Collators often pop a key, and the same samples may be collated again.
        collated.append(function([dict(sample) if type(sample) is dict else sample for sample in samples]))
    return collated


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
    with processes.stop_signals_held() if forks else nullcontext():
        return iter(loader)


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
