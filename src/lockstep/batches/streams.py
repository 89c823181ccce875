"""Loaders without indices. Every rank reads all samples and forms the same batches, which are then cut."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from lockstep.batches import collation, whole
from lockstep.batches.bookmarks import Bookmark, StreamReader, fingerprint, is_stateful
from lockstep.batches.collation import Batch, Loader, Position
from lockstep.batches.randomness import derive, seed_host
from lockstep.distributed.group import Group
from lockstep.messages import UsageError, notice
from lockstep.sharding.lifetime import NeedsWhole
from lockstep.sharding.mesh import Mesh
from lockstep.sharding.per_shard import PerShard


class _Delivery(NamedTuple):
    """One batch, as a worker hands it over."""

    worker: int
    bookmark: Bookmark
    state: Any
    rows: int
    data: Any  # the batch, or else this process's shards of it
    samples: Any  # with shards: all the samples, in case the shards do not join
    reason: str | None  # why a collate function that is declared `per_shard` got the whole batch


class _Batcher(IterableDataset):
    """Reads and collates the stream, in each loader worker if there are any."""

    def __init__(self, original: Any, mesh: Mesh | None) -> None:
        self.dataset, self.collate = original.dataset, original.collate_fn
        self.reader = StreamReader(original.dataset, original.batch_size, original.drop_last)
        by_shard = mesh is not None and isinstance(self.collate, PerShard)
        self.shards = (mesh.shard_count, mesh.local_ids) if mesh and by_shard else None
        self.to_rehearse, self.reason = bool(mesh and by_shard and mesh.rehearse), None
        self.start = Position()
        with torch.inference_mode(False):
            self.seed = torch.zeros((), dtype=torch.int64).share_memory_()  # so that persistent workers see each lap's

    def __iter__(self) -> Iterator[_Delivery | None]:
        info, start, self.start = get_worker_info(), self.start, Position()
        worker = info.id if info else 0
        seed = derive(int(self.seed), worker)
        bookmark = Bookmark(*start.bookmarks[worker]) if start.bookmarks else Bookmark()
        if start.bookmarks and worker <= start.last_worker:
            yield None  # workers take turns, and this one has had its turn in the round that was interrupted
        for chunk in self.reader.read(seed, bookmark, start.states[worker] if start.states else None):
            data, samples = self._collated(derive(seed, chunk.bookmark.done), chunk.samples)
            state = collation.packed(chunk.state)
            yield _Delivery(worker, chunk.bookmark, state, len(chunk.samples), data, samples, self.reason)

    def _collated(self, seed: int, samples: list) -> tuple[Any, Any]:
        if self.shards and self.to_rehearse and len(samples) > 1:  # all ranks have these samples, and find the same
            self.to_rehearse = False
            first = samples[: max(2, len(samples) // self.shards[0])]
            self.reason = whole.why_not_by_shard(self.collate, first)  # type: ignore[assignment]
        if self.shards is None or self.reason:
            return collation.collate(self.collate, seed, range(len(samples)), samples), None
        parts = [collation.collate(self.collate, seed, [], own) for own in whole.own_rows(samples, *self.shards)]
        return parts, collation.packed(samples)


class StreamLoader(Loader):
    """A DataLoader over an IterableDataset. It gives the DataLoader's own batches, and numbers the samples in order."""

    def __init__(self, original: DataLoader, seed: int, group: Group, mesh: Mesh | None, device: torch.device) -> None:
        super().__init__(original, seed, group, mesh)
        self.device = device
        self.name, self.workers = type(original.dataset).__name__, max(1, original.num_workers)
        self._batcher = _Batcher(original, mesh)
        self._inner: Any = None

    def batches(self, epoch: int, start: Position) -> Iterator[tuple[Batch, Position]]:
        if start.done and len(start.bookmarks) != self.workers:
            if start.bookmarks:
                notice(
                    f"Warning: the order of {self.name} depends on num_workers, which was {len(start.bookmarks)} "
                    "before the run stopped. This epoch repeats some samples and misses others."
                )
            yield from islice(self.batches(epoch, Position(start.lap)), start.done, None)
            return
        seed = derive(*self.key(epoch, start.lap))
        done, rows = start.done, start.rows
        bookmarks = list(start.bookmarks or [tuple(Bookmark())] * self.workers)
        states = list(start.states or [None] * self.workers)
        for got in filter(None, self._deliveries(seed, start)):
            indices = list(range(rows, rows + got.rows))
            done, rows = done + 1, rows + got.rows
            self._check(done - start.done, got.bookmark, bookmarks)
            bookmarks[got.worker], states[got.worker] = tuple(got.bookmark), collation.unpacked(got.state)
            opened = partial(self._open, got, derive(derive(seed, got.worker), got.bookmark.done))
            position = Position(start.lap, done, rows, 0, tuple(bookmarks), got.worker, tuple(states))
            yield Batch(indices, opened), position
        _compare(self.group, self.name, f"ends after {rows} samples")

    def catch_up(self, epoch: int, end: Position, exhausted: bool) -> None:
        # Only a stream that is read in this process carries its state from one epoch to the next.
        if not self.original.num_workers and end.bookmarks and end.states:
            seed = derive(derive(*self.key(epoch, end.lap)), 0)
            rest = self._batcher.reader.jump(seed, Bookmark(*end.bookmarks[0]), end.states[0])
            if rest is not None and exhausted:
                next(rest, None)

    def close(self) -> None:
        self._inner = None  # torch ends the workers with their loader

    def _deliveries(self, seed: int, start: Position) -> Iterator[_Delivery | None]:
        original, batcher = self.original, self._batcher
        if self._inner is None:
            self._inner = DataLoader(
                batcher,
                batch_size=None,
                collate_fn=collation.unchanged,
                pin_memory=original.pin_memory and self.device.type == "cuda",
                generator=torch.Generator(),
                **collation.worker_options(original) if original.num_workers else {},
            )
        batcher.start = start
        batcher.seed.fill_(seed)
        self._inner.generator.manual_seed(seed)  # a stream may shuffle by its worker's seed
        return collation.start(self._inner)

    def _open(self, got: _Delivery, seed: int) -> Any:
        function, reason = self.original.collate_fn, got.reason
        if self.mesh is not None and got.samples is not None:
            try:
                return whole.joined(self.mesh, got.rows, got.data, function)
            except NeedsWhole as error:
                whole.give_up(self.mesh, function, str(error))
                return collation.collate(function, seed, range(got.rows), collation.unpacked(got.samples))
        if self.mesh is not None and reason:
            whole.give_up(self.mesh, function, reason)
        return got.data

    def _check(self, count: int, bookmark: Bookmark, others: list[tuple]) -> None:
        if count == 2 and bookmark.done == 1 and bookmark in others:
            notice(
                f"Warning: the loader's workers all read the same samples from {self.name}, so each is used "
                f"{self.workers} times. Split the stream by torch.utils.data.get_worker_info(), or use one worker.",
                once=True,
            )
        if _is_due(count):
            _compare(self.group, self.name, f"has the fingerprint {bookmark.fingerprint}")


