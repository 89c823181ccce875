"""Fetches and collates samples by index, in a loader worker if there are any."""

from enum import Enum, auto
from itertools import chain
from typing import NamedTuple

from torch.utils.data import DataLoader, Dataset, default_collate

from lockstep.batches.comparison import Probe
from lockstep.batches.generators import Generators
from lockstep.batches.loaders import bindings
from lockstep.batches.loaders.collation import Collate
from lockstep.batches.loaders.interface import Setting
from lockstep.batches.randomness import derive
from lockstep.batches.transfer import handover, parcels
from lockstep.batches.transfer.parcels import Parcel


class Want(Enum):
    """What a job gives."""

    BATCHES = auto()  # a list with each group, collated
    PARCEL = auto()  # its one group, collated and packed for all ranks
    SAMPLES = auto()  # its one group, not collated, for `handover.unpack`
    PROBE = auto()  # the `Probe` of its first group. The second is a real batch, in case the first cannot be collated.


class Job(NamedTuple):
    """What a worker loads of one batch."""

    want: Want
    seed: int
    groups: list[list[int]]  # of indices: one for the whole batch, or one for each of this process's shards


class Fetcher(Dataset):
    """The data set of our own DataLoader, whose indices are jobs."""

    def __init__(self, loader: DataLoader, setting: Setting) -> None:
        self.dataset = loader.dataset
        self.collate = Collate(loader.collate_fn, setting)
        self._generators = Generators(loader.dataset, setting.stop_at, setting.label)
        self._shard_count = setting.shards_to_send
        self.draws = False  # whether the data set has been seen to draw random numbers

    def forget_generators(self) -> None:
        self._generators.forget()
        self.collate.generators.forget()

    def __getitem__(self, job: Job) -> list[object] | Parcel | handover.Packed | Probe:
        if job.want is Want.PROBE:
            return self._probe(*job.groups)
        loaded = [self._samples(job.seed, indices) for indices in job.groups]
        if job.want is Want.BATCHES:
            return [self.collate(job.seed, *group) for group in zip(job.groups, loaded, strict=True)]
        [samples] = loaded
        if job.want is Want.PARCEL:
            return self.parcel(job.seed, job.groups[0], samples)
        return handover.pack(samples)

    def parcel(self, seed: int, indices: list[int], samples: list[object]) -> Parcel:
        """Collate a whole batch, and pack it for all ranks."""
        return parcels.pack(self.collate(seed, indices, samples), len(indices), self._shard_count)

    def _samples(self, seed: int, indices: list[int]) -> list[object]:
        """Load samples, with a seed for each, which makes augmentation independent of shards and workers.

        Seeding is slow, so it begins only once the data set is seen to draw. Those samples are then loaded again.
        """
        generators = self._generators
        if not self.draws:
            with generators.kept():
                before = generators.state()
                samples = self._fetch(indices)
                self.draws = generators.state() != before
        if self.draws:
            samples = []
            with generators.kept():
                for index in indices:
                    generators.seed(derive(seed, index))
                    samples += self._fetch([index])
        if generators.finds_more():  # loading has made a generator, which was neither watched nor seeded
            return self._samples(seed, indices)
        return samples

    def _fetch(self, indices: list[int]) -> list[object]:
        fetch_many = getattr(self.dataset, "__getitems__", None)
        if fetch_many:
            return fetch_many(indices)
        return [self.dataset[index] for index in indices]

    def _probe(self, indices: list[int], real_batch: list[int]) -> Probe:
        with bindings.kept(self.collate.function):
            fetched = [self._fetch_for_probe(index) for index in indices]
            if not all(isinstance(each, list) for each in fetched):  # `__getitems__` makes batches
                return Probe.of(fetched)._replace(sample_bytes=0)
            samples = list(chain(*fetched))
            probe = Probe.of(samples)._replace(draws=self.draws)
            if self.collate.function is default_collate:
                return probe
            try:
                return probe.with_batch(self.collate(0, [], samples), len(samples))
            except Exception:  # it may need a full batch, or samples of one bucket
                batch = self.collate(0, [], self._samples(0, real_batch))
                return probe.with_batch(batch, len(real_batch))

    def _fetch_for_probe(self, index: int) -> list[object]:
        """Load one sample under a fixed seed, and note whether that draws."""
        with self._generators.kept():
            self._generators.seed(derive(0, index))
            before = self._generators.state()
            fetched = self._fetch([index])
            if self._generators.state() != before:
                self.draws = True
        return fetched
