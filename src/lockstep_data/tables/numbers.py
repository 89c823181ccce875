"""Numbers as people write them: 1,234.5, 1.234,5, (4), 12%, $12 and 23.4 kmpl."""

import re
import unicodedata
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

MARKS = {"point": ".", "comma": ","}  # the decimal marks
SYMBOLS = ("$", "€", "£", "¥", "₹", "%")
# Units that change the size. A number may lack its kg, but 950 and 1.2k differ, and so do 12 and 12%.
SCALES = ("%", "k", "m", "b", "mn", "bn", "thousand", "million", "billion", "lakh", "lac", "cr", "crore")
LONGEST_AMOUNT = 63  # characters

_THOUSANDS_SEPARATOR = {"point": ",", "comma": "."}
_EXPONENT = "(?:[eE][+-]?[0-9]+)?"
_BARE_OR_EMPTY = rf"^([+-]?[0-9.,]+{_EXPONENT})?$"
_NUMBER = {  # by decimal mark: without and with separators of thousands
    "point": rf"^[+-]?(([0-9]+\.?[0-9]*|\.[0-9]+){_EXPONENT}|[1-9][0-9]{{0,2}}(,[0-9]{{2,3}})*,[0-9]{{3}}(\.[0-9]*)?)$",
    "comma": rf"^[+-]?(([0-9]+,?[0-9]*|,[0-9]+){_EXPONENT}|[1-9][0-9]{{0,2}}(\.[0-9]{{3}})+(,[0-9]*)?)$",
}
_AMOUNT = re.compile(
    # -$ 12, $-12 or (EUR 12). A spreadsheet writes ' in front of a number that it keeps as text.
    r"(?P<before>[-+(']*)(?P<currency>[$€£¥₹]|USD|EUR|GBP|CHF|INR|JPY|Rs\.?)? *(?P<sign>[-+(]?)"
    # 1 234,5 or 1'234.5, or any digits with points and commas
    rf"(?P<digits>(?:[0-9]{{1,3}}(?:[ '][0-9]{{3}})+(?:[.,][0-9]*)?|[0-9.,]*[0-9]\.?){_EXPONENT})"
    # (12) or 12-
    r"(?P<after>\)|-(?!\w))? *"
    # %, °C, km/h, m2, l/100 km or sq ft
    r"(?P<unit>[$€£¥₹%]|(?:[^\W\d_]|°)(?:[^\W\d_]|[/.]){0,11}(?:[23]|100 ?km| [^\W\d_]{1,6}\.?)?)?(?P<end>[)-]?)"
)
_TYPOGRAPHY = str.maketrans("−–’", "--'")
_ORDINALS_AND_HOURS = ("st", "nd", "rd", "th", "am", "pm")


class Amounts(NamedTuple):
    """A column read as numbers with units."""

    by_mark: dict[str, np.ndarray]  # the values under each decimal mark, with NaN for a cell that is no number
    units: np.ndarray  # "" for none

    @property
    def is_number(self) -> np.ndarray:
        return ~np.isnan(self.by_mark["point"]) | ~np.isnan(self.by_mark["comma"])

    @property
    def is_unclear(self) -> np.ndarray:
        """Which cells, like 1,234, are a different number under each mark."""
        return abs(self.by_mark["point"] - self.by_mark["comma"]) > 0

    @property
    def has_letters(self) -> np.ndarray:
        """Which cells have letters beside the number. These may be its unit, or part of a code such as 4WD."""
        found = self.units != ""
        found[found] = [unit not in SYMBOLS for unit in self.units[found]]
        return found

    @property
    def shown_mark(self) -> str | None:
        """The decimal mark under which more cells are numbers."""
        misfits = {mark: np.isnan(values).sum() for mark, values in self.by_mark.items()}
        if misfits["point"] == misfits["comma"]:
            return None
        return min(misfits, key=misfits.__getitem__)


def matches(text: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(text, pattern).to_numpy(zero_copy_only=False)


def read_amounts(text: pa.Array) -> Amounts:
    """Arrow parses the bare numbers. Only cells with more in them need Python, and each distinct one only once."""
    units = np.full(len(text), "", dtype=object)
    scale = np.ones(len(text))
    is_not_bare = ~matches(text, _BARE_OR_EMPTY)
    if is_not_bare.any():
        distinct = text.filter(is_not_bare).dictionary_encode()
        own_numbers, own_units = zip(*map(_number_and_unit, distinct.dictionary.to_pylist()), strict=True)
        if is_not_bare.all() and not any(own_numbers):  # a column of words
            return Amounts(dict.fromkeys(MARKS, np.full(len(text), np.nan)), units)
        text = pc.replace_with_mask(text, is_not_bare, pa.array(own_numbers, text.type).take(distinct.indices))
        units[is_not_bare] = np.array(own_units, dtype=object)[distinct.indices.to_numpy()]
        scale[units == "%"] = 100
    return Amounts({mark: _parse(text, mark) / scale for mark in MARKS}, units)


def _parse(text: pa.Array, mark: str) -> np.ndarray:
    fits = matches(text, _NUMBER[mark])
    plain = pc.replace_substring(text.filter(fits), _THOUSANDS_SEPARATOR[mark], "")
    plain = pc.replace_substring(plain, ",", ".")
    values = np.full(len(text), np.nan)
    values[fits] = plain.cast(pa.float64()).to_numpy()
    return np.where(np.isfinite(values), values, np.nan)


def _number_and_unit(cell: str) -> tuple[str, str]:
    """Return the bare number, and its unit in one spelling. Both are empty if the cell holds no amount."""
    if not cell.isascii():
        cell = unicodedata.normalize("NFKC", cell).translate(_TYPOGRAPHY)
    if len(cell) > LONGEST_AMOUNT:
        return "", ""
    parts = _AMOUNT.fullmatch(cell)
    if parts is None:
        return "", ""

    signs = "".join(filter(None, parts.group("before", "sign", "after", "end"))).lstrip("'")
    unit = " ".join(filter(None, parts.group("currency", "unit"))).replace(".", "")
    if not re.fullmatch("[mM](W|Wh|J|Pa|V|Hz)", unit):  # in these, the letter case tells milli from mega
        unit = re.sub(r"(?<=\w\w)s$", "", unit.lower())  # kms are km, but ms are not m
    if signs not in ("", "+", "-", "()") or unit in _ORDINALS_AND_HOURS:
        return "", ""

    digits = re.sub("[ ']", "", parts["digits"])
    if signs in ("-", "()"):  # accountants put a negative amount in brackets
        return f"-{digits}", unit
    return digits, unit
