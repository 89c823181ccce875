"""A DataLoader over a data set with indices. Each batch is made once, and a resumed run loads nothing that it skips."""

import math
from collections.abc import Callable, Iterator
from enum import Enum, auto
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset, default_collate

from lockstep.batches import comparison
from lockstep.batches.comparison import Probe
from lockstep.batches.loaders import bindings, collation, workers
from lockstep.batches.loaders.collation import Batch, Loader, Position, Setting
from lockstep.batches.loaders.orders import Order, Orders
from lockstep.batches.loaders.samples import Fetcher, Job, Want
from lockstep.batches.randomness import derive
from lockstep.batches.transfer import handover, parcels, whole
from lockstep.batches.transfer.parcels import Parcel
from lockstep.messages import notice
from lockstep.sharding.lifetime import NeedsWhole
from lockstep.sharding.local_map.per_shard import PerShard

FIRST_PROBE = 12  # samples that the ranks compare before the first batch, and at batch 1024, 2048 and so on of a lap
LATER_PROBE = 4  # and before each later lap
LARGE_BYTES = 2**27  # of whole batches, one in each worker. Beyond it, workers load pieces of a batch.
PIECES_OF_A_SHARD = 4


class TensorRows(TensorDataset):
    """Tensors held in memory, one row per sample. A shard is one indexing operation, not a loop over samples."""


class Maker(Enum):
    """Who makes batch k."""

    THIS_PROCESS = auto()  # the only one
    EACH_SHARD = auto()  # its own rows: for torch's collate function, and one that is declared `per_shard`
    IN_TURNS = auto()  # rank k mod N: any other collate function may look across samples
    FIRST_RANK = auto()  # the ranks hold different data, or a batch depends on those before it


class _Lap(NamedTuple):
    key: tuple
    earlier_orders: int
    order: Order


