"""Streams have no indices, so every rank reads all samples, forms the same batches, and collates only its shards."""

import copy
import io
import pickle
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from lockstep.batches import collation
from lockstep.batches.bookmarks import Bookmark, StreamReader, is_stateful
from lockstep.batches.collation import Cutting, Loader, Position
from lockstep.batches.randomness import derive, seed_host
from lockstep.batches.shards import Batch, Shard, cut
from lockstep.distributed.group import Group
from lockstep.messages import UsageError, notice


class _Delivery(NamedTuple):
    """One batch, as a worker hands it over."""

    worker: int
    bookmark: Bookmark
    state: Any
    rows: int
    data: list  # this process's shards
    samples: bytes | list  # all of them, for `Batch.load`


class _Batcher(IterableDataset):
    """Reads and collates the stream, in each loader worker if there are any."""

    def __init__(self, original: Any, cutting: Cutting, keep_samples: bool) -> None:
        self.dataset, self.collate = original.dataset, original.collate_fn
        self.reader = StreamReader(original.dataset, original.batch_size, original.drop_last)
        self.cutting, self.keep_samples = cutting, keep_samples
        self.start = Position()
        with torch.inference_mode(False):
            self.seed = torch.zeros((), dtype=torch.int64).share_memory_()  # so that persistent workers see each lap's

    def __iter__(self) -> Iterator[_Delivery | None]:
        info, start, self.start = get_worker_info(), self.start, Position()
        worker = info.id if info else 0
        seed, pack = derive(int(self.seed), worker), _pickled if info else collation.unchanged
        bookmark = Bookmark(*start.bookmarks[worker]) if start.bookmarks else Bookmark()
        if start.bookmarks and worker <= start.last_worker:
            yield None  # workers take turns, and this one has had its turn in the round that was interrupted
        for chunk in self.reader.read(seed, bookmark, start.states[worker] if start.states else None):
            parts = self.cutting.mine(cut(range(len(chunk.samples)), self.cutting.shard_count))
            data = _collate(self.collate, chunk.samples, derive(seed, chunk.bookmark.done), parts, self.cutting.whole)
            samples = pack(chunk.samples if self.keep_samples else [])
            yield _Delivery(worker, chunk.bookmark, pack(chunk.state), len(chunk.samples), data, samples)


class StreamLoader(Loader):
    """A DataLoader over an IterableDataset. It gives the DataLoader's own batches, and numbers the samples in order."""

    def __init__(self, original: DataLoader, seed: int, group: Group, device: torch.device, may_cut: bool) -> None:
        super().__init__(original, seed)
        self.group, self.device, self.may_cut = group, device, may_cut
        self.name, self.workers = type(original.dataset).__name__, max(1, original.num_workers)
        self._batcher = _Batcher(original, Cutting(1, range(1)), may_cut)
        self._inner: Any = None

    def batches(self, epoch: int, start: Position, cutting: Cutting) -> Iterator[tuple[Batch, Position]]:
        if start.done and len(start.bookmarks) != self.workers:
            if start.bookmarks:
                notice(
                    f"Warning: the order of {self.name} depends on num_workers, which was {len(start.bookmarks)} "
                    "before the run stopped. This epoch repeats some samples and misses others."
                )
            yield from islice(self.batches(epoch, Position(start.lap), cutting), start.done, None)
            return
        seed = derive(*self.key(epoch, start.lap))
        done, rows = start.done, start.rows
        bookmarks = list(start.bookmarks or [tuple(Bookmark())] * self.workers)
        states = list(start.states or [None] * self.workers)
        for got in filter(None, self._deliveries(seed, start, cutting)):
            indices = cut(list(range(rows, rows + got.rows)), cutting.shard_count)
            done, rows = done + 1, rows + got.rows
            self._check(done - start.done, got.bookmark, bookmarks)
            bookmarks[got.worker], states[got.worker] = tuple(got.bookmark), _unpickled(got.state)
            load = partial(self._load, got.samples, derive(derive(seed, got.worker), got.bookmark.done), indices)
            position = Position(start.lap, done, rows, 0, tuple(bookmarks), got.worker, tuple(states))
            yield cutting.batch(indices, got.data, load), position
        self._compare(f"ends after {rows} samples")

    def catch_up(self, epoch: int, end: Position, exhausted: bool) -> None:
        # Only a stream that is read in this process carries its state from one epoch to the next.
        if not self.original.num_workers and end.bookmarks and end.states:
            seed = derive(derive(*self.key(epoch, end.lap)), 0)
            rest = self._batcher.reader.jump(seed, Bookmark(*end.bookmarks[0]), end.states[0])
            if rest is not None and exhausted:
                next(rest, None)

    def close(self) -> None:
        self._inner = None  # torch ends the workers with their loader

    def _deliveries(self, seed: int, start: Position, cutting: Cutting) -> Iterator[_Delivery | None]:
        original, batcher = self.original, self._batcher
        if self._inner is None or cutting != batcher.cutting:
            self._inner = DataLoader(
                batcher,
                batch_size=None,
                collate_fn=collation.unchanged,
                pin_memory=original.pin_memory and self.device.type == "cuda",
                generator=torch.Generator(),
                **collation.worker_options(original) if original.num_workers else {},
            )
        batcher.start, batcher.cutting = start, cutting
        batcher.seed.fill_(seed)
        self._inner.generator.manual_seed(seed)  # a stream may shuffle by its worker's seed
        return collation.start(self._inner)

    def _load(self, samples: Any, seed: int, indices: list[list[int]], ranges: Sequence[range]) -> list[Shard]:
        everyone = list(chain(*indices))
        with collation.host_generators_kept():
            data = _collate(self.original.collate_fn, _unpickled(samples), seed, ranges, False)
        return [Shard(at, [everyone[row] for row in rows], data[at]) for at, rows in enumerate(ranges)]

    def _check(self, count: int, bookmark: Bookmark, others: list[tuple]) -> None:
        if count == 2 and bookmark.done == 1 and bookmark in others:
            notice(
                f"Warning: the loader's workers all read the same samples from {self.name}, so each is used "
                f"{self.workers} times. Split the stream by torch.utils.data.get_worker_info(), or use one worker.",
                once=True,
            )
        if count <= 4 or count.bit_count() == 1:  # the first batches, and then ever more rarely
            self._compare(f"has the fingerprint {bookmark.fingerprint}")

    def _compare(self, finding: str) -> None:
        findings = self.group.exchange("the check of a stream", finding)
        if len(set(findings)) > 1:
            found = "; ".join(f"on rank {rank} it {each}" for rank, each in enumerate(findings[:4]))
            raise UsageError(
                f"The ranks read different samples from {self.name} ({found}). Every rank must read the whole stream "
                "in the same order, since each batch is cut for you. Do not split it by rank, and seed its shuffling."
            )


