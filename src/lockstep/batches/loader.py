"""Loads this process's shards of each batch by index, in an order that depends on the seed and the epoch alone."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, TensorDataset, default_collate

from lockstep.batches import collation
from lockstep.batches.collation import Cutting, Loader, Position
from lockstep.batches.randomness import derive, host_state, seed_host
from lockstep.batches.shards import Batch, Shard, cut
from lockstep.distributed.group import Group
from lockstep.messages import notice


class TensorRows(TensorDataset):
    """Tensors held in memory, one row per sample. A shard is one indexing operation, not a loop over samples."""


class _Job(NamedTuple):
    """What a worker loads of one batch."""

    seed: int
    shards: list[list[int]]
    whole: bool


class _Collator(Dataset):
    """Fetches and collates the shards of one batch, in a loader worker if there are any."""

    def __init__(self, loader: DataLoader) -> None:
        self.dataset, self.collate = loader.dataset, loader.collate_fn
        self.draws = False  # whether the data set has been seen to draw random numbers

    def __getitem__(self, job: _Job) -> list:
        shards = [self._samples(job.seed, indices) for indices in job.shards]
        return collation.collate(self.collate, job.seed, job.shards, shards, job.whole)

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


class IndexedLoader(Loader):
    """A DataLoader over a data set with indices. A resumed run loads nothing that it skips."""

    def __init__(self, original: DataLoader, seed: int, group: Group, device: torch.device) -> None:
        super().__init__(original, seed)
        self.group, self.device = group, device
        self._jobs: list[_Job] = []
        self._orders_drawn = 0
        self._lap: tuple = (None, 0, [])  # the current one's key, the orders drawn before it, and its order
        self._tensors = self._resident_tensors()
        self._inner: Any = None

    def batches(self, epoch: int, start: Position, cutting: Cutting) -> Iterator[tuple[Batch, Position]]:
        key = self.key(epoch, start.lap)
        if not start.done or key != self._lap[0]:  # else the rest of this lap is cut anew
            orders = max(start.orders, epoch, self._orders_drawn)
            self._lap = key, orders, self._order(key, orders)
        _, orders, order = self._lap
        plan = [cut(indices, cutting.shard_count) for indices in order[start.done :]]
        jobs = []
        for at, indices in enumerate(plan, start.done):
            jobs.append(_Job(derive(*key, at), cutting.mine(indices), cutting.whole))
            if cutting.everything:
                jobs.append(_Job(derive(*key, at), [list(chain(*indices))], False))
        loaded = self._take(jobs) if self._tensors else self._run(jobs, derive(*key, self.group.rank))
        for at, indices in enumerate(plan, start.done):
            data, everything = next(loaded), next(loaded) if cutting.everything else None
            load = partial(self._load, (*key, at), indices, everything)
            yield cutting.batch(indices, data, load), Position(start.lap, at + 1, orders=orders)

    def catch_up(self, epoch: int, end: Position, exhausted: bool) -> None:
        self._draw_until(end.orders + 1)

    def close(self) -> None:
        self._inner = None  # torch ends the workers with their loader

    def _load(self, key: tuple, indices: list, everything: list | None, ranges: Sequence[range]) -> list[Shard]:
        everyone = list(chain(*indices))
        parts = [[everyone[at] for at in positions] for positions in ranges]
        if everything and parts == [everyone]:
            data = [everything.pop()]
        elif self._tensors:
            data = [[tensor[part] for tensor in self._tensors] for part in parts]
        else:
            # A data set that is meant for workers may open files, which the next epoch's workers must not inherit.
            loader = self._inner_loader([_Job(derive(*key), parts, False)], num_workers=1, persistent_workers=False)
            with collation.host_generators_kept():
                [data] = collation.start(loader)
        return [Shard(number, part, data[number]) for number, part in enumerate(parts)]

    def _order(self, key: tuple, earlier_orders: int) -> list[list[int]]:
        self._draw_until(earlier_orders)
        # Rank 0's order holds, in case a custom sampler is not seeded.
        return self.group.broadcast("the order of samples", self._draw(key))

    def _draw_until(self, orders: int) -> None:
        """A sampler's own generator reaches an order only by way of the earlier ones."""
        if getattr(self.original.sampler, "generator", None) is not None:
            for earlier in range(self._orders_drawn, orders):
                self._draw(self.key(earlier, 0))
        self._orders_drawn = orders

    def _draw(self, key: tuple) -> list[list[int]]:
        seed_host(derive(*key))
        self._orders_drawn += 1
        # A DataLoader first draws its workers' seed. So do we, to get the order that it would give.
        torch.empty((), dtype=torch.int64).random_(generator=self.original.generator)
        batches = islice(self.original.batch_sampler, len(self.original))
        # A copy, since a batch sampler may fill the same list again.
        return [list(batch) if isinstance(batch, list) else torch.as_tensor(batch).tolist() for batch in batches]

    def _resident_tensors(self) -> list[Tensor]:
        data = self.original.dataset
        if type(data) is not TensorRows or self.original.collate_fn is not default_collate:
            return []
        size = sum(tensor.nbytes for tensor in data.tensors)
        fits = self.device.type == "cuda" and size < torch.cuda.mem_get_info(self.device)[0] / 10
        return [tensor.to(self.device) if fits else tensor for tensor in data.tensors]

    def _take(self, jobs: list[_Job]) -> Iterator[list]:
        batches = [[*job.shards, list(chain(*job.shards))] if job.whole and job.shards else job.shards for job in jobs]
        parts = [indices for shards in batches for indices in shards]
        # The whole epoch's row numbers at once, which on a GPU is also one copy instead of one a step.
        numbers = torch.from_numpy(np.fromiter(chain(*parts), np.int64)).to(self._tensors[0].device)
        rows = iter(numbers.split([len(indices) for indices in parts]) if parts else ())
        for shards in batches:
            yield [[tensor.index_select(0, own) for tensor in self._tensors] for own in islice(rows, len(shards))]

    def _run(self, jobs: list[_Job], worker_seed: int) -> Iterator[list]:
        self._jobs[:] = jobs
        self._inner = self._inner_loader(self._jobs) if self._inner is None else self._inner
        self._inner.generator.manual_seed(worker_seed)  # for `worker_init_fn`
        return collation.start(self._inner)

    def _inner_loader(self, jobs: list[_Job], **changes: Any) -> DataLoader:
        original = self.original
        workers = collation.worker_options(original) | changes if original.num_workers and _can_use_workers() else {}
        return DataLoader(
            _Collator(original),
            batch_size=None,
            sampler=jobs,
            collate_fn=collation.unchanged,
            pin_memory=original.pin_memory and self.device.type == "cuda",
            generator=torch.Generator(),
            **workers,
        )


def _can_use_workers() -> bool:
    size = collation.shared_memory()
    if size < collation.ENOUGH_SHARED_MEMORY:
        notice(
            f"Loading without workers: /dev/shm has only {size >> 20} MB. The results are the same. "
            "To use workers in a container, pass --shm-size=2g to `docker run`.",
            once=True,
        )
    return size >= collation.ENOUGH_SHARED_MEMORY
