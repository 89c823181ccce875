"""Runs an indexed loader's jobs, through a DataLoader of our own that has the original's workers."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from lockstep.batches.loaders import workers
from lockstep.batches.loaders.interface import Setting, identity, reading
from lockstep.batches.loaders.samples import Fetcher, Job
from lockstep.batches.randomness import host_generators_kept


class JobRunner:
    """What a job gives depends on its `Want`."""

    def __init__(self, original: DataLoader, setting: Setting) -> None:
        self._original = original
        self.fetcher = Fetcher(original, setting)
        self._jobs: list[Job] = []  # the sampler of `_loader`
        self._loader: DataLoader | None = None  # kept from lap to lap, for persistent workers

    def run(self, jobs: list[Job], worker_seed: int, pin_memory: bool, prefetch_factor: int) -> Iterator[Any]:
        """Return the jobs' results in order. `pin_memory` and `prefetch_factor` keep their values until `close`."""
        self._jobs[:] = jobs
        if self._loader is None:
            self._loader = self._make_loader(self._jobs, pin_memory, prefetch_factor=prefetch_factor)
        self._loader.generator.manual_seed(worker_seed)  # for `worker_init_fn`
        self.fetcher.forget_generators()
        return workers.start(self._loader)

    def run_now(self, job: Job) -> Any:
        """Return one job's result, without disturbing the jobs that are running or the global generators."""
        self.fetcher.forget_generators()
        with host_generators_kept(), reading():
            # In a new worker: a data set that is meant for workers may open files, which later ones must not inherit.
            loader = self._make_loader([job], pin_memory=False, num_workers=1, persistent_workers=False)
            [result] = workers.start(loader)
        return result

    def close(self) -> None:
        self._loader = None  # torch ends the workers with their loader

    def _make_loader(self, jobs: list[Job], pin_memory: bool, **worker_options: int) -> DataLoader:
        """`worker_options` replace those of the original. They are ignored if there are no workers."""
        options: dict[str, Any] = {}
        if self._original.num_workers and workers.can_be_used():
            options = workers.options(self._original) | worker_options
        return DataLoader(
            self.fetcher,
            batch_size=None,
            sampler=jobs,
            collate_fn=identity,
            pin_memory=pin_memory,
            generator=torch.Generator(),
            **options,
        )
