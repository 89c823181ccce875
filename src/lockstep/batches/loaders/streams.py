"""A DataLoader over an IterableDataset. It gives the DataLoader's own batches, and numbers the samples in order.

Each of its workers reads the stream once, as on one device. Worker w lives on rank w mod N, and sends the other
ranks their rows. Without workers, rank 0 reads.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from lockstep.batches import comparison
from lockstep.batches.comparison import Probe
from lockstep.batches.loaders import collation, workers
from lockstep.batches.loaders.bookmarks import Bookmark, Chunk, StreamReader
from lockstep.batches.loaders.collation import Batch, Collate, Loader, Position, Setting
from lockstep.batches.randomness import derive, seed_host
from lockstep.batches.transfer import handover, parcels
from lockstep.batches.transfer.parcels import Parcel
from lockstep.messages import notice

PROBE = 8  # samples that the ranks compare
LAPS_BETWEEN_PROBES = 8  # after the first two, since each takes a worker of its own


class _Note(NamedTuple):
    """What all ranks need to know of a worker's turn. With no rows, the worker has ended."""

    worker: int
    rows: int = 0
    bookmark: Bookmark = Bookmark()
    state: Any = None  # for `handover.unpacked`


class _Turn(NamedTuple):
    note: _Note
    data: Any = None


class _Batcher(IterableDataset):
    """Reads and collates the stream, in each loader worker if there are any."""

    def __init__(self, original: Any, setting: Setting) -> None:
        self.dataset = original.dataset
        self.collate = Collate(original.collate_fn, setting)
        self.reader = StreamReader(original.dataset, original.batch_size, original.drop_last)
        self.start = Position()
        self._packs = setting.group.size > 1 and original.num_workers > 0
        self._shard_count = setting.shards_to_send
        with torch.inference_mode(False):
            self.seed = torch.zeros((), dtype=torch.int64).share_memory_()  # so that persistent workers see each lap's

    def __iter__(self) -> Iterator[_Turn | Parcel | None]:
        info = get_worker_info()
        worker = info.id if info else 0
        start = self.start
        self.start = Position()
        if start.bookmarks and worker <= start.last_worker:
            yield None  # workers take turns, and this one has had its turn in the round that was interrupted
        seed = derive(int(self.seed), worker)
        bookmark = Bookmark(*start.bookmarks[worker]) if start.bookmarks else Bookmark()
        chunks = self.reader.read(seed, bookmark, start.states[worker] if start.states else None)
        # With no loop of ours, nothing holds one batch while the next is made.
        turns = chain(map(partial(self._turn, worker, seed), chunks), [_Turn(_Note(worker))])
        yield from map(self.pack, turns) if self._packs else turns

    def _turn(self, worker: int, seed: int, chunk: Chunk) -> _Turn:
        rows = len(chunk.samples)
        data = self.collate(derive(seed, chunk.bookmark.done), range(rows), chunk.samples)
        chunk.samples.clear()
        return _Turn(_Note(worker, rows, chunk.bookmark, handover.packed(chunk.state)), data)

    def pack(self, turn: _Turn) -> Parcel:
        return parcels.pack(turn.data, turn.note.rows, self._shard_count, turn.note)


class _Prober(IterableDataset):
    """Reads a stream's first samples, in a worker whose copy of it is then thrown away."""

    def __init__(self, original: Any, collate: Collate) -> None:
        self.dataset = original.dataset
        self._collate = collate

    def __iter__(self) -> Iterator[Probe]:
        seed_host(0)
        samples = list(islice(self.dataset, PROBE))
        probe = Probe.of(samples)
        with suppress(Exception):  # it may need a full batch. Any other error comes again with the first one.
            probe = probe.with_batch(self._collate(0, [], samples), len(samples))
        yield probe


