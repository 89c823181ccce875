"""Loads this process's samples of each batch by index, in an order that depends on the seed and the epoch alone."""

from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, TensorDataset, default_collate

from lockstep.batches import collation, whole
from lockstep.batches.collation import Batch, Loader, Position
from lockstep.batches.randomness import derive, host_state, seed_host
from lockstep.distributed.group import Group
from lockstep.messages import notice
from lockstep.sharding.lifetime import NeedsWhole
from lockstep.sharding.mesh import Mesh
from lockstep.sharding.per_shard import PerShard


class TensorRows(TensorDataset):
    """Tensors held in memory, one row per sample. A shard is one indexing operation, not a loop over samples."""


class _Job(NamedTuple):
    """What a worker loads of one batch."""

    seed: int
    groups: list[list[int]]  # of samples: the batch, or this process's shards
    collates: bool  # each group. Else the samples are handed over as they are.


class _Collator(Dataset):
    """Fetches and collates the samples of one batch, in a loader worker if there are any."""

    def __init__(self, loader: DataLoader) -> None:
        self.dataset, self.collate = loader.dataset, loader.collate_fn
        self.draws = False  # whether the data set has been seen to draw random numbers

    def __getitem__(self, job: _Job) -> list:
        groups = [self._samples(job.seed, indices) for indices in job.groups]
        if not job.collates:
            return collation.packed(groups)
        return [collation.collate(self.collate, job.seed, *each) for each in zip(job.groups, groups, strict=True)]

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
    """A DataLoader over a data set with indices. A resumed run loads nothing that it skips.

    torch's own collate function, and one that is declared `per_shard`, make each shard's part directly. Any other may
    look across samples, so the ranks swap their samples and it gets them all.
    """

    def __init__(self, original: DataLoader, seed: int, group: Group, mesh: Mesh | None, device: torch.device) -> None:
        super().__init__(original, seed, group, mesh)
        self.device, self._collate = device, original.collate_fn
        self._by_shard = mesh is not None and (self._collate is default_collate or isinstance(self._collate, PerShard))
        self._to_rehearse = mesh is not None and mesh.rehearse and isinstance(self._collate, PerShard)
        self._jobs: list[_Job] = []
        self._orders_drawn = 0
        self._lap: tuple = (None, 0, [])  # the current one's key, the orders drawn before it, and its order
        self._tensors = self._resident_tensors()
        self.can_hang = not self._tensors
        self._inner: Any = None

    def batches(self, epoch: int, start: Position) -> Iterator[tuple[Batch, Position]]:
        key = self.key(epoch, start.lap)
        if not start.done or key != self._lap[0]:  # else the rest of this lap is planned anew
            orders = max(start.orders, epoch, self._orders_drawn)
            self._lap = key, orders, self._order(key, orders)
        _, orders, order = self._lap
        if self._to_rehearse and (first := next((each for each in order if len(each) > 1), None)):
            self._rehearse(first)
        by_shard = self._by_shard
        jobs = [self._job(derive(*key, at), indices) for at, indices in enumerate(order[start.done :], start.done)]
        loaded = self._take(jobs) if self._tensors else self._run(jobs, derive(*key, self.group.rank))
        for at, job in enumerate(jobs, start.done):
            position, indices = Position(start.lap, at + 1, orders=orders), order[at]
            yield Batch(indices, partial(self._open, job, indices, by_shard, next(loaded))), position
            if by_shard != self._by_shard:
                yield from self.batches(epoch, position)
                return

    def _job(self, seed: int, indices: list[int]) -> _Job:
        if self.mesh is None or not (self._by_shard or self.mesh.peers):
            return _Job(seed, [indices], True)
        return _Job(seed, whole.own_rows(indices, self.mesh.shard_count, self.mesh.local_ids), self._by_shard)

    def _open(self, job: _Job, indices: list[int], by_shard: bool, loaded: Any) -> Any:
        if self.mesh is not None and by_shard:
            try:
                return whole.joined(self.mesh, len(indices), loaded, self._collate)
            except NeedsWhole as reason:
                self._by_shard = False
                whole.give_up(self.mesh, self._collate, str(reason))
                loaded = self._load_now(job._replace(collates=False))
        elif job.collates:
            return loaded[0]
        groups = list(chain(*self.group.exchange("the samples of a batch", collation.unpacked(loaded))))
        if not all(isinstance(samples, list) for samples in groups):  # `__getitems__` has made batches of them
            return self.group.broadcast("a batch", self._load_now(_Job(job.seed, [indices], True)))[0]
        return collation.collate(self._collate, job.seed, indices, list(chain(*groups)))

    def _rehearse(self, indices: list[int]) -> None:
        assert self.mesh is not None
        own = whole.own_rows(indices, self.mesh.shard_count, range(1))[0]
        reason = None
        if self.group.rank == 0:
            [samples] = collation.unpacked(self._load_now(_Job(0, [own if len(own) > 1 else indices[:2]], False)))
            reason = whole.why_not_by_shard(self._collate, samples)
        self._to_rehearse = False
        if reason := self.group.broadcast("the rehearsal of a collate function", reason):
            self._by_shard = False
            whole.give_up(self.mesh, self._collate, reason)

    def catch_up(self, epoch: int, end: Position, exhausted: bool) -> None:
        self._draw_until(end.orders + 1)

    def close(self) -> None:
        self._inner = None  # torch ends the workers with their loader

    def _load_now(self, job: _Job) -> Any:
        # A data set that is meant for workers may open files, which the next epoch's workers must not inherit.
        with collation.host_generators_kept():
            [loaded] = collation.start(self._inner_loader([job], num_workers=1, persistent_workers=False))
        return loaded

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
        parts = [indices for job in jobs for indices in job.groups]
        # The whole epoch's row numbers at once, which on a GPU is also one copy instead of one a step.
        numbers = torch.from_numpy(np.fromiter(chain(*parts), np.int64)).to(self._tensors[0].device)
        rows = iter(numbers.split([len(indices) for indices in parts]) if parts else ())
        for job in jobs:
            yield [[tensor.index_select(0, own) for tensor in self._tensors] for own in islice(rows, len(job.groups))]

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
