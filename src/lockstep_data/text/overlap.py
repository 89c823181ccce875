"""Finds the samples of a text that overlap the ones that a model was trained on, wherever they have moved to."""

import base64
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from typing import TypedDict

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

WINDOW = 32  # bytes
MOST_SAMPLES = 250_000  # of a longer text, every second, fourth and so on is remembered
_WEIGHTS = np.cumprod(np.full(WINDOW, 0x9E3779B97F4A7C15, dtype="<u8"))  # a polynomial hash, modulo 2**64


class PassagesState(TypedDict):
    window: int  # how many bytes each hash covers
    every: int  # 1 if every sample is remembered, 2 if every second, and so on
    hashes: str  # sorted, in base64


class Passages:
    """Hashes of the first and the last bytes of each sample. A sample that is cut elsewhere contains one of them."""

    def __init__(self, state: PassagesState) -> None:
        self.state = state
        self.window = state["window"]
        self.is_complete = state["every"] == 1
        self.hashes = np.frombuffer(base64.b64decode(state["hashes"]), "<u8")

    @classmethod
    def of(cls, samples: Iterable[bytes], length: int) -> "Passages":
        """Remember `samples`, which have at most `length` bytes."""
        window = max(1, min(WINDOW, length // 2))
        every = 1
        ends: list[bytes] = []  # both windows of each remembered sample
        for number, sample in enumerate(samples):
            if number % every == 0:
                ends.append(sample[:window].ljust(window, b"\0") + sample[-window:].ljust(window, b"\0"))
                if len(ends) > MOST_SAMPLES:
                    ends = ends[::2]
                    every *= 2
        windows = np.frombuffer(b"".join(ends), np.uint8).reshape(-1, window)
        hashes = np.unique(windows @ _WEIGHTS[:window]).astype("<u8")
        return cls({"window": window, "every": every, "hashes": base64.b64encode(hashes.tobytes()).decode()})

    def overlaps(self, samples: Iterable[bytes]) -> Iterator[bool]:
        """Yield, for each sample of a text, whether a known window has a byte in it."""
        reach = self.window - 1  # how far such a window may extend into the samples beside it
        before = b""
        for sample, after in pairwise(chain(samples, [b""])):
            if len(sample) < self.window and self._occur_in(sample):  # a short sample was remembered with padding
                yield True
            else:
                yield self._occur_in(before + sample + after[:reach])
            before = sample[max(len(sample) - reach, 0) :]

    def _occur_in(self, text: bytes) -> bool:
        padded = np.frombuffer(text.ljust(self.window, b"\0"), np.uint8)
        own = sliding_window_view(padded, self.window) @ _WEIGHTS[: self.window]
        nearest = self.hashes.take(self.hashes.searchsorted(own), mode="clip")
        return bool((nearest == own).any())
