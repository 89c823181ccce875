"""Which samples a run has seen, known by their content, so that a trained-on sample is never scored as a test.

A sample's key is a 64-bit hash of its content. A checkpoint stores the keys of each split.
"""

import base64
import hashlib
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from lockstep.messages import notice

__all__ = ["SPLITS", "Seen", "fingerprints", "row_fingerprints"]

SPLITS = ("train", "val", "test")
"""The names of the splits that have labels, in the order in which they are drawn and stored."""

_KEY = np.dtype("<u8")
_Rows = np.ndarray | Sequence[int]  # positions in an array of keys


def fingerprints(contents: Iterable[str | bytes | np.ndarray]) -> np.ndarray:
    """Return a key for each sample, which is given as text, bytes or a contiguous array."""
    digests = bytearray()
    for content in contents:
        if isinstance(content, str):
            content = content.encode(errors="surrogatepass")
        digests += hashlib.blake2b(content, digest_size=8).digest()  # type: ignore[arg-type]  # an array is a buffer
    return np.frombuffer(bytes(digests), _KEY)


def row_fingerprints(*arrays: np.ndarray) -> np.ndarray:
    """Return a key for each sample, whose content is its row in each of the arrays."""
    as_bytes = [np.ascontiguousarray(each).view(np.uint8).reshape(len(each), -1) for each in arrays if each.size]
    return fingerprints(b"".join(row) for row in zip(*as_bytes, strict=True))


class Seen:
    """The keys of a run's "train", "val" and "test" samples. It is false if there are none.

    Make one with `Seen.of` for a new run, and with `Seen(state)` from what `state_dict` gave.
    """

    def __init__(self, state: Mapping[str, str] | None = None) -> None:
        self._state = dict(state or {})

    @classmethod
    def of(cls, keys: np.ndarray, rows: Mapping[str, _Rows]) -> "Seen":
        """Make one from the keys of all samples. `rows` says which of them each split has."""
        state = {}
        for name, part in rows.items():
            state[name] = base64.b64encode(keys[part].astype(_KEY).tobytes()).decode()
        return cls(state)

    def state_dict(self) -> dict[str, str]:
        """Return each split's keys as text, for a checkpoint."""
        return self._state

    def __bool__(self) -> bool:
        return bool(self._state)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Seen) and self._state == other._state

    def keys(self, *splits: str) -> np.ndarray:
        """Return the keys of these splits, end to end."""
        return np.frombuffer(b"".join(base64.b64decode(self._state.get(name, "")) for name in splits), _KEY)

    def was_used(self, keys: np.ndarray) -> np.ndarray:
        """Return a mask of the samples that were trained on, or that chose the best checkpoint."""
        return np.isin(keys, self.keys("train", "val"))

    def rows_in(self, keys: np.ndarray, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Find the run's splits again among `rows` of the same data. Of equal samples, the earlier ones train."""
        found = {}
        for name in SPLITS:
            is_in_split = _among(keys[rows], self.keys(name))
            found[name] = rows[is_in_split]
            rows = rows[~is_in_split]
        return found

    def held_out(
        self, keys: np.ndarray, pool: _Rows = (), val: _Rows | None = None, test: _Rows | None = None
    ) -> dict[str, np.ndarray]:
        """Return the rows of changed data to validate and to test on. `pool`, `val` and `test` list rows of `keys`.

        A sample in the `pool` returns to the split that it had, and a new one tests. Data that has a `val` or a `test`
        split of its own keeps it, without the samples that the run has used.
        """
        val_offered = np.asarray(pool if val is None else val, dtype=np.int64)
        validates = _among(keys[val_offered], self.keys("val"))
        if val is not None:
            validates |= ~np.isin(keys[val_offered], self.keys("train"))

        test_offered = np.asarray(pool if test is None else test, dtype=np.int64)
        tests = _among(keys[test_offered], self.keys("test")) | ~self.was_used(keys[test_offered])

        rows = {"val": val_offered[validates], "test": test_offered[tests]}
        left_out = np.setdiff1d(np.union1d(val_offered, test_offered), np.union1d(rows["val"], rows["test"]))
        if len(left_out):
            notice(
                f"The data is not as it was in training. Not scored: {len(left_out):,} samples that the run has used."
            )
        return rows


def _among(keys: np.ndarray, known: np.ndarray) -> np.ndarray:
    """As `np.isin`, but a key counts only as often as `known` has it: equal rows may have been in several splits."""
    order = keys.argsort(kind="stable")
    sorted_keys = keys[order]
    equal_before = np.empty(len(keys), dtype=np.int64)  # for each key, how many equal ones come before it
    equal_before[order] = np.arange(len(keys)) - np.searchsorted(sorted_keys, sorted_keys)

    known = np.sort(known)
    times_known = np.searchsorted(known, keys, "right") - np.searchsorted(known, keys)
    return equal_before < times_known
