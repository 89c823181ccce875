"""Decides what each column is, fits it on the training rows, and encodes it for the model."""

import calendar
import re
import unicodedata
from collections import Counter
from difflib import get_close_matches
from typing import Any

import numpy as np
import pandas as pd

from lockstep import UsageError, notice
from lockstep_examples.data.table_cells import NO_NUMBER, Cells, plain_label
from lockstep_examples.data.table_layout import NUMBER, plain_name

# Stored in checkpoints: {"kind": "number", "mean", "std"}, or {"kind": "category", "values"}.
# A target of classes has their "names".
Column = dict[str, Any]

MAX_CATEGORIES = 10_000
MAX_CLASSES = 1000
MAX_STRAY_WORDS = 20  # more different words than this, in over a tenth of the cells, are codes such as "A/5 211"
ID_NAME = re.compile(r"(.*[ _.-])?(id|index|idx|key|no\.?|nr\.?)|id[ _].*|#|unnamed: \d+")
FEW_CELLS, MANY_UNITS = 12, 5  # so few different cells (4WD, FWD), or so many endings (12A to 30F), are codes
_YEAR, _MONTH, _MONTH_NAME = "(19|20)[0-9]{2}", "(0[1-9]|1[0-2])", "|".join(calendar.month_abbr[1:])
DATE = re.compile(
    r"([0-9]{4}[-/.][0-9]{1,2}[-/.][0-9]{1,2}|[0-9]{1,2}[-/.][0-9]{1,2}[-/.]([0-9]{2}){1,2})([ T].*)?"
    rf"|{_YEAR}[-/]{_MONTH}|{_MONTH}/{_YEAR}"
    rf"|[0-9]{{1,2}}\.?[ -][^0-9]{{3,16}}[ -]{_YEAR}"  # 3. März 2024, in any language
)


def require(cells: Cells, name: str, reason: str) -> None:
    if name not in cells.sheet.columns:
        present = list(cells.sheet.columns)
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
    filled, stored = cells.is_filled(name), cells.sheet.types.get(name)
    if not filled.any():
        return "empty"
    if stored in ("category", "dates", "an id"):
        return stored
    amounts = cells.amounts(name)
    numeric = (amounts.is_number & ~amounts.has_letters)[filled] & (stored != "text")
    if not numeric.all():
        text = cells.sheet.columns[name].filter(filled)
        if _are_dates(set(text[:200].to_pylist())):
            return "dates"
        if amounts.has_letters.any() and _are_measurements(cells, name, filled):
            numeric = amounts.is_number[filled]
    if numeric.all():
        return "an id" if _is_id(name, cells.numbers(name)) else "number"
    words = len(text.filter(~numeric).unique())
    is_codes = words > MAX_STRAY_WORDS and numeric.mean() < 0.9
    if not is_codes and (numeric.mean() >= 0.5 or len(text.filter(numeric).unique()) > words):
        return "number"  # so that reading it stops at the stray word
    if words > 10 * MAX_CATEGORIES or len(set(cells.labels(name))) > min(len(text) / 2, MAX_CATEGORIES):
        return "free text or an id"
    return "category"


def _are_dates(sample: set[str]) -> bool:
    def is_spelt_out(cell: str) -> bool:  # the parser alone would also take "may", "5 minutes" and "1234" for dates
        has_parts = re.search(_MONTH_NAME, cell, re.IGNORECASE) and re.search("[0-9]", cell)
        return bool(has_parts) and pd.notna(pd.to_datetime(cell, format="mixed", errors="coerce", utc=True))

    return sum(bool(DATE.fullmatch(cell)) or is_spelt_out(cell) for cell in sample) > 0.9 * len(sample)


def _are_measurements(cells: Cells, name: str, filled: np.ndarray) -> bool:
    """Whether the letters beside the numbers are units, and not part of a code."""
    amounts = cells.amounts(name)
    has_unit = amounts.units != ""
    units = list(dict.fromkeys(amounts.units[has_unit]))
    if 2 * has_unit.sum() < filled.sum():
        return False
    if len(units) == 1 and amounts.is_number[filled].all():
        return True
    if len(cells.sheet.columns[name].filter(has_unit).unique()) > FEW_CELLS and len(units) < MANY_UNITS:
        return True  # so that reading them stops at the stray word or the second unit
    if len(units) > 1 and has_unit[filled].mean() > 0.9:
        notice(f"Column '{name}' counts as text: its numbers have several units or endings ({', '.join(units[:8])}).")
    return False


def is_id_name(name: str) -> bool:
    """For a column that is no feature anyway, so "customerid" counts, at the price of "paid"."""
    return bool(ID_NAME.fullmatch(name)) or name.endswith("id")


def _is_id(name: str, values: np.ndarray) -> bool:
    values = values[~np.isnan(values)]
    if not len(values) or not (values == values.round()).all() or len(np.unique(values)) < 0.9 * len(values):
        return False
    counts_rows = values.min() in (0, 1) and np.array_equal(np.sort(values), values.min() + np.arange(len(values)))
    return counts_rows or bool(ID_NAME.fullmatch(name))


