"""Finds the samples of a text that overlap the ones that a model was trained on, wherever they have moved to."""

import base64
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

WINDOW = 32  # bytes
MOST_SAMPLES = 250_000  # of a longer text, every second, fourth and so on is remembered
_WEIGHTS = np.cumprod(np.full(WINDOW, 0x9E3779B97F4A7C15, dtype="<u8"))  # a polynomial hash, modulo 2**64


class Passages:
    """Hashes of the first and the last bytes of each sample. A sample that is cut elsewhere contains one of them."""

    def __init__(self, state: dict[str, Any]) -> None:
        self.state, self.window, self.is_complete = state, state["window"], state["every"] == 1
        self.hashes = np.frombuffer(base64.b64decode(state["hashes"]), "<u8")

    @classmethod
    def of(cls, samples: Iterable[bytes], length: int) -> "Passages":
        window, every, ends = max(1, min(WINDOW, length // 2)), 1, list[bytes]()
        for number, sample in enumerate(samples):
            if number % every == 0:
                ends.append(sample[:window].ljust(window, b"\0") + sample[-window:].ljust(window, b"\0"))
                if len(ends) > MOST_SAMPLES:
                    ends, every = ends[::2], 2 * every
        hashes = np.unique(np.frombuffer(b"".join(ends), np.uint8).reshape(-1, window) @ _WEIGHTS[:window])
        return cls(
            {"window": window, "every": every, "hashes": base64.b64encode(hashes.astype("<u8").tobytes()).decode()}
        )

    def overlaps(self, samples: Iterable[bytes]) -> Iterator[bool]:
        """For each sample of a text, whether a known window has a byte in it."""
        before, reach = b"", self.window - 1
        for sample, after in pairwise(chain(samples, [b""])):
            yield (len(sample) < self.window and self._occur_in(sample)) or self._occur_in(
                before + sample + after[:reach]
            )
            before = sample[max(len(sample) - reach, 0) :]

    def _occur_in(self, text: bytes) -> bool:
        windows = sliding_window_view(np.frombuffer(text.ljust(self.window, b"\0"), np.uint8), self.window)
        own = windows @ _WEIGHTS[: self.window]
        return bool((self.hashes.take(self.hashes.searchsorted(own), mode="clip") == own).any())
