"""Starts loader workers."""

import math
import multiprocessing
import os
import random
import shutil
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, get_worker_info
from torch.utils.data._utils.worker import WorkerInfo, _generate_state

from lockstep.distributed import children, heap, one_rank, stop_signals
from lockstep.messages import notice

ENOUGH_SHARED_MEMORY = 256 * 2**20  # bytes
_WORKER_OPTIONS = ("num_workers", "prefetch_factor", "persistent_workers", "multiprocessing_context", "timeout")


class WorkerStart:
    """The `worker_init_fn` of our own DataLoaders, whose data set wraps the user's.

    With `numbers`, this rank's workers stand for those of the user's loader that have these numbers.
    """

    def __init__(self, original: DataLoader, numbers: range | None) -> None:
        self._worker_init_fn = original.worker_init_fn
        self._num_workers = original.num_workers
        self._numbers = numbers
        self._environment = one_rank.loader_environment()

    def __call__(self, worker: int) -> None:
        stop_signals.start_loader_worker()
        os.environ.update(self._environment)
        info = get_worker_info()
        assert info is not None
        # The user's code expects the user's data set.
        _change(info, dataset=info.dataset.dataset)  # type: ignore[attr-defined]
        if self._numbers is not None:
            self._stand_for(self._numbers[worker], info)
        if self._worker_init_fn is not None:
            self._worker_init_fn(info.id)

    def _stand_for(self, number: int, info: WorkerInfo) -> None:
        """Take the number and the seeds that torch would have given that worker."""
        base_seed = info.seed - info.id
        _change(info, id=number, num_workers=self._num_workers, seed=base_seed + number)
        random.seed(info.seed)
        torch.manual_seed(info.seed)
        np.random.seed(_generate_state(base_seed, number))


def _change(info: WorkerInfo, **attributes: object) -> None:
    for name, value in attributes.items():
        object.__setattr__(info, name, value)  # WorkerInfo refuses a plain assignment


def options(original: DataLoader, numbers: range | None = None) -> dict[str, Any]:
    """Return the arguments for a DataLoader of ours with the original's workers, or those that have these numbers."""
    arguments = {name: getattr(original, name) for name in _WORKER_OPTIONS}
    arguments["worker_init_fn"] = WorkerStart(original, numbers)
    if numbers is not None:
        arguments["num_workers"] = len(numbers)
    return arguments


def prefetch_factor(original: DataLoader, maker_count: int) -> int:
    """Return one rank's share of the original's prefetching, if so many take turns at making whole batches."""
    return math.ceil((original.prefetch_factor or 1) / maker_count)


def start(loader: DataLoader) -> Iterator[Any]:
    """Return `iter(loader)`, which starts its workers."""
    context = loader.multiprocessing_context or multiprocessing
    forks = loader.num_workers > 0 and context.get_start_method(allow_none=True) in ("fork", None)
    with ExitStack() as stack:
        if forks:
            heap.release_freed_memory()  # or each worker would end up with a copy of it
            # Only for a plain fork: a fork server would keep the signal mask for good.
            stack.enter_context(stop_signals.stop_signals_held())
        stack.enter_context(children.noting_loader_workers())
        return iter(loader)


def shared_memory() -> int:
    """Return the size in bytes of the memory through which workers hand over tensors."""
    if not Path("/dev/shm").is_dir():
        return ENOUGH_SHARED_MEMORY
    return shutil.disk_usage("/dev/shm").total


def can_be_used() -> bool:
    """Whether there is enough shared memory for workers. If not, a notice says so."""
    size = shared_memory()
    if size >= ENOUGH_SHARED_MEMORY:
        return True
    notice(
        f"Loading without workers: /dev/shm has only {size >> 20} MB. The results are the same. "
        "To use workers in a container, pass --shm-size=2g to `docker run`.",
        once=True,
    )
    return False
