"""Separates numbers from their units, as in 23.4 kmpl, 800 sq. ft., 3 m² and USD 12."""

import re
import unicodedata

import pandas as pd

_SIGNS = "$€£¥₹"
_CURRENCY_CODE = r"(?:USD|EUR|GBP|CHF|INR|JPY|Rs\.?)"
_DIGITS = "[0-9][0-9.,'’ \u00a0\u202f\u2009]*(?:[eE][+-]?[0-9]+)?"
_WORDS = r"(?:[^\W\d_]|°)(?:[^\W\d_]|[/.]){0,11}(?:[23]|100 ?km| [^\W\d_]{1,6}\.?)?"
_AMOUNT = re.compile(rf"[-+−–(']*([{_SIGNS}]|{_CURRENCY_CODE})? *[-+−–(.,]*#\)? *([{_SIGNS}]|{_WORDS})?[)-]?")
_ORDINALS_AND_HOURS = ("st", "nd", "rd", "th", "am", "pm")
MULTIPLES = ("k", "m", "b", "mn", "bn", "thousand", "million", "billion", "lakh", "lac", "cr", "crore")


def is_dressed(text: pd.Series) -> pd.Series:
    """Which cells hold more than a bare number. The others need no closer look."""
    return text.str.contains("[^0-9.,+-]")


def units(text: pd.Series) -> pd.Series:
    """The unit of each cell, in one spelling, or "" if the cell is not a number with a unit."""
    dressed = text[is_dressed(text)]
    # With # for the number, even a large column has few different cells.
    codes, shapes = pd.factorize(dressed.str.replace(_DIGITS, "#", n=1, regex=True))
    found = pd.Series([_unit(shape) for shape in shapes], dtype="str").take(codes).set_axis(dressed.index)
    return found.reindex(text.index, fill_value="")


def without_units(text: pd.Series) -> pd.Series:
    """Unchanged unless most cells have a unit, since a single 12x among numbers is a slip."""
    sample = text.iloc[:: 1 + len(text) // 1000]
    if not is_dressed(sample).any() or (units(sample) != "").mean() < 0.5:
        return text
    bare = text.str.replace(rf"({_DIGITS}[)-]?).*", r"\1", regex=True).str.replace(
        f"{_CURRENCY_CODE} *", "", regex=True
    )
    # A currency sign is part of a spreadsheet's number format, and goes when the number is parsed.
    return text.where(units(text).isin(["", *_SIGNS]), bare.str.strip())


def _unit(shape: str) -> str:
    match = _AMOUNT.fullmatch(unicodedata.normalize("NFKC", shape))
    unit = " ".join(filter(None, match.groups())).replace(".", "") if match else ""
    if re.fullmatch("[mM](W|Wh|J|Pa|V|Hz)", unit):  # milli or mega
        return unit
    unit = re.sub(r"(?<=\w\w)s$", "", unit.lower())  # kms are km, but ms are not m
    return "" if unit in _ORDINALS_AND_HOURS else unit
