"""A DataLoader over an IterableDataset. It gives the DataLoader's own batches, and numbers the samples in order.

Each of its workers reads the stream once, as on one device. Worker w lives on rank w mod N, and sends the other
ranks their rows. Without workers, rank 0 reads.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple, cast

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from lockstep.batches import comparison
from lockstep.batches.comparison import Probe
from lockstep.batches.loaders import workers
from lockstep.batches.loaders.bookmarks import Bookmark, Chunk, StreamReader
from lockstep.batches.loaders.collation import Collate
from lockstep.batches.loaders.interface import Batch, Loader, Position, Setting, identity, lap_key
from lockstep.batches.randomness import derive, seed_host
from lockstep.batches.transfer import handover, parcels
from lockstep.batches.transfer.delivery import deliver
from lockstep.batches.transfer.parcels import Parcel
from lockstep.messages import notice

PROBE = 8  # samples that the ranks compare
LAPS_BETWEEN_PROBES = 8  # after the first two, since each probe takes a worker of its own


class _Note(NamedTuple):
    """What all ranks need to know of a worker's turn. With no rows, the worker has ended."""

    worker: int
    rows: int = 0
    bookmark: Bookmark = Bookmark()
    state: object = None  # of the stream, for `handover.unpack`


class _Turn(NamedTuple):
    """What a worker gives when it is its turn: a batch, or word that it has ended."""

    note: _Note
    data: object = None


class _Arrival(NamedTuple):
    """A worker's batch, once it has reached this rank."""

    note: _Note
    open: Callable[[], object]  # see `Batch.open`


class _Batcher(IterableDataset):
    """Reads and collates the stream, in each loader worker if there are any."""

    def __init__(self, original: DataLoader, setting: Setting) -> None:
        assert original.batch_size is not None
        self.dataset = cast(IterableDataset, original.dataset)
        self.collate = Collate(original.collate_fn, setting)
        self.reader = StreamReader(self.dataset, original.batch_size, original.drop_last)
        self.start = Position()  # of the next lap only
        self._packs = setting.group.size > 1 and original.num_workers > 0
        self._shard_count = setting.shards_to_send
        with torch.inference_mode(False):
            self.seed = torch.zeros((), dtype=torch.int64).share_memory_()  # so that persistent workers see each lap's

    def __iter__(self) -> Iterator[_Turn | Parcel | None]:
        info = get_worker_info()
        worker = 0 if info is None else info.id
        start = self.start
        self.start = Position()

        bookmark = Bookmark()
        if start.bookmarks:
            bookmark = Bookmark(*start.bookmarks[worker])
            if worker <= start.last_worker:
                yield None  # workers take turns, and this one has had its turn in the round that was interrupted
        state = start.states[worker] if start.states else None
        seed = derive(int(self.seed), worker)
        chunks = self.reader.read(seed, bookmark, state)

        # With `map` in place of a loop, no variable holds one batch while the next is made.
        batches = map(partial(self._turn, worker, seed), chunks)
        turns = chain(batches, [_Turn(_Note(worker))])
        if self._packs:
            yield from map(self.pack, turns)
        else:
            yield from turns

    def _turn(self, worker: int, seed: int, chunk: Chunk) -> _Turn:
        rows = len(chunk.samples)
        data = self.collate(derive(seed, chunk.bookmark.done), range(rows), chunk.samples)
        chunk.samples.clear()  # the reader still holds the list
        return _Turn(_Note(worker, rows, chunk.bookmark, handover.pack(chunk.state)), data)

    def pack(self, turn: _Turn) -> Parcel:
        return parcels.pack(turn.data, turn.note.rows, self._shard_count, turn.note)


