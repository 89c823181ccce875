"""A DataLoader over a data set with indices. Each batch is made once, and a resumed run loads nothing that it skips."""

import math
from collections.abc import Callable, Iterator
from enum import Enum, auto
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DataLoader, default_collate

from lockstep.batches import comparison
from lockstep.batches.comparison import Probe
from lockstep.batches.loaders import bindings, tensor_rows, workers
from lockstep.batches.loaders.interface import Batch, LapKey, Loader, Position, Setting, identity, lap_key
from lockstep.batches.loaders.jobs import JobRunner
from lockstep.batches.loaders.orders import Order, Orders
from lockstep.batches.loaders.samples import Job, Want
from lockstep.batches.randomness import derive
from lockstep.batches.transfer import by_shard, handover
from lockstep.batches.transfer.delivery import deliver
from lockstep.batches.transfer.parcels import Parcel
from lockstep.messages import notice
from lockstep.sharding.lifetime import NeedsWhole
from lockstep.sharding.local_map.per_shard import PerShard

FIRST_PROBE = 12  # samples that the ranks compare before the first batch, and again in a long lap
LATER_PROBE = 4  # and before each later lap
LONG_LAP = 1024  # batches, after which they compare again, and then at each power of two
LARGE_BYTES = 2**27  # of whole batches, one in each worker. Beyond it, workers load pieces of a batch.
PIECES_OF_A_SHARD = 4

Opener = Callable[[], object]  # see `Batch.open`


class Maker(Enum):
    """Who makes batch k."""

    THIS_PROCESS = auto()  # the only one
    EACH_SHARD = auto()  # its own rows: for torch's collate function, and one that is declared `per_shard`
    IN_TURNS = auto()  # rank k mod N: any other collate function may look across samples
    FIRST_RANK = auto()  # the ranks hold different data, or a batch depends on those before it


class _Lap(NamedTuple):
    key: LapKey
    earlier_orders: int
    order: Order


