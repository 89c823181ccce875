"""Reading a stream in batches, from its start or from where an earlier run stopped.

Note [Resuming a stream]: a bookmark holds the number of batches read and a fingerprint of the last of them. If the
stream has a `state_dict`, its state from before that batch is kept too. A resumed run loads the state and reads that
batch again. Only an equal fingerprint shows that the state was complete: that of Hugging Face's `shuffle`, for one,
leaves out the samples in its buffer. Otherwise the stream is read from its start, up to the bookmark.
"""

import copy
import hashlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import count, islice
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from lockstep.batches.randomness import derive, seed_host
from lockstep.messages import notice


class Bookmark(NamedTuple):
    """Where one reader of a stream stands."""

    done: int = 0
    fingerprint: str = ""


class Chunk(NamedTuple):
    """The samples of one batch."""

    samples: list
    bookmark: Bookmark
    state: Any  # of the stream, before these samples


class StreamReader:
    """Reads one copy of a stream: the user's own, or a loader worker's."""

    def __init__(self, stream: Any, batch_size: int, drop_last: bool) -> None:
        self.stream, self.batch_size, self.drop_last = stream, batch_size, drop_last
        self._unloaded: Any = None  # the state before ours was loaded
        self._loaded = ""  # a fingerprint of the state that ours led to

    def read(self, seed: int, bookmark: Bookmark, state: Any) -> Iterator[Chunk]:
        """The batches after the bookmark."""
        if not bookmark.done:
            return self._from_start(seed)
        if (chunks := self.jump(seed, bookmark, state)) is not None:
            return chunks
        chunks = self._from_start(seed)
        last = next(islice(chunks, bookmark.done - 1, None), None)
        if last is None or last.bookmark != bookmark:
            notice(
                f"Warning: {type(self.stream).__name__} gives other samples than before the run stopped, so this "
                "epoch repeats some and misses others. Seed its shuffling, or give it state_dict and load_state_dict."
            )
        return chunks

    def jump(self, seed: int, bookmark: Bookmark, state: Any) -> Iterator[Chunk] | None:
        """The batches after the bookmark, if the stream's state leads there."""
        if state is None or not is_stateful(self.stream):
            return None
        self._unloaded = self._state()
        # Hugging Face's shuffled streams fail on their own state in a worker. Any other error comes again later.
        with suppress(Exception):
            self.stream.load_state_dict(copy.deepcopy(state))
            chunks = self._chunks(seed, bookmark.done - 1)
            if next(chunks).bookmark == bookmark:
                self._loaded = fingerprint(self._state()) if bookmark.done > 1 else ""
                return chunks
        self.stream.load_state_dict(self._unloaded)
        return None

    def _from_start(self, seed: int) -> Iterator[Chunk]:
        chunks, loaded, self._loaded = self._chunks(seed, 0), self._loaded, ""
        first = list(islice(chunks, 1))
        if loaded and fingerprint(self._state()) == loaded:
            # Hugging Face's streams go back to a loaded state in every later epoch, too.
            self.stream.load_state_dict(self._unloaded)
            chunks, first = self._chunks(seed, 0), []
        yield from first
        yield from chunks

    def _chunks(self, seed: int, done: int) -> Iterator[Chunk]:
        state = self._state()
        seed_host(seed)
        remaining = iter(self.stream)
        for number in count(done + 1):
            seed_host(derive(seed, number))  # so that augmentation is the same on every rank, and after a jump
            samples = list(islice(remaining, self.batch_size))
            full = len(samples) == self.batch_size
            if full or (samples and not self.drop_last):
                yield Chunk(samples, Bookmark(number, fingerprint([len(samples), samples[0], samples[-1]])), state)
            if not full:
                return
            state = self._state()

    def _state(self) -> Any:
        return copy.deepcopy(self.stream.state_dict()) if is_stateful(self.stream) else None


def is_stateful(source: Any) -> bool:
    return hasattr(source, "state_dict") and hasattr(source, "load_state_dict")


def fingerprint(value: Any) -> str:
    """Equal in all processes for equal tensors, arrays, pictures, numbers and text, however they are nested."""
    digest = hashlib.blake2b(digest_size=8)

    def add(part: Any, depth: int) -> None:
        for leaf in tree_leaves(part):
            if isinstance(leaf, torch.Tensor):
                with suppress(RuntimeError):  # a sparse tensor has no plain bytes
                    digest.update(leaf.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes())
            elif isinstance(leaf, str | bytes | Number):
                digest.update(repr(leaf).encode())
            elif hasattr(type(leaf), "__array_interface__"):
                array = np.asarray(leaf)
                digest.update(repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes())
            elif depth:
                add(getattr(leaf, "__dict__", None), depth - 1)

    add(value, 2)
    return digest.hexdigest()
