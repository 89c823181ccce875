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

__all__ = [
    "FEWEST",
    "as_text",
    "copy_groups",
    "draw",
    "equal_by_chance",
    "from_text",
    "warn_of_too_few",
    "without_copies",
]

FEWEST = 3
"""The fewest different samples that can fill the splits, one each. With fewer, copies are not kept together."""

_COMMON = 5  # a row that chance alone would give this often is no copy


def equal_by_chance(keys: np.ndarray, columns: Iterable[np.ndarray]) -> np.ndarray:
    """Return a mask of the repeated rows that would be common even if the columns were independent.

    `keys` has a key for each row, and each of `columns` has a value for each row.
    """
    rows = np.flatnonzero(_occurrences(keys) > 1)
    expected = np.full(len(rows), float(len(keys)))  # how often chance would give each row's values so far
    for column in columns:
        if not len(rows):
            break
        expected *= _occurrences(column)[rows] / len(keys)
        is_common = expected >= _COMMON
        rows = rows[is_common]
        expected = expected[is_common]
    return np.isin(np.arange(len(keys)), rows)


def _occurrences(values: np.ndarray) -> np.ndarray:
    """Return how often each item's value occurs in the array."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return counts[inverse]


def copy_groups(keys: np.ndarray, by_chance: np.ndarray | None = None) -> np.ndarray:
    """Return the number of each row's group of copies. Groups are counted from 0, in the order of their first rows.

    A row in the mask `by_chance`, from `equal_by_chance`, is a group of its own.
    """
    _, first_rows, inverse = np.unique(keys, return_index=True, return_inverse=True)
    first_in_group = first_rows[inverse]
    if by_chance is not None:
        first_in_group = np.where(by_chance, np.arange(len(keys)), first_in_group)
    _, groups = np.unique(first_in_group, return_inverse=True)
    return groups


def draw(groups: np.ndarray, fractions: Sequence[float], seed: int, folds: int | None, fold: int) -> list[np.ndarray]:
    """Return sorted row numbers: first the rest, then a part for each fraction.

    `groups` has each row's group, as from `copy_groups`. With `folds`, fold number `fold` is the second part.
    """
    size = len(groups)
    counts = _held_out_counts(size, fractions, folds)
    group_sizes = np.bincount(groups)
    parts = _draw_groups(group_sizes, counts, seed)
    if folds:
        pool = np.concatenate(parts[:2])
        has_too_few = len(pool) < folds
        by_fold = np.array_split(pool, folds)
        parts[1] = by_fold.pop(fold)
        parts[0] = np.concatenate(by_fold)
    else:
        has_too_few = not len(parts[0])

    if has_too_few:
        warn_of_too_few()
        return draw(np.arange(size), fractions, seed, folds, fold)
    copies = size - len(group_sizes)
    if copies > 0:
        notice(f"{copies:,} of {size:,} samples are copies of others. Equal samples share a split.", once=True)
    return [np.flatnonzero(np.isin(groups, part)) for part in parts]


def _held_out_counts(size: int, fractions: Sequence[float], folds: int | None) -> list[int]:
    """Return the number of rows for each fraction. Refuse fractions that leave too few others."""
    counts = [max(1, round(size * fraction)) if fraction else 0 for fraction in fractions]
    if min(fractions) < 0 or sum(counts) >= size:
        raise UsageError(
            f"Holding out {' and '.join(map(str, fractions))} of {size} samples leaves none to train on. "
            "Use more data, or smaller fractions between 0 and 1."
        )
    in_folds = size - sum(counts[1:])
    if folds and in_folds < folds:
        raise UsageError(f"{in_folds} samples are too few for data.folds={folds}. Use fewer folds.")
    return counts


def _draw_groups(group_sizes: np.ndarray, counts: Sequence[int], seed: int) -> list[np.ndarray]:
    """Return group numbers: first the rest, then a part with about that many rows for each count."""
    rest = torch.randperm(len(group_sizes), generator=torch.Generator().manual_seed(seed)).numpy()
    held_out: list[np.ndarray] = []
    for count in reversed(counts):  # the test split first, so that it does not depend on the validation's size
        is_taken = _last_groups(group_sizes[rest], count)
        held_out.insert(0, rest[is_taken])
        rest = rest[~is_taken]
    return [rest, *held_out]


def _last_groups(sizes: np.ndarray, count: int) -> np.ndarray:
    """Return a mask of the groups to take from the end for `count` rows.

    A group of more than `count` rows is left to train on, if the smaller ones suffice.
    """
    ascending = np.sort(sizes)
    smallest_that_suffice = ascending[: np.searchsorted(ascending.cumsum(), count) + 1]
    fits = sizes <= smallest_that_suffice.max(initial=count)
    fitting_rows = np.where(fits, sizes, 0)
    rows_after = fitting_rows.sum() - fitting_rows.cumsum()
    return fits & (rows_after < count)


def warn_of_too_few() -> None:
    """Tell the user that copies of a sample are in several splits, since too few samples differ."""
    notice(
        "Warning: too few samples differ to keep the splits apart. The scores tell nothing about new data.", once=True
    )


def without_copies(rows: Mapping[str, np.ndarray], is_trained_on: np.ndarray) -> dict[str, np.ndarray]:
    """Return each split's `rows`, without those of "val" and "test" that are copies of training samples.

    `is_trained_on` is a mask over all rows. A notice counts the rows that are left out.
    """
    kept = dict(rows)
    for name in ("val", "test"):
        if name not in rows:
            continue
        is_copy = is_trained_on[rows[name]]
        count = is_copy.sum()
        if not count:
            continue
        if name == "val" and is_copy.all():  # taken to be on purpose, to see whether a model can learn at all
            notice("Warning: every validation sample is also trained on. Its scores tell nothing about new data.")
            continue
        notice(f"Not scored: {count:,} of {len(rows[name]):,} {name} samples, which are copies of training samples.")
        kept[name] = rows[name][~is_copy]
    return kept


def as_text(parts: Sequence[np.ndarray], size: int) -> str:
    """Encode a split for a checkpoint: a digit for each row, which is the number of its part, or 9 if it is in none."""
    digits = np.full(size, ord("9"), dtype=np.uint8)
    for number, rows in enumerate(parts):
        digits[rows] = ord("0") + number
    return digits.tobytes().decode()


def from_text(text: str, count: int) -> list[np.ndarray]:
    """Return the rows of the first `count` parts in a text from `as_text`."""
    digits = np.frombuffer(text.encode(), dtype=np.uint8)
    return [np.flatnonzero(digits == ord("0") + number) for number in range(count)]