def _is_due(count: int) -> bool:
    """The ranks compare the first batches, and then ever fewer."""
    return count <= 4 or count.bit_count() == 1


def _compare(group: Group, name: str, finding: str) -> None:
    findings = group.exchange("the check of a stream", finding)
    if len(set(findings)) > 1:
        found = "; ".join(f"on rank {rank} it {each}" for rank, each in enumerate(findings[:4]))
        raise UsageError(
            f"The ranks read different samples from {name} ({found}). Every rank must read the whole stream "
            "in the same order, since each batch is cut for you. Do not split it by rank, and seed its shuffling."
        )


class BatchLoader(Loader):
    """Any other iterable, which gives whole batches and does not tell their samples."""

    def __init__(
        self, original: Any, seed: int, group: Group, count_rows: Callable[[Any], int], prefetched: bool
    ) -> None:
        super().__init__(original, seed, group, None)
        self.count_rows = count_rows
        # Lightning saves and loads the state of such a loader, but too late if it has fetched a batch ahead.
        self._keeps_state = prefetched and is_stateful(original)

    def batches(self, epoch: int, start: Position) -> Iterator[tuple[Batch, Position]]:
        key, rows, name = self.key(epoch, start.lap), start.rows, type(self.original).__name__
        done = start.done if is_stateful(self.original) else 0
        if start.states:
            self.original.load_state_dict(start.states[0])
        if done < start.done:
            notice(
                f"Resuming {name} by skipping the batches that are done. "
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
                if self.group.size > 1 and _is_due(done - start.done):
                    _compare(self.group, name, f"has the fingerprint {fingerprint(data)}")
                batch = Batch(indices, partial(collation.unchanged, data), numbered=False)
                yield batch, Position(start.lap, done, rows, states=states)

    @staticmethod
    def _seeded(batches: Iterator, key: tuple, done: int) -> Iterator:
        seed_host(derive(*key, done))
        for number, data in enumerate(batches, done + 1):
            yield data
            seed_host(derive(*key, number))