class _Prober(IterableDataset):
    """Reads a stream's first samples, in a worker whose copy of it is then thrown away."""

    def __init__(self, stream: IterableDataset, collate: Collate) -> None:
        self.dataset = stream
        self._collate = collate

    def __iter__(self) -> Iterator[Probe]:
        seed_host(0)
        samples = list(islice(self.dataset, PROBE))
        probe = Probe.of(samples)
        with suppress(Exception):  # it may need a full batch. Any other error comes again with the first one.
            probe = probe.with_batch(self._collate(0, [], samples), len(samples))
        yield probe


class StreamLoader(Loader[DataLoader]):
    """Reads a stream through a DataLoader of its own, which has this rank's share of the original's workers."""

    def __init__(self, original: DataLoader, seed: int, setting: Setting) -> None:
        super().__init__(original, seed, setting)
        self._name = type(original.dataset).__name__
        self._worker_count = max(1, original.num_workers)  # without workers, the process itself counts as one
        self._maker_count = min(self._worker_count, self.group.size)  # the ranks that read
        self._batcher = _Batcher(original, setting)
        self._loader: DataLoader | None = None  # kept from lap to lap, for persistent workers
        self._laps = 0

    def batches(self, epoch: int, start: Position) -> Iterator[tuple[Batch, Position]]:
        if start.done and len(start.bookmarks) != self._worker_count:
            yield from self._without_bookmarks(epoch, start)
            return
        self._laps += 1
        seed = derive(*lap_key(self.seed, epoch, start.lap))
        receive = self._from_all_ranks if self.group.size > 1 else self._from_this_process
        position = start._replace(
            bookmarks=start.bookmarks or (_plain(Bookmark()),) * self._worker_count,
            states=start.states or (None,) * self._worker_count,
        )
        for note, open_batch in receive(seed, start):
            if position.done == start.done + 1:  # the second batch, which is another worker's
                self._warn_if_unsplit(note.bookmark, position)
            indices = list(range(position.rows, position.rows + note.rows))
            position = _after(position, note)
            yield Batch(indices, open_batch), position

    def catch_up(self, epoch: int, end: Position, exhausted: bool) -> None:
        # Only a stream that is read in this process carries its state from one epoch to the next.
        if self.original.num_workers or not end.bookmarks or not end.states:
            return
        lap_seed = derive(*lap_key(self.seed, epoch, end.lap))
        rest = self._batcher.reader.jump(derive(lap_seed, 0), Bookmark(*end.bookmarks[0]), end.states[0])
        if rest is not None and exhausted:
            next(rest, None)

    def close(self) -> None:
        self._loader = None  # torch ends the workers with their loader

    def _without_bookmarks(self, epoch: int, start: Position) -> Iterator[tuple[Batch, Position]]:
        """Resume by reading the lap from its start, and skipping the batches that are done."""
        if start.bookmarks:
            notice(
                f"Warning: the order of {self._name} depends on num_workers, which was {len(start.bookmarks)} "
                "before the run stopped. This epoch repeats some samples and misses others."
            )
        return islice(self.batches(epoch, Position(start.lap)), start.done, None)

    def _from_this_process(self, seed: int, start: Position) -> Iterator[_Arrival]:
        for note, data in self._read(seed, start):
            if note.rows:
                yield _Arrival(note, partial(identity, data))

    def _from_all_ranks(self, seed: int, start: Position) -> Iterator[_Arrival]:
        """Yield the workers' batches in turn, as a DataLoader does. A worker that has ended drops out."""
        own_parcels = self._own_parcels(seed, start)
        waiting = deque(range(self._worker_count))  # the workers, in the order of their next turns
        if start.bookmarks:
            waiting.rotate(-start.last_worker - 1)
        while waiting:
            makers = self._take_round(waiting)
            sends = self.group.rank in makers
            deliveries = deliver(self.setting, next(own_parcels) if sends else None, self.original)
            for maker in makers:
                delivery = deliveries.pop(maker)
                if delivery.note.rows:
                    waiting.append(delivery.note.worker)
                    yield _Arrival(delivery.note, delivery.open)

    def _take_round(self, waiting: deque[int]) -> list[int]:
        """Take the next workers off the queue, as long as they live on different ranks, and return those ranks."""
        makers: list[int] = []
        while waiting:
            rank = waiting[0] % self._maker_count
            if rank in makers:
                break
            makers.append(rank)
            waiting.popleft()
        return makers

    def _own_parcels(self, seed: int, start: Position) -> Iterator[Parcel]:
        """Return this rank's turns. First the ranks compare their streams, wherever a difference would matter."""
        if not self.original.num_workers:
            read = partial(self._read, seed, start)
            turns = comparison.read_on_first_rank(self.setting, self.original.dataset, read, compare=self._laps == 1)
            return map(self._batcher.pack, turns)
        if self._is_comparison_due():
            self._compare_data()
        if self.group.rank >= self._maker_count:
            return iter(())
        return self._read(seed, start)

    def _is_comparison_due(self) -> bool:
        if self._maker_count == 1 and not self.setting.may_be_split:
            return False
        if self._laps == 1:
            return True
        if self.original.persistent_workers:  # they keep their first copy of the stream
            return False
        return self._laps % LAPS_BETWEEN_PROBES == 2

    def _compare_data(self) -> None:
        self._batcher.collate.generators.forget()
        stream = self.original.dataset
        difference = comparison.difference_in_samples(self.setting, stream, self._probe(), self._probe)
        if difference:
            comparison.report_difference(self.setting, stream, difference)
            self._maker_count = 1
            self.close()

    def _probe(self) -> Probe:
        prober = _Prober(self._batcher.dataset, self._batcher.collate)
        options = workers.options(self.original, range(1)) | {"persistent_workers": False}
        [probe] = workers.start(_loader_of(prober, options))
        return probe

    def _read(self, seed: int, start: Position) -> Iterator[Any]:
        """Return the turns of this rank's workers. They are parcels if there are both workers and other ranks."""
        if self._loader is None:
            self._loader = self._make_loader()
        self._batcher.start = start
        self._batcher.seed.fill_(seed)
        self._batcher.collate.generators.forget()
        self._loader.generator.manual_seed(seed)  # a stream may shuffle by its worker's seed
        return filter(None, workers.start(self._loader))

    def _make_loader(self) -> DataLoader:
        options = {}
        if self.original.num_workers:
            own_workers = range(self.group.rank, self._worker_count, self._maker_count)
            options = workers.options(self.original, own_workers)
            options["prefetch_factor"] = workers.prefetch_factor(self.original, self._maker_count)
        options["pin_memory"] = self.group.size == 1 and self.setting.pins(self.original)  # else `parcels` does it
        return _loader_of(self._batcher, options)

    def _warn_if_unsplit(self, bookmark: Bookmark, before: Position) -> None:
        """Warn if a worker's first batch is the same as another worker's."""
        if bookmark.done == 1 and bookmark in before.bookmarks:
            notice(
                f"Warning: the loader's workers all read the same samples from {self._name}, so each is used "
                f"{self._worker_count} times. Split the stream by torch.utils.data.get_worker_info(), or use one "
                "worker.",
                once=True,
            )


def _after(position: Position, note: _Note) -> Position:
    """Return the position after one more batch."""
    bookmarks = list(position.bookmarks)
    bookmarks[note.worker] = _plain(note.bookmark)
    states = list(position.states)
    states[note.worker] = handover.unpack(note.state)
    return Position(
        lap=position.lap,
        done=position.done + 1,
        rows=position.rows + note.rows,
        bookmarks=tuple(bookmarks),
        last_worker=note.worker,
        states=tuple(states),
    )


def _plain(bookmark: Bookmark) -> tuple[int, str]:
    """A checkpoint cannot hold a class of ours."""
    return bookmark.done, bookmark.fingerprint


def _loader_of(stream: IterableDataset, options: dict[str, Any]) -> DataLoader:
    return DataLoader(stream, batch_size=None, collate_fn=identity, generator=torch.Generator(), **options)
