"""Reading a stream in batches, from its start or from where an earlier run stopped.

Note [Resuming a stream]: a bookmark holds the number of batches read and a fingerprint of the last of them. If the
stream has a `state_dict`, its state from before that batch is kept too. A resumed run loads the state and reads that
batch again. Only an equal fingerprint shows that the state was complete: that of Hugging Face's `shuffle`, for one,
leaves out the samples in its buffer. Otherwise the stream is read from its start, up to the bookmark.
"""

import copy
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import count, islice
from typing import NamedTuple, Protocol, TypeGuard

from lockstep.batches.fingerprints import fingerprint
from lockstep.batches.randomness import derive, seed_host
from lockstep.messages import notice


class Stateful(Protocol):
    """A stream or a loader that can save how far it has got."""

    def state_dict(self) -> object: ...
    def load_state_dict(self, state: object, /) -> object: ...


def is_stateful(source: object) -> TypeGuard[Stateful]:
    return hasattr(source, "state_dict") and hasattr(source, "load_state_dict")


class Bookmark(NamedTuple):
    """Where one reader of a stream stands."""

    done: int = 0  # batches
    fingerprint: str = ""  # of the last of them


class Chunk(NamedTuple):
    """The samples of one batch."""

    samples: list[object]
    bookmark: Bookmark  # after these samples
    state: object  # of the stream, before these samples


class StreamReader:
    """Reads one copy of a stream: the user's own, or a loader worker's."""

    def __init__(self, stream: Iterable[object], batch_size: int, drop_last: bool) -> None:
        self.stream = stream
        self.batch_size = batch_size
        self.drop_last = drop_last
        self._state_before_jump: object = None
        self._fingerprint_after_jump = ""  # of the stream's state, one batch after the loaded one

    def read(self, seed: int, bookmark: Bookmark, state: object) -> Iterator[Chunk]:
        """Return the batches after the bookmark. `state` is that of the bookmark's chunk, or None."""
        if not bookmark.done:
            return self._from_start(seed)
        chunks = self.jump(seed, bookmark, state)
        if chunks is not None:
            return chunks
        chunks = self._from_start(seed)
        last_skipped = next(islice(chunks, bookmark.done - 1, None), None)
        if last_skipped is None or last_skipped.bookmark != bookmark:
            notice(
                f"Warning: {type(self.stream).__name__} gives other samples than before the run stopped, so this "
                "epoch repeats some and misses others. Seed its shuffling, or give it state_dict and load_state_dict."
            )
        return chunks

    def jump(self, seed: int, bookmark: Bookmark, state: object) -> Iterator[Chunk] | None:
        """Return the batches after the bookmark if loading `state` leads there, and else None."""
        if state is None or not is_stateful(self.stream):
            return None
        self._state_before_jump = self._state()
        # Hugging Face's shuffled streams fail on their own state in a worker. Any other error comes again later.
        with suppress(Exception):
            self.stream.load_state_dict(copy.deepcopy(state))
            chunks = self._chunks(seed, bookmark.done - 1)
            if next(chunks).bookmark == bookmark:
                self._fingerprint_after_jump = ""
                if bookmark.done > 1:  # else the loaded state is the stream's start, and does no harm later
                    self._fingerprint_after_jump = fingerprint(self._state())
                return chunks
        self._undo_jump()
        return None

    def _undo_jump(self) -> None:
        assert is_stateful(self.stream)
        self.stream.load_state_dict(self._state_before_jump)

    def _from_start(self, seed: int) -> Iterator[Chunk]:
        after_jump = self._fingerprint_after_jump
        self._fingerprint_after_jump = ""
        chunks = self._chunks(seed, 0)
        first = list(islice(chunks, 1))
        if after_jump and fingerprint(self._state()) == after_jump:
            # Hugging Face's streams go back to a loaded state in every later epoch, too.
            self._undo_jump()
            chunks = self._chunks(seed, 0)
            first = []
        yield from first
        yield from chunks

    def _chunks(self, seed: int, done: int) -> Iterator[Chunk]:
        """Yield batches from where the stream stands, which is after `done` batches."""
        state = self._state()
        seed_host(seed)
        remaining = iter(self.stream)
        for number in count(done + 1):
            seed_host(derive(seed, number))  # so that augmentation is the same on every rank, and after a jump
            samples = list(islice(remaining, self.batch_size))
            is_full = len(samples) == self.batch_size
            if is_full or (samples and not self.drop_last):
                bookmark = Bookmark(number, fingerprint([len(samples), samples[0], samples[-1]]))
                yield Chunk(samples, bookmark, state)
            if not is_full:
                return
            state = self._state()

    def _state(self) -> object:
        if is_stateful(self.stream):
            return copy.deepcopy(self.stream.state_dict())
        return None
