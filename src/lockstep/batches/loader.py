"""Loads this process's shards of each batch, in an order that depends on the seed and the epoch alone."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, TensorDataset, default_collate

from lockstep.batches.collation import host_generators_kept
from lockstep.batches.randomness import derive, host_state, seed_host
from lockstep.batches.shards import Batch, Shard, cut
from lockstep.distributed import processes
from lockstep.distributed.group import Group
from lockstep.messages import notice

ENOUGH_SHARED_MEMORY = 256 * 2**20


class TensorRows(TensorDataset):
    """Tensors held in memory, one row per sample. A shard is one indexing operation, not a loop over samples."""


class _Job(NamedTuple):
    seed: int
    shards: list[list[int]]
    whole: bool


class _Collator(Dataset):
    """Fetches and collates the shards of one batch, in a loader worker if there are any."""

    def __init__(self, loader: DataLoader) -> None:
        self.dataset, self.collate, self.user_init = loader.dataset, loader.collate_fn, loader.worker_init_fn
        self.draws = False

    def __getitem__(self, job: _Job) -> list:
        shards = [self._samples(job.seed, indices) for indices in job.shards]
        if job.whole:
            shards.append([sample for samples in shards for sample in samples])
        collated = []
        for indices, samples in zip([*job.shards, []], shards, strict=False):
            seed_host(derive(job.seed, indices))
            collated.append(self.collate(samples))
        return collated

    def _samples(self, seed: int, indices: list[int]) -> list:
        # A seed for each sample makes augmentation independent of shards and workers. Only random data pays for it.
        if not self.draws:
            before = host_state()
            samples = self._fetch(indices)
            self.draws = host_state() != before
        if self.draws:
            samples = []
            for index in indices:
                seed_host(derive(seed, index))
                samples += self._fetch([index])
        return samples

    def _fetch(self, indices: list[int]) -> list:
        fetch_many = getattr(self.dataset, "__getitems__", None)
        return fetch_many(indices) if fetch_many else [self.dataset[index] for index in indices]

    def start_worker(self, worker: int) -> None:
        processes.start_loader_worker()
        if self.user_init is not None:
            info = torch.utils.data.get_worker_info()
            object.__setattr__(info, "dataset", self.dataset)  # the user's function expects the user's data set
            self.user_init(worker)


def _unchanged(item: Any) -> Any:
    return item


@dataclass
class ShardedLoader:
    """Stands in for a DataLoader. It has no position of its own, so a resumed run loads nothing that it skips."""

    original: DataLoader
    group: Group
    device: torch.device
    shard_count: int
    seed: int
    position: Callable[[], tuple[int, int]]  # the epoch, and how many of its batches are done
    whole: bool  # whether a hook reads the batch

    def __post_init__(self) -> None:
        self._own = cut(range(self.shard_count), self.group.size)[self.group.rank]
        self._jobs: list[_Job] = []
        self._epochs_drawn = 0
        self._tensors = self._resident_tensors()
        self._inner: Any = None if self._tensors else self._inner_loader(self._jobs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "original":
            raise AttributeError(name)
        return getattr(self.original, name)

    def __len__(self) -> int:
        return len(self.original)

    def __iter__(self) -> Iterator[Batch]:
        # A generator, so this runs at the first next(): Lightning calls iter() before it restores its counters.
        epoch, done = self.position()
        plan = [cut(indices, self.shard_count) for indices in self._order(epoch)[done:]]
        if self._inner is None:
            loaded: Iterator[list] = self._take([self._mine(indices) for indices in plan])
        else:
            self._jobs[:] = [
                _Job(derive(self.seed, epoch, at), mine := self._mine(indices), self.whole and bool(mine))
                for at, indices in enumerate(plan, done)
            ]
            self._inner.generator.manual_seed(derive(self.seed, epoch, self.group.rank))  # for `worker_init_fn`
            loaded = iter(self._inner)
        for at, (indices, data) in enumerate(zip(plan, loaded, strict=True), done):
            shards = [Shard(n, indices[n], part) for n, part in zip(self._own, data, strict=False) if indices[n]]
            load = partial(self._load, derive(self.seed, epoch, at), indices)
            yield Batch(indices, shards, data[-1] if self.whole and shards else None, load)

    def _load(self, seed: int, indices: list[list[int]], ranges: Sequence[range]) -> list[Shard]:
        everyone = list(chain(*indices))
        parts = [[everyone[at] for at in positions] for positions in ranges]
        if self._tensors:
            data = [[tensor[part] for tensor in self._tensors] for part in parts]
        else:
            # A data set that is meant for workers may open files, which the next epoch's workers must not inherit.
            with host_generators_kept():
                [data] = self._inner_loader([_Job(seed, parts, False)], num_workers=1, persistent_workers=False)
        return [Shard(number, part, data[number]) for number, part in enumerate(parts)]

    def _mine(self, indices: list[list[int]]) -> list[list[int]]:
        return [indices[number] for number in self._own if indices[number]]

    def _order(self, epoch: int) -> list[list[int]]:
        sampler = self.original.sampler
        if getattr(sampler, "generator", None) is not None:
            # A sampler's own generator reaches this epoch only by way of the earlier ones.
            for earlier in range(self._epochs_drawn, epoch):
                self._draw(earlier)
        # Rank 0's order holds, in case a custom sampler is not seeded.
        return self.group.broadcast("the order of samples", self._draw(epoch))

    def _draw(self, epoch: int) -> list[list[int]]:
        seed_host(derive(self.seed, epoch))
        self._epochs_drawn = epoch + 1
        # A DataLoader first draws its workers' seed. So do we, to get the order that it would give.
        torch.empty((), dtype=torch.int64).random_(generator=self.original.generator)
        batches = islice(self.original.batch_sampler, len(self))  # type: ignore[arg-type]
        return [
            list(indices) if isinstance(indices, list) else torch.as_tensor(indices).tolist() for indices in batches
        ]

    def _resident_tensors(self) -> list[Tensor]:
        data = self.original.dataset
        if type(data) is not TensorRows or self.original.collate_fn is not default_collate:
            return []
        size = sum(tensor.nbytes for tensor in data.tensors)
        fits = self.device.type == "cuda" and size < torch.cuda.mem_get_info(self.device)[0] / 10
        return [tensor.to(self.device) if fits else tensor for tensor in data.tensors]

    def _take(self, batches: list[list[list[int]]]) -> Iterator[list]:
        if self.whole:
            batches = [[*shards, list(chain(*shards))] if shards else [] for shards in batches]
        parts = [indices for shards in batches for indices in shards]
        # The whole epoch's row numbers at once, which on a GPU is also one copy instead of one a step.
        numbers = torch.from_numpy(np.fromiter(chain(*parts), np.int64)).to(self._tensors[0].device)
        rows = iter(numbers.split([len(indices) for indices in parts]))
        for shards in batches:
            yield [[tensor.index_select(0, own) for tensor in self._tensors] for own in islice(rows, len(shards))]

    def _inner_loader(self, jobs: list[_Job], **changes: Any) -> DataLoader:
        original, collator = self.original, _Collator(self.original)
        workers: dict[str, Any] = {}
        if original.num_workers and _has_shared_memory():
            names = ("num_workers", "prefetch_factor", "persistent_workers", "multiprocessing_context", "timeout")
            workers = (
                {name: getattr(original, name) for name in names} | {"worker_init_fn": collator.start_worker} | changes
            )
        return DataLoader(
            collator,
            batch_size=None,
            sampler=jobs,
            collate_fn=_unchanged,
            pin_memory=original.pin_memory and self.device.type == "cuda",
            generator=torch.Generator(),
            **workers,
        )


def _has_shared_memory() -> bool:
    size = shutil.disk_usage("/dev/shm").total if Path("/dev/shm").is_dir() else ENOUGH_SHARED_MEMORY
    if size < ENOUGH_SHARED_MEMORY:
        notice(
            f"Loading without workers: /dev/shm has only {size >> 20} MB. The results are the same. "
            "To use workers in a container, pass --shm-size=2g to `docker run`.",
            once=True,
        )
    return size >= ENOUGH_SHARED_MEMORY
