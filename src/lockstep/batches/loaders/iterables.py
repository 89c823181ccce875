"""Any other iterable, which gives whole batches and does not tell their samples. Rank 0 reads it, and sends them."""

import copy
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

from lockstep.batches import comparison
from lockstep.batches.loaders.bookmarks import is_stateful
from lockstep.batches.loaders.interface import Batch, LapKey, Loader, Position, Setting, identity, lap_key
from lockstep.batches.randomness import derive, seed_host
from lockstep.batches.transfer import parcels
from lockstep.batches.transfer.delivery import deliver
from lockstep.batches.transfer.parcels import Parcel
from lockstep.messages import notice


class _Note(NamedTuple):
    """What all ranks need to know of a batch."""

    indices: list[int]
    position: Position  # after it


class _Item(NamedTuple):
    note: _Note
    data: object


class BatchLoader(Loader[Iterable[object]]):
    """Reads an iterable of batches.

    count_rows: guesses a batch's number of samples.
    prefetched: whether Lightning takes a batch from it before the step on the last one is done.
    """

    def __init__(
        self,
        original: Iterable[object],
        seed: int,
        setting: Setting,
        count_rows: Callable[[object], int],
        prefetched: bool,
    ) -> None:
        super().__init__(original, seed, setting)
        self._count_rows = count_rows
        # Lightning saves and loads a stateful loader's state, but that is too late if it has fetched a batch ahead.
        self._keeps_state = prefetched
        self._laps = 0

    def batches(self, epoch: int, start: Position) -> Iterator[tuple[Batch, Position]]:
        read = partial(self._read, lap_key(self.seed, epoch, start.lap), start)
        if self.group.size == 1:
            for note, data in read():
                yield Batch(note.indices, partial(identity, data), numbered=False), note.position
            return
        self._laps += 1
        items = comparison.read_on_first_rank(self.setting, self.original, read, compare=self._laps == 1)
        packed = map(self._pack, items)
        while True:
            delivery = deliver(self.setting, next(packed, None), self.original).get(0)
            if delivery is None:
                return
            yield Batch(delivery.note.indices, delivery.open, numbered=False), delivery.note.position

    def _pack(self, item: _Item) -> Parcel:
        return parcels.pack(item.data, len(item.note.indices), self.setting.shards_to_send, item.note)

    def _read(self, key: LapKey, start: Position) -> Iterator[_Item]:
        done = self._resume(start)
        rows = start.rows
        seed_host(derive(*key))
        for data in _seeded(iter(self.original), key, done):
            done += 1
            if done <= start.done:
                continue
            indices = self._indices_of(data, done - 1, rows)
            rows += len(indices)
            yield _Item(_Note(indices, Position(start.lap, done, rows, states=self._states())), data)

    def _resume(self, start: Position) -> int:
        """Return the number of batches that the original itself knows to be done. The others have to be skipped."""
        if is_stateful(self.original):
            if start.states:
                self.original.load_state_dict(start.states[0])
            return start.done
        if start.done:
            notice(
                f"Resuming {type(self.original).__name__} by skipping the batches that are done. "
                "That is exact only if it gives the same batches as before.",
                once=True,
            )
        return 0

    def _indices_of(self, data: object, number: int, first_row: int) -> list[int]:
        # When it predicts, Lightning has the batch sampler note its indices.
        noted = getattr(getattr(self.original, "batch_sampler", None), "seen_batch_indices", None)
        if noted:
            return list(noted[number])
        return list(range(first_row, first_row + self._count_rows(data)))

    def _states(self) -> tuple[object, ...]:
        if self._keeps_state and is_stateful(self.original):
            return (copy.deepcopy(self.original.state_dict()),)
        return ()


def _seeded(batches: Iterator[object], key: LapKey, done: int) -> Iterator[object]:
    """Seed the global generators before each batch is made, by the number of batches before it."""
    seed_host(derive(*key, done))
    for number, data in enumerate(batches, done + 1):
        yield data
        seed_host(derive(*key, number))
