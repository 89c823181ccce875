"""Draws the splits of a data set, so that no copy of a training sample is scored.

Note [Copies]
Samples with equal keys are copies, and are drawn together, as one group. Without copies every row is a group of its
own, and a split is a slice of one seeded permutation. Where the splits are given, nothing can be moved, so held-out
copies of training samples are left out.

Rows with few possible values are equal without being copies, as in a table of sex and age group. To hold out such a
group would hide a whole kind of row from training. So rows are no copies if their columns' frequencies explain them.
"""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch

from lockstep.messages import UsageError, notice

COMMON = 5  # a row that chance alone would give so often is no copy
FEWEST = 3  # different samples, one for each split. With fewer, the data is taken as it comes.


def equal_by_chance(keys: np.ndarray, columns: Iterable[np.ndarray]) -> np.ndarray:
    """Which rows would be common even if the columns were independent. Each of `columns` has a value for each key."""
    _, numbers, counts = np.unique(keys, return_inverse=True, return_counts=True)
    rows = np.flatnonzero(counts[numbers] > 1)
    expected = np.full(len(rows), float(len(keys)))
    for column in columns:
        if not len(rows):
            break
        _, numbers, counts = np.unique(column, return_inverse=True, return_counts=True)
        expected *= counts[numbers[rows]] / len(keys)
        is_common = expected >= COMMON
        rows, expected = rows[is_common], expected[is_common]
    return np.isin(np.arange(len(keys)), rows)


def copy_groups(keys: np.ndarray, by_chance: np.ndarray | None = None) -> np.ndarray:
    """For each row, the number of its group of copies. Groups are counted from 0, in the order of their first rows."""
    _, first_rows, numbers = np.unique(keys, return_index=True, return_inverse=True)
    leaders = first_rows[numbers]
    if by_chance is not None:
        leaders = np.where(by_chance, np.arange(len(keys)), leaders)
    return np.unique(leaders, return_inverse=True)[1]


def draw(groups: np.ndarray, fractions: Sequence[float], seed: int, folds: int | None, fold: int) -> list[np.ndarray]:
    """Sorted row numbers: first the rest, then a part for each fraction. With `folds`, a fold is the second part."""
    size = len(groups)
    counts = [max(1, round(size * fraction)) if fraction else 0 for fraction in fractions]
    if min(fractions) < 0 or sum(counts) >= size:
        raise UsageError(
            f"Holding out {' and '.join(map(str, fractions))} of {size} samples leaves none to train on. "
            "Use more data, or smaller fractions between 0 and 1."
        )
    if folds and size - sum(counts[1:]) < folds:
        raise UsageError(f"{size - sum(counts[1:])} samples are too few for data.folds={folds}. Use fewer folds.")

    sizes = np.bincount(groups)
    rest = torch.randperm(len(sizes), generator=torch.Generator().manual_seed(seed)).numpy()
    held_out: list[np.ndarray] = []
    for count in reversed(counts):
        is_taken = _last_groups(sizes[rest], count)
        held_out.insert(0, rest[is_taken])
        rest = rest[~is_taken]
    parts = [rest, *held_out]
    if folds:
        by_fold = np.array_split(np.concatenate(parts[:2]), folds)
        parts[1] = by_fold.pop(fold)
        parts[0] = np.concatenate(by_fold)

    has_too_few = sum(map(len, parts[:2])) < folds if folds else not len(rest)
    if has_too_few:
        warn_of_too_few()
        return draw(np.arange(size), fractions, seed, folds, fold)
    if len(sizes) < size:
        notice(
            f"{size - len(sizes):,} of {size:,} samples are copies of others. Equal samples share a split.", once=True
        )
    return [np.flatnonzero(np.isin(groups, part)) for part in parts]


def warn_of_too_few() -> None:
    notice(
        "Warning: too few samples differ to keep the splits apart. The scores tell nothing about new data.", once=True
    )


def _last_groups(sizes: np.ndarray, count: int) -> np.ndarray:
    """Which groups to take from the end for `count` rows. A larger one is left to train on, if the others suffice."""
    rising = np.sort(sizes)
    needed = rising[: np.searchsorted(rising.cumsum(), count) + 1]
    fits = sizes <= needed.max(initial=count)
    rows_from_here = (sizes * fits)[::-1].cumsum()[::-1]
    return fits & (rows_from_here - sizes < count)


def without_copies(rows: Mapping[str, np.ndarray], is_trained_on: np.ndarray) -> dict[str, np.ndarray]:
    """Given splits, less the rows of "val" and "test" that are copies of training samples. A notice counts those."""
    kept = dict(rows)
    for name in ("val", "test"):
        count = is_trained_on[rows[name]].sum() if name in rows else 0
        if not count:
            continue
        if name == "val" and count == len(rows[name]):  # as on purpose, to see whether a model can learn at all
            notice("Warning: every validation sample is also trained on. Its scores tell nothing about new data.")
            continue
        notice(f"Not scored: {count:,} of {len(rows[name]):,} {name} samples, which are copies of training samples.")
        kept[name] = rows[name][~is_trained_on[rows[name]]]
    return kept


def as_text(parts: Sequence[np.ndarray], size: int) -> str:
    """For a checkpoint: a digit for each row, which is the number of its part, or 9 if it is in none."""
    digits = np.full(size, ord("9"), dtype=np.uint8)
    for number, rows in enumerate(parts):
        digits[rows] = ord("0") + number
    return digits.tobytes().decode()


def from_text(text: str, count: int) -> list[np.ndarray]:
    digits = np.frombuffer(text.encode(), dtype=np.uint8)
    return [np.flatnonzero(digits == ord("0") + number) for number in range(count)]
