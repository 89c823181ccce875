"""Decides what each column is, fits it on the training rows, and encodes it for the model."""

import calendar
import re
from difflib import get_close_matches
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lockstep import UsageError, notice
from lockstep_examples.data.table_cells import SAMPLE, Cells, is_number
from lockstep_examples.data.table_units import units, without_units

# Stored in checkpoints: {"kind": "number", "mean", "std"}, or {"kind": "category", "values"}.
# A target of classes is a category that also has the "names" as they were written.
Column = dict[str, Any]

MAX_CATEGORIES = 10_000
MAX_CLASSES = 1000
MAX_STRAY_WORDS = 20  # more different words than this, in over a tenth of the cells, are codes such as "A/5 211"
ID_NAME = re.compile(r"(.*[ _.-])?(id|index|idx|key|no\.?|nr\.?)|id[ _].*|#|unnamed: \d+|__index_level_\d+__")
FEW_CELLS, MANY_UNITS = 12, 5  # so few different cells (4WD, FWD), or so many endings (12A to 30F), are codes
_YEAR, _MONTH = "(19|20)[0-9]{2}", "(0[1-9]|1[0-2])"
DATE = "|".join(
    (
        r"([0-9]{4}[-/.][0-9]{1,2}[-/.][0-9]{1,2}|[0-9]{1,2}[-/.][0-9]{1,2}[-/.]([0-9]{2}){1,2})([ T].*)?",
        rf"{_YEAR}[-/]{_MONTH}|{_MONTH}/{_YEAR}",
        rf"[0-9]{{1,2}}\.?[ -][^0-9]{{3,16}}[ -]{_YEAR}",  # 3. März 2024, in any language
    )
)
SERIAL_DATES = np.arange(36_526, 49_310)  # 2000 to 2034, as a spreadsheet counts days
MONTH_NAME = "|".join(calendar.month_abbr[1:])


def require(cells: Cells, name: str, reason: str) -> None:
    present = list(cells.table)
    if name not in present:
        close = get_close_matches(name, present, n=1)
        listed = ", ".join(repr(other[:40]) for other in present[:30]) + (", …" if len(present) > 30 else "")
        advice = (
            f"Is it '{close[0]}'?"
            if close
            else "It needs a header, and commas, semicolons, tabs, | or spaces between cells."
        )
        raise UsageError(f"The table has no column '{name}', which {reason}. Its columns are {listed}. {advice}")


def guess_kind(cells: Cells, name: str) -> str:
    """Return "number" or "category", or else why the column is of no use."""
    text = cells.filled(name)
    if text.empty:
        return "empty"
    sample = text.sample(SAMPLE, random_state=0) if len(text) > SAMPLE else text
    numeric = is_number(sample)
    if not numeric.all() and _are_dates(sample.head(200)):
        return "dates"
    if not numeric.all() and _are_measurements(name, sample):
        numeric = is_number(without_units(sample))
    if numeric.all():
        return "an id" if _is_id(name, cells.numbers(name)) else "number"
    words = sample[~numeric].nunique()
    is_codes = words > MAX_STRAY_WORDS and numeric.mean() < 0.9
    if not is_codes and (numeric.mean() >= 0.5 or sample[numeric].nunique() > words):
        return "number"  # so that reading it stops at the stray word
    if text.nunique() > 10 * MAX_CATEGORIES or cells.labels(name).nunique() > min(len(text) / 2, MAX_CATEGORIES):
        return "free text or an id"
    return "category"


def _are_dates(sample: pd.Series) -> bool:
    # The parser alone would also take "may", "5 minutes" and "1234" for dates.
    spelt = sample.where(sample.str.contains(MONTH_NAME, case=False) & sample.str.contains("[0-9]"))
    parsed = pd.to_datetime(spelt, format="mixed", errors="coerce", utc=True)
    return (sample.str.fullmatch(f"({DATE})") | parsed.notna()).mean() > 0.9


def _are_measurements(name: str, sample: pd.Series) -> bool:
    """Whether the letters beside the numbers are units, and not part of a code."""
    found = units(sample)
    named = found[found != ""].unique()
    if len(named) == 1 and is_number(without_units(sample)).all():
        return True
    if sample[found != ""].nunique() > FEW_CELLS and len(named) < MANY_UNITS:
        return True  # so that reading them stops at the stray word or the second unit
    if len(named) > 1 and (found != "").mean() > 0.9:
        notice(f"Column '{name}' counts as text: its numbers have several units or endings ({', '.join(named[:8])}).")
    return False


def is_id_name(name: str) -> bool:
    """For a column that is no feature anyway, so "customerid" counts, at the price of "paid"."""
    return bool(ID_NAME.fullmatch(name)) or name.endswith("id")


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


def fit_classes(cells: Cells, name: str) -> Column:
    """From all rows, so that a rare class has a place in the metrics whichever split it falls into."""
    labels = cells.labels(name, keep=["none"])  # a usual name for the class without a finding
    first = (~labels.duplicated() & (labels != "")).to_numpy()
    written = dict(zip(labels[first], cells.table[name][first], strict=True))
    if len(written) > min(MAX_CLASSES, max(2, (labels != "").sum() / 2)):
        raise UsageError(
            f"The target '{name}' has {len(written):,} different values, and classes may be at most "
            f"{MAX_CLASSES:,}, or half the rows. Choose another data.target, or use experiment=regression."
        )
    values = sorted(written, key=lambda value: (len(value) if value.isdecimal() else np.inf, value))  # 9 before 10
    return {"kind": "category", "values": values, "names": [v if v.isdecimal() else written[v] for v in values]}


def class_numbers(cells: Cells, name: str, column: Column) -> np.ndarray:
    """Each row's class, counted from 0, or -1 if it has none."""
    labels = cells.labels(name, keep=column["values"])
    found = pd.Index(column["values"], dtype="str").get_indexer(labels)
    if len(unknown := cells.table[name][(found < 0) & (labels != "").to_numpy()]):
        raise UsageError(
            f"Line {unknown.index[0]} has the class {unknown.iloc[0][:40]!r}, which the model was not trained on. "
            f"Correct it, or leave its rows out of the metrics with \"data.missing=['{unknown.iloc[0][:40]}']\"."
        )
    return found.astype(np.int64)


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
        unit = f" in {cells.unit_of[name]}" if name in cells.unit_of else ""
        values = cells.numbers(name)
        missing, sample = np.isnan(values).sum(), values[~np.isnan(values)][:100]
        text = f"number{unit}, mean {column['mean']:.6g}, standard deviation {column['std']:.4g}"
        if not unit and column["std"] < 1500 and len(sample) and np.isin(sample, SERIAL_DATES).all():
            text += "; if these are a spreadsheet's dates, name the column in data.ignore"
    else:
        labels = cells.labels(name, column["values"])
        missing = (labels == "").sum()
        shown = [value[:20] for value in column["values"] if value]
        text = f"{len(shown):,} categories: {', '.join(shown[:4])}{', …' if len(shown) > 4 else ''}"
        if unseen := (~labels.isin([*column["values"], ""])).sum():
            text += f"; {unseen:,} not seen in training"
    return f"{text}; {missing:,} missing" if missing else text
