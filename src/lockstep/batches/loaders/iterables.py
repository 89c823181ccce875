"""Any other iterable, which gives whole batches and does not tell their samples. Rank 0 reads it."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from lockstep.batches import comparison
from lockstep.batches.loaders import collation
from lockstep.batches.loaders.bookmarks import is_stateful
from lockstep.batches.loaders.collation import Batch, Loader, Position, Setting
from lockstep.batches.randomness import derive, seed_host
from lockstep.batches.transfer import parcels
from lockstep.messages import notice


class _Note(NamedTuple):
    indices: list[int]
    position: Position


class _Item(NamedTuple):
    note: _Note
    data: Any


class BatchLoader(Loader):
    """`count_rows` guesses a batch's size. `prefetched`: Lightning takes a batch from it before the last is done."""

    def __init__(
        self, original: Any, seed: int, setting: Setting, count_rows: Callable[[Any], int], prefetched: bool
    ) -> None:
        super().__init__(original, seed, setting)
        self._count_rows = count_rows
        # Lightning saves and loads the state of such a loader, but too late if it has fetched a batch ahead.
        self._keeps_state = prefetched and is_stateful(original)
        self._laps = 0

    def batches(self, epoch: int, start: Position) -> Iterator[tuple[Batch, Position]]:
        read = partial(self._read, self.key(epoch, start.lap), start)
        if self.group.size == 1:
            for note, data in read():
                yield Batch(note.indices, partial(collation.unchanged, data), numbered=False), note.position
            return
        self._laps += 1
        items = comparison.read_on_first_rank(self.setting, self.original, read, compare=self._laps == 1)
        made = (parcels.pack(data, len(note.indices), self.setting.shards_to_send, note) for note, data in items)
        while (delivery := parcels.deliver(self.setting, next(made, None), self.original).get(0)) is not None:
            yield Batch(delivery.note.indices, delivery.open, numbered=False), delivery.note.position

    def _read(self, key: tuple, start: Position) -> Iterator[_Item]:
        rows = start.rows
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
        for data in _seeded(iter(self.original), key, done):
            done += 1
            if done <= start.done:
                continue
            # When it predicts, Lightning has the batch sampler note its indices.
            seen = getattr(getattr(self.original, "batch_sampler", None), "seen_batch_indices", None)
            indices = list(seen[done - 1] if seen else range(rows, rows + self._count_rows(data)))
            rows += len(indices)
            states = (copy.deepcopy(self.original.state_dict()),) if self._keeps_state else ()
            yield _Item(_Note(indices, Position(start.lap, done, rows, states=states)), data)


def _seeded(batches: Iterator, key: tuple, done: int) -> Iterator:
    seed_host(derive(*key, done))
    for number, data in enumerate(batches, done + 1):
        yield data
        seed_host(derive(*key, number))