class IndexedLoader(Loader):
    """Loads batches by their indices, through a DataLoader of its own with the original's workers."""

    def __init__(self, original: DataLoader, seed: int, setting: Setting) -> None:
        super().__init__(original, seed, setting)
        self._fetcher = Fetcher(original, setting)
        self._orders = Orders(original, setting, partial(collation.lap_key, seed))
        self._lap = _Lap((), 0, [])
        self._for_whole_batches = Maker.IN_TURNS if self.group.size > 1 else Maker.THIS_PROCESS
        is_declared = isinstance(original.collate_fn, PerShard)
        by_shard = self.mesh is not None and (is_declared or original.collate_fn is default_collate)
        self._maker = Maker.EACH_SHARD if by_shard else self._for_whole_batches
        self._to_rehearse = self.mesh is not None and self.mesh.rehearse and is_declared
        self._sample_bytes: int | None = None  # known once the ranks have compared their samples
        self._tensors = self._resident_tensors()
        self.can_hang = not self._tensors
        self._jobs: list[Job] = []
        self._inner: DataLoader | None = None

    def batches(self, epoch: int, start: Position) -> Iterator[tuple[Batch, Position]]:
        key = self.key(epoch, start.lap)
        if not start.done or key != self._lap.key:  # else the rest of this lap is planned anew
            orders = max(start.orders, epoch, self._orders.drawn)
            self._lap = _Lap(key, orders, self._orders.draw(key, orders))
        _, orders, order = self._lap
        was_compared = self._sample_bytes is not None
        if not was_compared:
            self._compare_data(order[start.done :])
        if self._to_rehearse and self._maker is Maker.EACH_SHARD:
            self._rehearse(order)

        done = start.done
        probe = self._probe(order[done:], LATER_PROBE) if was_compared and not self._tensors else None
        while done < len(order):
            maker = self._maker
            jobs = [Job(Want.BATCHES, derive(*key, at), [order[at]]) for at in range(done, len(order))]
            own = self._own_jobs(jobs)
            loaded = self._run([probe, *own] if probe else own, derive(*key, self.group.rank))
            if probe:  # it goes ahead of the batches, and so needs no worker of its own
                self._compare_samples(probe, next(loaded))
                probe = None
            for open_batch in self._openers(jobs, loaded) if self._maker is maker else ():
                done += 1
                yield Batch(order[done - 1], open_batch), Position(start.lap, done, orders=orders)
                if done >= 1024 and done.bit_count() == 1:
                    self._compare_data(order[done:])
                if self._maker is not maker:
                    break

    def catch_up(self, epoch: int, end: Position, exhausted: bool) -> None:
        self._orders.draw_until(end.orders + 1)

    def close(self) -> None:
        self._inner = None  # torch ends the workers with their loader

    # Who makes a batch

    def _change_maker(self, maker: Maker) -> None:
        self._maker = maker
        self.close()

    def _compare_data(self, order: Order) -> None:
        if job := self._probe(order, FIRST_PROBE):
            self._compare_samples(job, self._load_now(job))

    def _probe(self, order: Order, count: int) -> Job | None:
        """The job that loads samples to compare, unless that is needless or the data sets plainly differ."""
        if self.group.size == 1 or self._maker is Maker.FIRST_RANK or not order:
            return None
        data = self.original.dataset
        if difference := comparison.difference_in_layout(self.setting, data, with_contents=self._sample_bytes is None):
            self._leave_to_first_rank(difference)
            return None
        indices = list(chain(*order))
        places = np.linspace(0, len(indices) - 1, min(count, len(indices)), dtype=int)
        return Job(Want.PROBE, 0, [[indices[at] for at in places], order[0]])

    def _compare_samples(self, job: Job, found: Probe) -> None:
        self._fetcher.draws |= found.draws  # or each new worker would load its first batch twice to find out
        if self._sample_bytes is None:
            self._sample_bytes = self.group.broadcast("the size of a sample", found.sample_bytes)
        again = partial(self._load_now, job)
        if difference := comparison.difference_in_samples(self.setting, self.original.dataset, found, again):
            self._leave_to_first_rank(difference)

    def _leave_to_first_rank(self, difference: str) -> None:
        comparison.take_first_ranks(self.setting, self.original.dataset, difference)
        self._change_maker(Maker.FIRST_RANK)

    def _rehearse(self, order: Order) -> None:
        assert self.mesh is not None
        indices = next((each for each in order if len(each) > 1), None)
        if indices is None:
            return
        own = whole.own_rows(indices, self.mesh.shard_count, range(1))[0]
        reason = None
        if self.group.rank == 0:
            samples = self._load_now(Job(Want.SAMPLES, 0, [own if len(own) > 1 else indices[:2]]))
            reason = whole.why_not_by_shard(self._fetcher.collate, handover.unpacked(samples))
        self._to_rehearse = False
        if reason := self.group.broadcast("the rehearsal of a collate function", reason):
            self._give_up_shards(reason)

    def _give_up_shards(self, reason: str) -> None:
        assert self.mesh is not None
        self._change_maker(self._for_whole_batches)
        whole.give_up(self.mesh, self.original.collate_fn, reason)

    # Making batches. `jobs` has one for each whole batch.

    def _own_jobs(self, jobs: list[Job]) -> list[Job]:
        """What this process loads for them."""
        if self._maker is Maker.THIS_PROCESS:
            return jobs
        if self._maker is Maker.EACH_SHARD:
            assert self.mesh is not None
            shards = self.mesh.shard_count, self.mesh.local_ids
            return [job._replace(groups=whole.own_rows(job.groups[0], *shards)) for job in jobs]
        if self._loads_pieces:
            return [Job(Want.SAMPLES, job.seed, [piece]) for job in self._turns(jobs) for piece in self._pieces(job)]
        return [job._replace(want=Want.PARCEL) for job in self._turns(jobs)]

    def _openers(self, jobs: list[Job], loaded: Iterator) -> Iterator[Callable[[], Any]]:
        """For each job, the function that gives its batch. `loaded` has the results of `_own_jobs`."""
        if self._maker is Maker.THIS_PROCESS:
            yield from (partial(collation.unchanged, batch) for [batch] in loaded)
        elif self._maker is Maker.EACH_SHARD:
            assert self.mesh is not None
            for job in jobs:
                parts = whole.exchanged(self.mesh, len(job.groups[0]), next(loaded), self.original.collate_fn)
                yield partial(self._join, job, parts)
        else:
            made = (self._from_pieces(job, loaded) for job in self._turns(jobs)) if self._loads_pieces else loaded
            of_collate = bindings.stamp(self.original.collate_fn)
            # A round at a time, or ranks without workers would wait for each other in turn.
            for _ in range(0, len(jobs), self._makers):
                deliveries = parcels.deliver(self.setting, next(made, None), self.original)
                of_data = bindings.stamp(self.original.dataset)
                while deliveries:
                    yield deliveries.pop(min(deliveries)).open
                    if self._has_changed(of_collate, of_data):
                        return

    def _has_changed(self, of_collate: list, of_data: list) -> bool:
        """Without workers, a batch may depend on the calls and the hooks before it. Then it cannot be made ahead."""
        if self._maker is not Maker.IN_TURNS or self.original.num_workers:
            return False
        now = bindings.stamp(self.original.collate_fn), bindings.stamp(self.original.dataset)
        if not any(self.group.all_gather_object("the check of a collate function", now != (of_collate, of_data))):
            return False
        notice(
            f"The collate function or the data set, {type(self.original.dataset).__name__}, changes from one batch "
            "to the next. So rank 0 makes every batch, which is slower. With workers, the ranks take turns.",
            once=True,
        )
        self._change_maker(Maker.FIRST_RANK)
        return True

    @property
    def _makers(self) -> int:
        return self.group.size if self._maker is Maker.IN_TURNS else 1

    def _turns(self, jobs: list[Job]) -> list[Job]:
        return jobs[self.group.rank :: self._makers] if self.group.rank < self._makers else []

    @property
    def _loads_pieces(self) -> bool:
        """Whether whole batches would take too much of the workers' memory. This process then collates."""
        rows = max(map(len, self._lap.order), default=0)
        in_workers = self.original.num_workers * rows * (self._sample_bytes or 0)
        return self._maker is Maker.IN_TURNS and in_workers > LARGE_BYTES

    def _pieces(self, job: Job) -> list[list[int]]:
        count = PIECES_OF_A_SHARD * self.group.size
        return whole.own_rows(job.groups[0], count, range(count))

    def _from_pieces(self, job: Job, loaded: Iterator) -> Parcel:
        samples = [sample for _ in self._pieces(job) for sample in handover.unpacked(next(loaded))]
        return self._fetcher.parcel(job.seed, job.groups[0], samples)

    def _join(self, job: Job, parts: whole.Parts) -> Any:
        assert self.mesh is not None
        try:
            return whole.joined(self.mesh, parts)
        except NeedsWhole as reason:
            self._give_up_shards(str(reason))
        if self.group.size == 1:
            return self._load_now(job)[0]
        parcel = self._load_now(job._replace(want=Want.PARCEL)) if self.group.rank == 0 else None
        return parcels.deliver(self.setting, parcel, self.original)[0].open()

    # Running jobs

    def _run(self, jobs: list[Job], worker_seed: int) -> Iterator:
        is_sent = self._maker in (Maker.IN_TURNS, Maker.FIRST_RANK)
        if not jobs:
            return iter(())
        if self._tensors and not is_sent:
            return self._take(jobs)
        self._jobs[:] = jobs
        if self._inner is None:
            ahead = workers.prefetch_factor(self.original, self._makers)
            if self._loads_pieces:  # one whole batch, so that it is ready when this rank's turn comes
                ahead = math.ceil(PIECES_OF_A_SHARD * self.group.size / self.original.num_workers)
            self._inner = self._inner_loader(
                self._jobs,
                pin_memory=self.setting.pins(self.original) and not is_sent,  # else it is pinned as it arrives
                prefetch_factor=ahead,
            )
        self._inner.generator.manual_seed(worker_seed)  # for `worker_init_fn`
        self._fetcher.forget_generators()
        return workers.start(self._inner)

    def _load_now(self, job: Job) -> Any:
        # A data set that is meant for workers may open files, which the next epoch's workers must not inherit.
        self._fetcher.forget_generators()
        with collation.host_generators_kept(), collation.reading():
            [loaded] = workers.start(self._inner_loader([job], num_workers=1, persistent_workers=False))
        return loaded

    def _inner_loader(self, jobs: list[Job], pin_memory: bool = False, **changes: Any) -> DataLoader:
        has_workers = self.original.num_workers and workers.can_be_used()
        return DataLoader(
            self._fetcher,
            batch_size=None,
            sampler=jobs,
            collate_fn=collation.unchanged,
            pin_memory=pin_memory,
            generator=torch.Generator(),
            **workers.options(self.original) | changes if has_workers else {},
        )

    def _resident_tensors(self) -> list[Tensor]:
        data, device = self.original.dataset, self.setting.device
        if type(data) is not TensorRows or self.original.collate_fn is not default_collate:
            return []
        size = sum(tensor.nbytes for tensor in data.tensors)
        fits = device.type == "cuda" and size < torch.cuda.mem_get_info(device)[0] / 10
        return [tensor.to(device) if fits else tensor for tensor in data.tensors]

    def _take(self, jobs: list[Job]) -> Iterator[list]:
        parts = [indices for job in jobs for indices in job.groups]
        # The whole epoch's row numbers at once, which on a GPU is also one copy instead of one a step.
        numbers = torch.from_numpy(np.fromiter(chain(*parts), np.int64)).to(self._tensors[0].device)
        rows = iter(numbers.split([len(indices) for indices in parts]) if parts else ())
        for job in jobs:
            yield [[tensor.index_select(0, own) for tensor in self._tensors] for own in islice(rows, len(job.groups))]
