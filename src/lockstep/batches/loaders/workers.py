"""Starts loader workers."""

import math
import multiprocessing
import os
import random
import shutil
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, get_worker_info
from torch.utils.data._utils.worker import _generate_state

from lockstep.distributed import one_rank, processes
from lockstep.messages import notice

ENOUGH_SHARED_MEMORY = 256 * 2**20


class WorkerStart:
    """The `worker_init_fn` of our own DataLoaders, whose data set wraps the user's.

    With `numbers`, this rank's workers stand for those of the user's loader that have these numbers.
    """

    def __init__(self, original: DataLoader, numbers: range | None) -> None:
        self._users = original.worker_init_fn
        self._total = original.num_workers
        self._numbers = numbers
        self._environment = one_rank.loader_environment()

    def __call__(self, worker: int) -> None:
        processes.start_loader_worker()
        os.environ.update(self._environment)
        info: Any = get_worker_info()
        object.__setattr__(info, "dataset", info.dataset.dataset)  # the user's code expects the user's data set
        if self._numbers is not None:
            self._stand_for(self._numbers[worker], info)
        if self._users is not None:
            self._users(info.id)

    def _stand_for(self, number: int, info: Any) -> None:
        """Take the number and the seeds that torch would have given that worker."""
        base_seed = info.seed - info.id
        for name, value in {"id": number, "num_workers": self._total, "seed": base_seed + number}.items():
            object.__setattr__(info, name, value)
        random.seed(info.seed)
        torch.manual_seed(info.seed)
        np.random.seed(_generate_state(base_seed, number))


def options(original: DataLoader, numbers: range | None = None) -> dict[str, Any]:
    """For a DataLoader of ours with the original's workers, or with those that have these numbers."""
    names = ("num_workers", "prefetch_factor", "persistent_workers", "multiprocessing_context", "timeout")
    found = {name: getattr(original, name) for name in names} | {"worker_init_fn": WorkerStart(original, numbers)}
    return found if numbers is None else found | {"num_workers": len(numbers)}


def prefetch_factor(original: DataLoader, makers: int) -> int:
    """For one of so many ranks that take turns at making whole batches."""
    return math.ceil((original.prefetch_factor or 1) / makers)


def start(loader: DataLoader) -> Iterator:
    method = (loader.multiprocessing_context or multiprocessing).get_start_method(allow_none=True)
    forks = loader.num_workers and method in ("fork", None)  # a fork server would keep the mask for good
    if forks:
        processes.release_freed_memory()  # or each worker would end up with a copy of it
    with processes.stop_signals_held() if forks else nullcontext(), processes.noting_loader_workers():
        return iter(loader)


def shared_memory() -> int:
    """Bytes through which workers can hand over tensors."""
    return shutil.disk_usage("/dev/shm").total if Path("/dev/shm").is_dir() else ENOUGH_SHARED_MEMORY


def can_be_used() -> bool:
    size = shared_memory()
    if size < ENOUGH_SHARED_MEMORY:
        notice(
            f"Loading without workers: /dev/shm has only {size >> 20} MB. The results are the same. "
            "To use workers in a container, pass --shm-size=2g to `docker run`.",
            once=True,
        )
    return size >= ENOUGH_SHARED_MEMORY