def fit(cells: Cells, name: str, kind: str, rows: np.ndarray) -> Column | None:
    """Learn a column's encoding from `rows`. Return None if they all hold the same."""
    if kind == "category":
        counts = Counter(cells.labels(name)[rows])
        commonest = sorted(counts, key=lambda label: (-counts[label], label))[:MAX_CATEGORIES]
        return {"kind": kind, "values": sorted(commonest)} if len(counts) > 1 else None
    values = cells.numbers(name)[rows]
    values = values[~np.isnan(values)]
    if not len(values) or values.min() == values.max():
        return None
    return {"kind": kind, "mean": float(values.mean()), "std": float(values.std())}


def _composed(text: str) -> str:
    """An accent is the same letter whether it is stored as one character or, as macOS does, as two."""
    return unicodedata.normalize("NFC", text)


def fit_classes(cells: Cells, name: str) -> list[str]:
    """As they are written. From all rows, so that a rare class has a place in the metrics whichever split it is in."""
    texts, rows = cells.distinct(name)
    names = list({_composed(text): text for text in texts if plain_name(text) not in cells.no_value}.values())
    words = [text for text in names if plain_name(text) not in NO_NUMBER]
    if len(words) > 1 and all(map(NUMBER.fullmatch, words)):  # NA among 0 and 1 is a gap, and among EU and AS a class
        names = words
    if not 2 <= len(names) <= min(MAX_CLASSES, max(2, len(rows) / 2)):
        if len(names) < 2:
            raise UsageError(f"'{name}' is the same in every training row. Choose another data.target.")
        raise UsageError(
            f"The target '{name}' has {len(names):,} different values, and classes may be at most "
            f"{MAX_CLASSES:,}, or half the rows. Choose another data.target, or use experiment=regression."
        )
    for text in sorted(set(names) - set(words)):
        notice(f"{text!r} is a class. If it stands for no value, add \"data.missing=['{text}']\".")
    spellings = Counter(map(plain_label, names))
    if alike := [text for text in names if spellings[plain_label(text)] > 1]:
        notice(f"These are different classes: {', '.join(map(repr, alike[:6]))}. If they are one, spell them alike.")
    return sorted(names, key=lambda text: (len(text) if text.isdecimal() else np.inf, plain_name(text), text))


def class_numbers(cells: Cells, name: str, classes: list[str]) -> np.ndarray:
    """Each row's class, counted from 0, or -1 if it has none. Another spelling will do if only one class has it."""
    texts, rows = cells.distinct(name)
    spellings = Counter(map(plain_label, classes))
    exact = {_composed(text): at for at, text in enumerate(classes)}
    alike = {plain_label(text): at for text, at in exact.items() if spellings[plain_label(text)] == 1}
    found = []
    for at, text in enumerate(texts):
        number = -1 if plain_name(text) in cells.no_value else exact.get(_composed(text), alike.get(plain_label(text)))
        if number is None and plain_name(text) not in NO_NUMBER:
            raise UsageError(
                f"Line {cells.sheet.lines[(rows == at).argmax()]} has the class {text[:40]!r}, which the model was not "
                f"trained on. Correct it, or leave its rows out of the metrics with \"data.missing=['{text[:40]}']\"."
            )
        found.append(-1 if number is None else number)
    return np.array(found, dtype=np.int64)[rows]


def encode(cells: Cells, columns: dict[str, Column]) -> tuple[np.ndarray, np.ndarray]:
    """Return standardised numbers, where 0 fills a gap, and category codes, where 0 is one not seen in training."""
    numeric = [name for name in columns if columns[name]["kind"] == "number"]
    categorical = [name for name in columns if columns[name]["kind"] == "category"]
    # A linear layer needs an input, so a table of categories alone gets one column of zeros.
    numbers = np.zeros((len(cells.sheet.lines), max(len(numeric), 1)), dtype=np.float32)
    codes = np.zeros((len(cells.sheet.lines), len(categorical)), dtype=np.int32)
    for position, name in enumerate(numeric):
        numbers[:, position] = np.nan_to_num((cells.numbers(name) - columns[name]["mean"]) / columns[name]["std"])
    first_code = 1
    for position, name in enumerate(categorical):
        known = {label: code for code, label in enumerate(columns[name]["values"], first_code)}
        codes[:, position] = [known.get(label, 0) for label in cells.labels(name)]
        first_code += len(known)
    return numbers, codes


def describe(cells: Cells, name: str, column: Column) -> str:
    if "names" in column:
        return _listed(column["names"], "classes")
    if column["kind"] == "number":
        unit = f" in {cells.unit_of[name]}" if name in cells.unit_of else ""
        missing = int(np.isnan(cells.numbers(name)).sum())
        text = f"number{unit}, mean {column['mean']:.6g}, standard deviation {column['std']:.4g}"
    else:
        counts, known = Counter(cells.labels(name)), {*column["values"], ""}
        missing, text = counts[""], _listed([value for value in column["values"] if value], "categories")
        if unseen := sum(count for label, count in counts.items() if label not in known):
            text += f"; {unseen:,} not seen in training"
    return f"{text}; {missing:,} missing" if missing else text


def _listed(values: list[str], noun: str) -> str:
    return f"{len(values):,} {noun}: {', '.join(value[:20] for value in values[:4])}{', …' if values[4:] else ''}"
