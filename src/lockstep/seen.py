"""Which samples a run has seen, known by their content, so that a trained-on sample is never scored as a test.

A sample's key is a 64-bit hash of its content. A checkpoint stores the keys of each split.
"""

import base64
import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from lockstep.messages import notice

KEY = np.dtype("<u8")
SPLITS = ("train", "val", "test")


def fingerprints(contents: Iterable[Any]) -> np.ndarray:
    """A key for each sample, which is given as text, bytes or a contiguous array."""
    encoded = (each.encode(errors="surrogatepass") if isinstance(each, str) else each for each in contents)
    return np.frombuffer(b"".join(hashlib.blake2b(each, digest_size=8).digest() for each in encoded), KEY)


def row_fingerprints(*arrays: np.ndarray) -> np.ndarray:
    """A key for each row of some arrays."""
    as_bytes = [np.ascontiguousarray(each).view(np.uint8).reshape(len(each), -1) for each in arrays if each.size]
    return fingerprints(b"".join(row) for row in zip(*as_bytes, strict=True))


class Seen:
    """The keys of a run's "train", "val" and "test" samples. It is false if there are none."""

    def __init__(self, state: Mapping[str, str] | None = None) -> None:
        self._state = dict(state or {})

    @classmethod
    def of(cls, keys: np.ndarray, rows: Mapping[str, Any]) -> "Seen":
        """`rows` says which of `keys` each split has."""
        return cls({name: base64.b64encode(keys[part].astype(KEY).tobytes()).decode() for name, part in rows.items()})

    def state_dict(self) -> dict[str, str]:
        return self._state

    def __bool__(self) -> bool:
        return bool(self._state)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Seen) and self._state == other._state

    def keys(self, *splits: str) -> np.ndarray:
        return np.frombuffer(b"".join(base64.b64decode(self._state.get(name, "")) for name in splits), KEY)

    def was_used(self, keys: np.ndarray) -> np.ndarray:
        """Which samples were trained on, or chose the best checkpoint."""
        return np.isin(keys, self.keys("train", "val"))

    def rows_in(self, keys: np.ndarray, rows: np.ndarray) -> dict[str, np.ndarray]:
        """The run's splits, found again among `rows` of the same data. Of equal samples, the earlier ones train."""
        found = {}
        for name in SPLITS:
            is_own = _among(keys[rows], self.keys(name))
            found[name], rows = rows[is_own], rows[~is_own]
        return found

    def held_out(self, keys: np.ndarray, pool: Any = (), val: Any = None, test: Any = None) -> dict[str, np.ndarray]:
        """The rows of changed data to validate and to test on. Each argument lists rows of `keys`.

        A sample in the `pool` returns to the split that it had, and a new one tests. Data that has a `val` or a `test`
        split of its own keeps it, less the samples that the run has used.
        """
        pool, given = np.asarray(pool, dtype=np.int64), {"val": val, "test": test}
        rows, left_out = {}, np.zeros(0, dtype=np.int64)
        for name, own in given.items():
            offered = pool if own is None else np.asarray(own, dtype=np.int64)
            is_kept = _among(keys[offered], self.keys(name))
            if name == "test":
                is_kept |= ~self.was_used(keys[offered])
            elif own is not None:
                is_kept |= ~np.isin(keys[offered], self.keys("train"))
            rows[name], left_out = offered[is_kept], np.union1d(left_out, offered[~is_kept])
        if count := len(np.setdiff1d(left_out, np.concatenate(list(rows.values())))):
            notice(f"The data is not as it was in training. Not scored: {count:,} samples that the run has used.")
        return rows


def _among(keys: np.ndarray, known: np.ndarray) -> np.ndarray:
    """As `isin`, but a key counts only as often as `known` has it: equal rows may have been in several splits."""
    order, known = keys.argsort(kind="stable"), np.sort(known)
    copy_number = np.empty(len(keys), dtype=np.int64)
    copy_number[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return copy_number < np.searchsorted(known, keys, "right") - np.searchsorted(known, keys)
