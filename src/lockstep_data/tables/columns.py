"""Fits a column's encoding on the training rows, and encodes the columns for a model."""

from collections import Counter
from typing import TypedDict

import numpy as np

from lockstep_data.tables.cells import Cells
from lockstep_data.tables.kinds import MAX_CATEGORIES


class Column(TypedDict, total=False):
    """A column's encoding, as a checkpoint stores it."""

    kind: str  # "number" or "category"
    mean: float  # of numbers
    std: float
    values: list[str]  # of a feature's categories
    names: list[str]  # of a target's classes


def fit_numbers(cells: Cells, name: str, rows: np.ndarray) -> Column | None:
    """Return the mean and the standard deviation of `rows`, or None if they all hold the same."""
    values = cells.numbers(name)[rows]
    values = values[~np.isnan(values)]
    if not len(values) or values.min() == values.max():
        return None
    return {"kind": "number", "mean": float(values.mean()), "std": float(values.std())}


def fit_categories(cells: Cells, name: str, rows: np.ndarray) -> Column | None:
    """Return the most common labels of `rows`, or None if they all hold the same."""
    counts = Counter(cells.labels(name)[rows])
    if len(counts) < 2:
        return None
    commonest = sorted(counts, key=lambda label: (-counts[label], label))[:MAX_CATEGORIES]
    return {"kind": "category", "values": sorted(commonest)}


def encode(cells: Cells, columns: dict[str, Column]) -> tuple[np.ndarray, np.ndarray]:
    """Return standardised numbers, where 0 fills a gap, and category codes, where 0 is one not seen in training."""
    numeric = {name: column for name, column in columns.items() if column["kind"] == "number"}
    categorical = {name: column for name, column in columns.items() if column["kind"] == "category"}

    # A linear layer needs an input, so a table of categories alone gets one column of zeros.
    numbers = np.zeros((cells.sheet.row_count, max(len(numeric), 1)), dtype=np.float32)
    for position, (name, column) in enumerate(numeric.items()):
        numbers[:, position] = np.nan_to_num((cells.numbers(name) - column["mean"]) / column["std"])

    # The codes run on from column to column, so that one embedding serves them all.
    codes = np.zeros((cells.sheet.row_count, len(categorical)), dtype=np.int32)
    first_code = 1
    for position, (name, column) in enumerate(categorical.items()):
        known = {label: code for code, label in enumerate(column["values"], first_code)}
        codes[:, position] = [known.get(label, 0) for label in cells.labels(name)]
        first_code += len(known)
    return numbers, codes