class IndexedLoader(Loader[DataLoader]):
    """Draws each lap's order of samples, decides who makes its batches, and has a `JobRunner` load this rank's share.

    It starts with the quickest `Maker` that may do. All ranks change to a slower one together if a check fails.
    """

    def __init__(self, original: DataLoader, seed: int, setting: Setting) -> None:
        super().__init__(original, seed, setting)
        self._runner = JobRunner(original, setting)
        self._orders = Orders(original, seed, setting)
        self._lap = _Lap((), 0, [])
        self._sample_bytes: int | None = None  # known once the ranks have compared their samples
        self._tensors = tensor_rows.resident_tensors(original, setting.device)
        self.can_hang = not self._tensors

        is_declared = isinstance(original.collate_fn, PerShard)
        self._maker = self._maker_of_whole_batches()
        if self.mesh is not None and (is_declared or original.collate_fn is default_collate):
            self._maker = Maker.EACH_SHARD
        self._must_rehearse = self.mesh is not None and self.mesh.rehearse and is_declared

    def batches(self, epoch: int, start: Position) -> Iterator[tuple[Batch, Position]]:
        lap = self._plan_lap(epoch, start)
        order = lap.order
        done = start.done
        probe_job = self._check_before_lap(order, done)
        while done < len(order):  # more than once only if the maker changes
            maker = self._maker
            jobs = [Job(Want.BATCHES, derive(*lap.key, number), [order[number]]) for number in range(done, len(order))]
            own_jobs = self._own_jobs(jobs)
            if probe_job is not None:  # it goes ahead of the batches, and so needs no worker of its own
                own_jobs = [probe_job, *own_jobs]
            results = self._run(own_jobs, worker_seed=derive(*lap.key, self.group.rank))
            if probe_job is not None:
                self._compare_samples(probe_job, next(results))
                probe_job = None
            if self._maker is not maker:
                continue
            for open_batch in self._openers(jobs, results):
                done += 1
                yield Batch(order[done - 1], open_batch), Position(start.lap, done, orders=lap.earlier_orders)
                if done >= LONG_LAP and done.bit_count() == 1:
                    self._compare_data(order[done:])
                if self._maker is not maker:
                    break

    def catch_up(self, epoch: int, end: Position, exhausted: bool) -> None:
        self._orders.skip_to(end.orders + 1)

    def close(self) -> None:
        self._runner.close()

    def _plan_lap(self, epoch: int, start: Position) -> _Lap:
        key = lap_key(self.seed, epoch, start.lap)
        continues_this_lap = start.done > 0 and key == self._lap.key
        if not continues_this_lap:
            earlier_orders = max(start.orders, epoch, self._orders.drawn)
            self._lap = _Lap(key, earlier_orders, self._orders.draw(key, earlier_orders))
        return self._lap

    # Who makes a batch. All ranks call these together.

    def _maker_of_whole_batches(self) -> Maker:
        return Maker.IN_TURNS if self.group.size > 1 else Maker.THIS_PROCESS

    def _change_maker(self, maker: Maker) -> None:
        self._maker = maker
        self.close()

    def _check_before_lap(self, order: Order, done: int) -> Job | None:
        """Run the checks of a first lap. For a later lap, return a smaller check's job, to run with its batches."""
        was_compared = self._sample_bytes is not None
        if not was_compared:
            self._compare_data(order[done:])
        if self._must_rehearse and self._maker is Maker.EACH_SHARD:
            self._rehearse(order)
        if was_compared and not self._tensors:
            return self._probe_job(order[done:], LATER_PROBE)
        return None

    def _compare_data(self, order: Order) -> None:
        job = self._probe_job(order, FIRST_PROBE)
        if job is not None:
            self._compare_samples(job, self._runner.run_now(job))

    def _probe_job(self, order: Order, count: int) -> Job | None:
        """Return the job that loads `count` samples to compare, unless that is needless or the data plainly differs."""
        if self.group.size == 1 or self._maker is Maker.FIRST_RANK or not order:
            return None
        is_first_time = self._sample_bytes is None
        difference = comparison.difference_in_layout(self.setting, self.original.dataset, with_contents=is_first_time)
        if difference:
            self._leave_to_first_rank(difference)
            return None
        indices = list(chain(*order))
        places = np.linspace(0, len(indices) - 1, min(count, len(indices)), dtype=int)
        return Job(Want.PROBE, 0, [[indices[place] for place in places], order[0]])

    def _compare_samples(self, job: Job, probe: Probe) -> None:
        if probe.draws:  # or each new worker would load its first batch twice to find out
            self._runner.fetcher.draws = True
        if self._sample_bytes is None:
            self._sample_bytes = self.group.broadcast("the size of a sample", probe.sample_bytes)
        load_again = partial(self._runner.run_now, job)
        difference = comparison.difference_in_samples(self.setting, self.original.dataset, probe, load_again)
        if difference:
            self._leave_to_first_rank(difference)

    def _leave_to_first_rank(self, difference: str) -> None:
        comparison.report_difference(self.setting, self.original.dataset, difference)
        self._change_maker(Maker.FIRST_RANK)

    def _rehearse(self, order: Order) -> None:
        """Check on rank 0 that a collate function that is declared `per_shard` can really work shard by shard."""
        assert self.mesh is not None
        batch = next((indices for indices in order if len(indices) > 1), None)
        if batch is None:
            return
        reason = None
        if self.group.rank == 0:
            [indices] = by_shard.split_items(batch, self.mesh.shard_count, range(1))
            if len(indices) < 2:
                indices = batch[:2]
            samples = handover.unpack(self._runner.run_now(Job(Want.SAMPLES, 0, [indices])))
            reason = by_shard.rehearse(self._runner.fetcher.collate, samples)
        self._must_rehearse = False
        reason = self.group.broadcast("the rehearsal of a collate function", reason)
        if reason:
            self._give_up_shards(reason)

    def _give_up_shards(self, reason: str) -> None:
        assert self.mesh is not None
        self._change_maker(self._maker_of_whole_batches())
        by_shard.give_up(self.mesh, self.original.collate_fn, reason)

    def _stops_taking_turns(self, collate_stamp: list[object], data_stamp: list[object]) -> bool:
        """Leave the batches to rank 0 if the collate function or the data set has changed since these stamps.

        Without workers, a batch may depend on the calls and the hooks before it. Then it cannot be made ahead.
        """
        if self._maker is not Maker.IN_TURNS or self.original.num_workers:
            return False
        data = self.original.dataset
        has_changed = bindings.stamp(self.original.collate_fn) != collate_stamp or bindings.stamp(data) != data_stamp
        if not any(self.group.all_gather_object("the check of a collate function", has_changed)):
            return False
        notice(
            f"The collate function or the data set, {type(data).__name__}, changes from one batch "
            "to the next. So rank 0 makes every batch, which is slower. With workers, the ranks take turns.",
            once=True,
        )
        self._change_maker(Maker.FIRST_RANK)
        return True

    # Making batches. `jobs` has one for each whole batch, and `results` are those of `_own_jobs(jobs)`.

    def _own_jobs(self, jobs: list[Job]) -> list[Job]:
        """Return the jobs that this process runs for these batches."""
        if self._maker is Maker.THIS_PROCESS:
            return jobs
        if self._maker is Maker.EACH_SHARD:
            assert self.mesh is not None
            split = partial(by_shard.split_items, shard_count=self.mesh.shard_count, shard_ids=self.mesh.local_ids)
            return [job._replace(groups=split(job.groups[0])) for job in jobs]
        if self._loads_pieces:
            return list(chain.from_iterable(map(self._piece_jobs, self._own_turns(jobs))))
        return [job._replace(want=Want.PARCEL) for job in self._own_turns(jobs)]

    def _run(self, own_jobs: list[Job], worker_seed: int) -> Iterator[Any]:
        if not own_jobs:
            return iter(())
        is_sent = self._maker in (Maker.IN_TURNS, Maker.FIRST_RANK)
        if self._tensors and not is_sent:
            return tensor_rows.take_batches(self._tensors, own_jobs)
        prefetch_factor = workers.prefetch_factor(self.original, self._maker_count)
        if self._loads_pieces:  # one whole batch, so that it is ready when this rank's turn comes
            prefetch_factor = math.ceil(PIECES_OF_A_SHARD * self.group.size / self.original.num_workers)
        pin_memory = self.setting.pins(self.original) and not is_sent  # else it is pinned as it arrives
        return self._runner.run(own_jobs, worker_seed, pin_memory, prefetch_factor)

    def _openers(self, jobs: list[Job], results: Iterator[Any]) -> Iterator[Opener]:
        """Yield the function that opens each job's batch."""
        if self._maker is Maker.THIS_PROCESS:
            for [batch] in results:
                yield partial(identity, batch)
        elif self._maker is Maker.EACH_SHARD:
            assert self.mesh is not None
            for job in jobs:
                parts = by_shard.all_gather_parts(
                    self.mesh, len(job.groups[0]), next(results), self.original.collate_fn
                )
                yield partial(self._join, job, parts)
        elif self._loads_pieces:
            collated = (self._collate_pieces(job, results) for job in self._own_turns(jobs))
            yield from self._exchange_in_rounds(len(jobs), collated)
        else:
            yield from self._exchange_in_rounds(len(jobs), results)

    def _join(self, job: Job, parts: by_shard.Parts) -> object:
        """Return the batch whose shards were collated apart. If they do not fit together, make it again as a whole."""
        assert self.mesh is not None
        try:
            return by_shard.join(self.mesh, parts)
        except NeedsWhole as reason:
            self._give_up_shards(str(reason))
        if self.group.size == 1:
            [batch] = self._runner.run_now(job)
            return batch
        parcel = None
        if self.group.rank == 0:
            parcel = self._runner.run_now(job._replace(want=Want.PARCEL))
        return deliver(self.setting, parcel, self.original)[0].open()

    # Whole batches, which their maker sends to the other ranks

    @property
    def _maker_count(self) -> int:
        """The number of ranks that make them."""
        return self.group.size if self._maker is Maker.IN_TURNS else 1

    def _own_turns(self, jobs: list[Job]) -> list[Job]:
        if self.group.rank >= self._maker_count:
            return []
        return jobs[self.group.rank :: self._maker_count]

    def _exchange_in_rounds(self, batch_count: int, own_parcels: Iterator[Parcel]) -> Iterator[Opener]:
        """In a round all makers send a batch at once, or ranks without workers would wait for each other in turn."""
        collate_stamp = bindings.stamp(self.original.collate_fn)
        for _ in range(0, batch_count, self._maker_count):
            deliveries = deliver(self.setting, next(own_parcels, None), self.original)
            data_stamp = bindings.stamp(self.original.dataset)
            for maker_rank in sorted(deliveries):
                yield deliveries.pop(maker_rank).open  # popped, so that its memory is freed after its step
                if self._stops_taking_turns(collate_stamp, data_stamp):
                    return

    @property
    def _loads_pieces(self) -> bool:
        """Whether whole batches would take too much of the workers' memory. This process then collates."""
        if self._maker is not Maker.IN_TURNS or self._sample_bytes is None:
            return False
        rows = max(map(len, self._lap.order), default=0)
        return self.original.num_workers * rows * self._sample_bytes > LARGE_BYTES

    def _piece_jobs(self, job: Job) -> list[Job]:
        count = PIECES_OF_A_SHARD * self.group.size
        return [
            Job(Want.SAMPLES, job.seed, [piece]) for piece in by_shard.split_items(job.groups[0], count, range(count))
        ]

    def _collate_pieces(self, job: Job, results: Iterator[handover.Packed]) -> Parcel:
        samples = []
        for _ in self._piece_jobs(job):
            samples += handover.unpack(next(results))
        return self._runner.fetcher.parcel(job.seed, job.groups[0], samples)