class UncutLoader(Loader):
    """Any other iterable. Its batches cannot be cut, so it serves one device with one shard."""

    def __init__(self, original: Any, seed: int, count_rows: Callable[[Any], int], prefetched: bool) -> None:
        super().__init__(original, seed)
        self.count_rows = count_rows
        # Lightning saves and loads the state of such a loader, but too late if it has fetched a batch ahead.
        self._keeps_state = prefetched and is_stateful(original)

    def batches(self, epoch: int, start: Position, cutting: Cutting) -> Iterator[tuple[Batch, Position]]:
        key, rows = self.key(epoch, start.lap), start.rows
        done = start.done if is_stateful(self.original) else 0
        if start.states:
            self.original.load_state_dict(start.states[0])
        if done < start.done:
            notice(
                f"Resuming {type(self.original).__name__} by skipping the batches that are done. "
                "That is exact only if it gives the same batches as before.",
                once=True,
            )
        seed_host(derive(*key))
        for data in self._seeded(iter(self.original), key, done):
            if (done := done + 1) > start.done:
                # When it predicts, Lightning has the batch sampler note its indices.
                seen = getattr(getattr(self.original, "batch_sampler", None), "seen_batch_indices", None)
                indices = list(seen[done - 1] if seen else range(rows, rows + self.count_rows(data)))
                rows += len(indices)
                states = (copy.deepcopy(self.original.state_dict()),) if self._keeps_state else ()
                yield Batch([indices], [Shard(0, indices, data)], data), Position(start.lap, done, rows, states=states)

    @staticmethod
    def _seeded(batches: Iterator, key: tuple, done: int) -> Iterator:
        seed_host(derive(*key, done))
        for number, data in enumerate(batches, done + 1):
            yield data
            seed_host(derive(*key, number))


def _collate(function: Any, samples: list, seed: int, ranges: Sequence[range], whole: bool) -> list:
    return collation.collate(function, seed, list(ranges), [[samples[at] for at in rows] for rows in ranges], whole)


class _Pickler(pickle.Pickler):
    """Takes only a tensor's own elements. torch would write all of the memory that it is a view of."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not torch.Tensor or value.layout != torch.strided:
            return NotImplemented
        content = value.detach().cpu().flatten().clone().view(torch.uint8).numpy()
        return _tensor, (content, value.dtype, tuple(value.shape))


def _tensor(content: Any, dtype: torch.dtype, shape: tuple) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=dtype)
    tensor.view(-1).view(torch.uint8).numpy()[:] = content
    return tensor


def _pickled(value: Any) -> bytes:
    """One message, where a worker's queue would open a file for each tensor."""
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()


def _unpickled(value: Any) -> Any:
    return pickle.loads(value) if isinstance(value, bytes) else value
