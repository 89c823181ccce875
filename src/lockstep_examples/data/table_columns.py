"""Decides what each column is, fits it on the training rows, and encodes it for the model."""

import re
from difflib import get_close_matches
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lockstep import UsageError
from lockstep_examples.data.table_cells import SAMPLE, Cells, is_number

# Stored in checkpoints: {"kind": "number", "mean", "std"}, or {"kind": "category", "values"}.
Column = dict[str, Any]

MAX_CATEGORIES = 10_000
MAX_STRAY_WORDS = 20  # more different words than this, in over a tenth of the cells, are codes such as "A/5 211"
ID_NAME = re.compile(r"(.*[ _.-])?(id|index|idx|key|no\.?|nr\.?)|id[ _].*|#|unnamed: \d+|__index_level_\d+__")
DATE = r"([0-9]{4}[-/.][0-9]{1,2}[-/.][0-9]{1,2}|[0-9]{1,2}[-/.][0-9]{1,2}[-/.]([0-9]{2}){1,2})([ T].*)?"


def require(cells: Cells, name: str, reason: str) -> None:
    present = list(cells.table)
    if name not in present:
        close = get_close_matches(name, present, n=1)
        listed = ", ".join(repr(other[:40]) for other in present[:30]) + (", …" if len(present) > 30 else "")
        advice = (
            f"Is it '{close[0]}'?" if close else "It needs a header, and commas, semicolons, tabs or | between cells."
        )
        raise UsageError(f"The table has no column '{name}', which {reason}. Its columns are {listed}. {advice}")


def guess_kind(cells: Cells, name: str) -> str:
    """Return "number" or "category", or else why the column is of no use."""
    text = cells.filled(name)
    if text.empty:
        return "empty"
    sample = text.sample(SAMPLE, random_state=0) if len(text) > SAMPLE else text
    numeric = is_number(sample)
    if numeric.all():
        return "an id" if _is_id(name, cells.numbers(name)) else "number"
    words = sample[~numeric].nunique()
    is_codes = words > MAX_STRAY_WORDS and numeric.mean() < 0.9
    if not is_codes and (numeric.mean() >= 0.5 or sample[numeric].nunique() > words):
        return "number"  # so that reading it stops at the stray word
    if sample.str.fullmatch(DATE).mean() > 0.9:
        return "dates"
    if text.nunique() > 10 * MAX_CATEGORIES or cells.labels(name).nunique() > min(len(text) / 2, MAX_CATEGORIES):
        return "free text or an id"
    return "category"


def _is_id(name: str, values: np.ndarray) -> bool:
    values = values[~np.isnan(values)]
    if not (values == values.round()).all() or len(pd.unique(values)) < 0.9 * len(values):
        return False
    counts_rows = values.min() in (0, 1) and np.array_equal(np.sort(values), values.min() + np.arange(len(values)))
    return counts_rows or bool(ID_NAME.fullmatch(name))


def fit(cells: Cells, name: str, kind: str, rows: np.ndarray) -> Column | None:
    """Learn a column's encoding from `rows`. Return None if they all hold the same."""
    if kind == "category":
        counts = cells.labels(name).iloc[rows].value_counts().sort_index()
        return {"kind": kind, "values": sorted(counts.nlargest(MAX_CATEGORIES).index)} if len(counts) > 1 else None
    values = pd.Series(cells.numbers(name)[rows]).dropna()
    if values.empty or values.min() == values.max():
        return None
    return {"kind": kind, "mean": float(values.mean()), "std": float(values.std(ddof=0))}


def encode(cells: Cells, columns: dict[str, Column]) -> tuple[Tensor, Tensor]:
    """Return standardised numbers, where 0 fills a gap, and category codes, where 0 is one not seen in training."""
    numeric = [name for name in columns if columns[name]["kind"] == "number"]
    categorical = [name for name in columns if columns[name]["kind"] == "category"]
    # A linear layer needs an input, so a table of categories alone gets one column of zeros.
    numbers = np.zeros((len(cells.table), max(len(numeric), 1)), dtype=np.float32)
    codes = np.zeros((len(cells.table), len(categorical)), dtype=np.int32)
    for position, name in enumerate(numeric):
        numbers[:, position] = np.nan_to_num((cells.numbers(name) - columns[name]["mean"]) / columns[name]["std"])
    first_code = 1
    for position, name in enumerate(categorical):
        found = pd.Index(columns[name]["values"]).get_indexer(cells.labels(name))
        codes[:, position] = np.where(found < 0, 0, found + first_code)
        first_code += len(columns[name]["values"])
    return torch.from_numpy(numbers), torch.from_numpy(codes)


def describe(cells: Cells, name: str, column: Column) -> str:
    if column["kind"] == "number":
        text = f"number, mean {column['mean']:.6g}, standard deviation {column['std']:.4g}"
    else:
        labels = cells.labels(name)
        shown = [value[:20] for value in column["values"] if value]
        text = f"{len(shown):,} categories: {', '.join(shown[:4])}{', …' if len(shown) > 4 else ''}"
        if unseen := (~labels.isin([*column["values"], ""])).sum():
            text += f"; {unseen:,} not seen in training"
    missing = len(cells.table) - len(cells.filled(name))
    return f"{text}; {missing:,} missing" if missing else text
