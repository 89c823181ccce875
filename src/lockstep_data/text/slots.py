"""Divides a text of any size into slots, which are then drawn for training, validation and the test."""

import hashlib
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice

from lockstep.splits import FEWEST, warn_of_too_few

SLOTS = 100
SURVEYED = 10_000  # samples that set the slots' bounds, so that a short text fills its slots evenly too


@dataclass(frozen=True)
class Slots:
    """Gives each sample one of `count` slots.

    With `bounds`, the slot follows from a hash of the sample, so that copies share one. Without, from its number.
    """

    count: int
    bounds: tuple[bytes, ...] = ()

    @classmethod
    def by_content(cls, samples: Iterable[bytes]) -> "Slots":
        surveyed = list(map(_hash, islice(samples, SURVEYED)))
        hashes = sorted(set(surveyed))
        if len(hashes) < FEWEST:
            warn_of_too_few()
            return cls(min(SLOTS, len(surveyed)))
        count = min(SLOTS, len(hashes))
        return cls(count, tuple(hashes[at * len(hashes) // count] for at in range(1, count)))

    def of(self, number: int, sample: bytes) -> int:
        if self.bounds:
            return bisect_right(self.bounds, _hash(sample))
        return number % self.count


def _hash(sample: bytes) -> bytes:
    return hashlib.blake2b(sample, digest_size=8).digest()
