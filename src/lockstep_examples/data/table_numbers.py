"""Numbers as people write them: 1,234.5, 1.234,5, (4), 12%, $12 and 23.4 kmpl."""

import re
import unicodedata
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

MARKS = {"point": ".", "comma": ","}
_EXPONENT = "(?:[eE][+-]?[0-9]+)?"
_NUMBER = {  # by decimal mark: without and with separators of thousands
    "point": rf"^[+-]?(([0-9]+\.?[0-9]*|\.[0-9]+){_EXPONENT}|[1-9][0-9]{{0,2}}(,[0-9]{{2,3}})*,[0-9]{{3}}(\.[0-9]*)?)$",
    "comma": rf"^[+-]?(([0-9]+,?[0-9]*|,[0-9]+){_EXPONENT}|[1-9][0-9]{{0,2}}(\.[0-9]{{3}})+(,[0-9]*)?)$",
}
SYMBOLS = ("$", "€", "£", "¥", "₹", "%")
# A number may lack its kg, but 950 and 1.2k differ, and so do 12 and 12%.
SCALES = ("%", "k", "m", "b", "mn", "bn", "thousand", "million", "billion", "lakh", "lac", "cr", "crore")
_AMOUNT = re.compile(
    r"(?P<before>[-+(']*)(?P<currency>[$€£¥₹]|USD|EUR|GBP|CHF|INR|JPY|Rs\.?)? *(?P<sign>[-+(]?)"
    rf"(?P<digits>(?:[0-9]{{1,3}}(?:[ '][0-9]{{3}})+(?:[.,][0-9]*)?|[0-9.,]*[0-9]\.?){_EXPONENT})"
    r"(?P<after>\)|-(?!\w))? *"
    r"(?P<unit>[$€£¥₹%]|(?:[^\W\d_]|°)(?:[^\W\d_]|[/.]){0,11}(?:[23]|100 ?km| [^\W\d_]{1,6}\.?)?)?(?P<end>[)-]?)"
)
_TYPOGRAPHY = str.maketrans("−–’", "--'")
_ORDINALS_AND_HOURS = ("st", "nd", "rd", "th", "am", "pm")


class Amounts(NamedTuple):
    """A column's cells under each decimal mark, with NaN for what is no number, and their units or ""."""

    by_mark: dict[str, np.ndarray]
    units: np.ndarray

    @property
    def is_number(self) -> np.ndarray:
        return ~np.isnan(self.by_mark["point"]) | ~np.isnan(self.by_mark["comma"])

    @property
    def is_unclear(self) -> np.ndarray:
        """1,234 is a number under both marks, and not the same one."""
        return abs(self.by_mark["point"] - self.by_mark["comma"]) > 0

    @property
    def has_letters(self) -> np.ndarray:
        """Letters beside a number may be its unit, or part of a code such as 4WD."""
        found = self.units != ""
        found[found] = [unit not in SYMBOLS for unit in self.units[found]]
        return found

    @property
    def shown_mark(self) -> str | None:
        """The decimal mark under which more cells are numbers."""
        lead = np.isnan(self.by_mark["comma"]).sum() - np.isnan(self.by_mark["point"]).sum()
        return "point" if lead > 0 else "comma" if lead < 0 else None


def matches(text: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(text, pattern).to_numpy(zero_copy_only=False)


def read_amounts(text: pa.Array) -> Amounts:
    units, scale = np.full(len(text), "", dtype=object), np.ones(len(text))
    if (dressed := ~matches(text, rf"^([+-]?[0-9.,]+{_EXPONENT})?$")).any():  # only these need Python, each once
        cells = text.filter(dressed).dictionary_encode()
        bare, found = zip(*map(_undress, cells.dictionary.to_pylist()), strict=True)
        if dressed.all() and not any(bare):  # a column of words
            return Amounts(dict.fromkeys(MARKS, np.full(len(text), np.nan)), units)
        text = pc.replace_with_mask(text, dressed, pa.array(bare, text.type).take(cells.indices))
        units[dressed] = np.array(found, dtype=object)[cells.indices.to_numpy()]
        scale[units == "%"] = 100
    return Amounts({mark: _parse(text, mark) / scale for mark in MARKS}, units)


def _parse(text: pa.Array, mark: str) -> np.ndarray:
    fits, values = matches(text, _NUMBER[mark]), np.full(len(text), np.nan)
    plain = pc.replace_substring(text.filter(fits), "," if mark == "point" else ".", "")
    values[fits] = pc.replace_substring(plain, ",", ".").cast(pa.float64()).to_numpy()
    return np.where(np.isfinite(values), values, np.nan)


def _undress(cell: str) -> tuple[str, str]:
    """The bare number and its unit in one spelling. Both are empty if the cell holds no amount."""
    cell = cell if cell.isascii() else unicodedata.normalize("NFKC", cell).translate(_TYPOGRAPHY)
    parts = _AMOUNT.fullmatch(cell) if len(cell) < 64 else None
    if parts is None:
        return "", ""
    signs = "".join(filter(None, parts.group("before", "sign", "after", "end"))).lstrip("'")
    unit = " ".join(filter(None, parts.group("currency", "unit"))).replace(".", "")
    if not re.fullmatch("[mM](W|Wh|J|Pa|V|Hz)", unit):  # milli or mega
        unit = re.sub(r"(?<=\w\w)s$", "", unit.lower())  # kms are km, but ms are not m
    if signs not in ("", "+", "-", "()") or unit in _ORDINALS_AND_HOURS:
        return "", ""
    return "-" * (signs in ("-", "()")) + re.sub("[ ']", "", parts["digits"]), unit
