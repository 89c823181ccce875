"""Guesses what a column holds: numbers, categories, or something that a model cannot use."""

import calendar
import re

import numpy as np
import pandas as pd

from lockstep import notice
from lockstep_data.tables.cells import Cells

MAX_CATEGORIES = 10_000
MAX_STRAY_WORDS = 20  # more different words than this, in over a tenth of the cells, are codes such as "A/5 211"
FEW_CELLS = 12  # so few different cells, such as 4WD and FWD, are codes and not measurements
MANY_UNITS = 5  # and so are numbers with so many endings, such as 12A to 30F

ID_NAME = re.compile(r"(.*[ _.-])?(id|index|idx|key|no\.?|nr\.?)|id[ _].*|#|unnamed: \d+")
_YEAR = "(19|20)[0-9]{2}"
_MONTH = "(0[1-9]|1[0-2])"
_MONTH_NAME = "|".join(calendar.month_abbr[1:])
DATE = re.compile(
    r"([0-9]{4}[-/.][0-9]{1,2}[-/.][0-9]{1,2}|[0-9]{1,2}[-/.][0-9]{1,2}[-/.]([0-9]{2}){1,2})([ T].*)?"
    rf"|{_YEAR}[-/]{_MONTH}|{_MONTH}/{_YEAR}"
    rf"|[0-9]{{1,2}}\.?[ -][^0-9]{{3,16}}[ -]{_YEAR}"  # 3. März 2024, in any language
)


def guess_kind(cells: Cells, name: str) -> str:
    """Return "number" or "category", or else why the column is of no use, in the words of the report."""
    filled = cells.is_filled(name)
    stored_type = cells.sheet.types.get(name)
    if not filled.any():
        return "empty"
    if stored_type in ("category", "dates", "an id"):
        return stored_type

    amounts = cells.amounts(name)
    is_numeric = (amounts.is_number & ~amounts.has_letters)[filled] & (stored_type != "text")
    if is_numeric.all():
        return _number_or_id(cells, name)
    text = cells.sheet.columns[name].filter(filled)
    if _are_dates(set(text[:200].to_pylist())):
        return "dates"
    if amounts.has_letters.any() and _are_measurements(cells, name, filled):
        is_numeric = amounts.is_number[filled]
        if is_numeric.all():
            return _number_or_id(cells, name)

    words = len(text.filter(~is_numeric).unique())
    are_codes = words > MAX_STRAY_WORDS and is_numeric.mean() < 0.9
    if not are_codes and (is_numeric.mean() >= 0.5 or len(text.filter(is_numeric).unique()) > words):
        return "number"  # so that reading it stops at the stray word
    # The first test spares a column of free text the making of its labels.
    if words > 10 * MAX_CATEGORIES or len(set(cells.labels(name))) > min(len(text) / 2, MAX_CATEGORIES):
        return "free text or an id"
    return "category"


def is_id_name(name: str) -> bool:
    """Whether a column that is no feature is named like an id. "customerid" counts, at the price of "paid"."""
    return bool(ID_NAME.fullmatch(name)) or name.endswith("id")


def _number_or_id(cells: Cells, name: str) -> str:
    """An id is whole numbers, nearly all different, which count the rows or stand under an id's name."""
    values = cells.numbers(name)
    values = values[~np.isnan(values)]
    if not len(values) or not (values == values.round()).all() or len(np.unique(values)) < 0.9 * len(values):
        return "number"
    counts_rows = values.min() in (0, 1) and np.array_equal(np.sort(values), values.min() + np.arange(len(values)))
    if counts_rows or ID_NAME.fullmatch(name):
        return "an id"
    return "number"


def _are_dates(sample: set[str]) -> bool:
    return sum(map(_is_date, sample)) > 0.9 * len(sample)


def _is_date(cell: str) -> bool:
    if DATE.fullmatch(cell):
        return True
    # The parser alone would also take "may", "5 minutes" and "1234" for dates.
    if not re.search(_MONTH_NAME, cell, re.IGNORECASE) or not re.search("[0-9]", cell):
        return False
    return pd.notna(pd.to_datetime(cell, format="mixed", errors="coerce", utc=True))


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