class StreamLoader(Loader):
    """Reads a stream through a DataLoader of its own, which has this rank's share of the original's workers."""

    def __init__(self, original: DataLoader, seed: int, setting: Setting) -> None:
        super().__init__(original, seed, setting)
        self.name = type(original.dataset).__name__
        self.workers = max(1, original.num_workers)
        self._makers = min(self.workers, self.group.size)  # the ranks that read
        self._batcher = _Batcher(original, setting)
        self._inner: DataLoader | None = None
        self._laps = 0

    def batches(self, epoch: int, start: Position) -> Iterator[tuple[Batch, Position]]:
        if start.done and len(start.bookmarks) != self.workers:
            if start.bookmarks:
                notice(
                    f"Warning: the order of {self.name} depends on num_workers, which was {len(start.bookmarks)} "
                    "before the run stopped. This epoch repeats some samples and misses others."
                )
            yield from islice(self.batches(epoch, Position(start.lap)), start.done, None)
            return
        self._laps += 1
        seed = derive(*self.key(epoch, start.lap))
        done = start.done
        rows = start.rows
        bookmarks = list(start.bookmarks or [tuple(Bookmark())] * self.workers)
        states = list(start.states or [None] * self.workers)
        for note, open_batch in self._from_all_ranks(seed, start) if self.group.size > 1 else self._here(seed, start):
            indices = list(range(rows, rows + note.rows))
            done += 1
            rows += note.rows
            if done - start.done == 2:
                self._warn_if_unsplit(note.bookmark, bookmarks)
            bookmarks[note.worker] = tuple(note.bookmark)
            states[note.worker] = handover.unpacked(note.state)
            position = Position(start.lap, done, rows, 0, tuple(bookmarks), note.worker, tuple(states))
            yield Batch(indices, open_batch), position

    def catch_up(self, epoch: int, end: Position, exhausted: bool) -> None:
        # Only a stream that is read in this process carries its state from one epoch to the next.
        if not self.original.num_workers and end.bookmarks and end.states:
            seed = derive(derive(*self.key(epoch, end.lap)), 0)
            rest = self._batcher.reader.jump(seed, Bookmark(*end.bookmarks[0]), end.states[0])
            if rest is not None and exhausted:
                next(rest, None)

    def close(self) -> None:
        self._inner = None  # torch ends the workers with their loader

    def _here(self, seed: int, start: Position) -> Iterator[tuple[_Note, Callable[[], Any]]]:
        for note, data in self._read(seed, start):
            if note.rows:
                yield note, partial(collation.unchanged, data)

    def _from_all_ranks(self, seed: int, start: Position) -> Iterator[tuple[_Note, Callable[[], Any]]]:
        made = self._parcels(seed, start)
        waiting = deque(range(self.workers))
        if start.bookmarks:
            waiting.rotate(-start.last_worker - 1)
        while waiting:
            makers: list[int] = []  # of the next turns, as long as these fall to different ranks
            while waiting and waiting[0] % self._makers not in makers:
                makers.append(waiting.popleft() % self._makers)
            deliveries = parcels.deliver(self.setting, next(made) if self.group.rank in makers else None, self.original)
            for delivery in map(deliveries.pop, makers):
                if delivery.note.rows:
                    waiting.append(delivery.note.worker)
                    yield delivery.note, delivery.open

    def _parcels(self, seed: int, start: Position) -> Iterator[Parcel]:
        """This rank's turns. First the ranks compare their streams, wherever a difference would matter."""
        if not self.original.num_workers:
            read = partial(self._read, seed, start)
            turns = comparison.read_on_first_rank(self.setting, self.original.dataset, read, compare=self._laps == 1)
            return map(self._batcher.pack, turns)
        # A worker that stays keeps its first copy of the stream.
        is_due = self._laps == 1 or (not self.original.persistent_workers and self._laps % LAPS_BETWEEN_PROBES == 2)
        if is_due and (self._makers > 1 or self.setting.may_be_split):
            self._compare_data()
        return self._read(seed, start) if self.group.rank < self._makers else iter(())

    def _compare_data(self) -> None:
        def probe() -> Probe:
            options = workers.options(self.original, range(1)) | {"persistent_workers": False}
            [found] = workers.start(_loader_of(_Prober(self.original, self._batcher.collate), **options))
            return found

        self._batcher.collate.generators.forget()
        stream = self.original.dataset
        if difference := comparison.difference_in_samples(self.setting, stream, probe(), probe):
            comparison.take_first_ranks(self.setting, stream, difference)
            self._makers = 1
            self.close()

    def _read(self, seed: int, start: Position) -> Iterator:
        if self._inner is None:
            options = {}
            if self.original.num_workers:
                options = workers.options(self.original, range(self.group.rank, self.workers, self._makers))
                options["prefetch_factor"] = workers.prefetch_factor(self.original, self._makers)
            pins = self.group.size == 1 and self.setting.pins(self.original)  # else `parcels` does it
            self._inner = _loader_of(self._batcher, pin_memory=pins, **options)
        self._batcher.start = start
        self._batcher.seed.fill_(seed)
        self._batcher.collate.generators.forget()
        self._inner.generator.manual_seed(seed)  # a stream may shuffle by its worker's seed
        return filter(None, workers.start(self._inner))

    def _warn_if_unsplit(self, bookmark: Bookmark, others: list[tuple]) -> None:
        if bookmark.done == 1 and bookmark in others:
            notice(
                f"Warning: the loader's workers all read the same samples from {self.name}, so each is used "
                f"{self.workers} times. Split the stream by torch.utils.data.get_worker_info(), or use one worker.",
                once=True,
            )


def _loader_of(stream: IterableDataset, **options: Any) -> DataLoader:
    return DataLoader(stream, batch_size=None, collate_fn=collation.unchanged, generator=torch.Generator(), **options)
