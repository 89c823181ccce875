"""Turns a table's text into numbers, labels and missing values."""

from collections.abc import Collection
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from lockstep import UsageError, notice
from lockstep_examples.data.table_layout import plain_name
from lockstep_examples.data.table_units import MULTIPLES, is_dressed, units, without_units

MISSING = ("", "?", "-", "--", "–", "—", ".", "na", "n/a", "n.a.", "<na>", "nan", "null", "none", "\\n")
SPREADSHEET_ERRORS = ("#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!")
PLAIN = {
    "point": r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?",
    "comma": r"[+-]?([0-9]+,?[0-9]*|,[0-9]+)([eE][+-]?[0-9]+)?",
}
GROUPED = {
    "point": r"[+-]?[1-9][0-9]{0,2}([, '][0-9]{2,3})*[, '][0-9]{3}(\.[0-9]*)?",
    "comma": r"[+-]?[1-9][0-9]{0,2}([. '][0-9]{3})+(,[0-9]*)?",
}
SAMPLE = 5000  # cells that decide the kind and the decimal mark of a column
USUAL_MARK = {",": "point", ";": "comma"}  # spreadsheets write semicolons where the comma is the decimal mark


class Cells:
    """The columns of one file. A missing value is NaN among numbers and "" among labels.

    `trained` is what `reading` returned for the training file. `version` 1 reads as models of format 1 did: it knows
    no units, and compares the codes in `missing` as text.
    """

    def __init__(
        self,
        table: pd.DataFrame,
        missing: Collection[str],
        decimal: str | None,
        trained: dict[str, Any] | None = None,
        version: int = 2,
    ) -> None:
        if decimal not in (None, *PLAIN):
            raise UsageError(f"data.decimal is '{decimal}'. Use data.decimal=point or data.decimal=comma.")
        self.table, self.decimal, self.version = table.copy(deep=False), decimal, version
        self.attrs, self.table.attrs = table.attrs, {}  # pandas would copy them in every operation on a column
        self.missing = [*MISSING, *SPREADSHEET_ERRORS, *missing, *(f"{code}.0" for code in missing)]
        self._codes = pd.Series(list(missing) if version > 1 else [], dtype="str")
        self._trained = trained or {"delimiter": None, "marks": {}, "units": {}}
        self._numbers: dict[str, np.ndarray] = {}
        self._marks: dict[str, str] = {}
        self.unit_of: dict[str, str] = {}  # of the columns that were read as numbers

    def reading(self) -> dict[str, Any]:
        """What was inferred about the numbers, to be used again where another file does not show it."""
        shown = set(self._marks.values())
        marks = dict.fromkeys(self._numbers, shown.pop()) if len(shown) == 1 else self._marks  # whole numbers too
        return {"delimiter": self.attrs.get("delimiter"), "marks": marks, "units": self.unit_of}

    def filled(self, name: str) -> pd.Series:
        column = self.table[name]
        return column[~column.str.lower().isin(self.missing)]

    def labels(self, name: str, keep: Collection[str] = ()) -> pd.Series:
        """`keep` are words that do not stand for a missing value here."""
        codes, distinct = pd.factorize(self.table[name])
        labels = pd.Series([plain_name(text) for text in distinct], dtype="str")
        missing = labels.isin(self.missing) & ~labels.isin(keep)
        for mark in PLAIN if len(self._codes) else ():
            missing |= labels.str.fullmatch(PLAIN[mark]) & parse(labels, mark).isin(self._missing_numbers(mark))
        # pandas writes the code 3 as 3.0 when its column has a gap, and spreadsheets drop the zeros of 007.
        return labels.mask(missing, "").str.replace(r"^0*([0-9]+)([.,]0)?$", r"\1", regex=True).take(codes)

    def numbers(self, name: str) -> np.ndarray:
        if name not in self._numbers:
            written = self.filled(name)
            text = self._bare(written)
            mark = self._decimal_mark(name, text)
            values = parse(text, mark)
            if values.isna().any():
                raise _not_a_number(name, written[values.isna()], text[values.isna()])
            if len(self._codes):
                values = values[~values.isin(self._missing_numbers(mark))]
            if self.version > 1 and is_dressed(written).any():
                self._check_unit(name, written[values.index[values != 0]])  # zero is zero in any unit
            self._numbers[name] = values.reindex(self.table.index).to_numpy()
        return self._numbers[name]

    def _bare(self, text: pd.Series) -> pd.Series:
        return without_units(text) if self.version > 1 else text

    def _check_unit(self, name: str, text: pd.Series) -> None:
        found = units(text).drop_duplicates()
        if not found.isin(MULTIPLES).any():  # a number may lack its kg, but 950 and 1.2k differ
            found = found[found != ""]
        if len(found) > 1:
            listed = ", ".join(f"{unit or 'none'} on line {line}" for line, unit in found.head(6).items())
            raise UsageError(
                f"Column '{name}' has numbers in several units: {listed}. Convert them to one. "
                f"A feature can also be left out with \"data.ignore=['{name}']\", or be named in data.categorical."
            )
        if len(found):
            self.unit_of[name] = unit = found.iloc[0]
            if (trained := self._trained["units"].get(name, unit)) != unit:
                raise UsageError(f"Column '{name}' is in {unit}, and the model was trained on {trained}. Convert it.")

    def _missing_numbers(self, mark: str) -> pd.Series:
        """The command line writes numbers with a point. A quoted code may also be written as the file has it."""
        has_point = self._codes.str.fullmatch(PLAIN["point"])
        return parse(self._codes, "point").where(has_point, parse(self._codes, mark)).dropna()

    @cached_property
    def _shown_marks(self) -> dict[str, str]:
        marks = {name: shown_mark(self._bare(self.table[name].head(SAMPLE))) for name in self.table}
        return {name: mark for name, mark in marks.items() if mark}

    def _decimal_mark(self, name: str, text: pd.Series) -> str:
        """Ask the option, the column, the training file and the other columns. 1,234 alone could be either."""
        if self.version > 1 and name in self.attrs.get("binary_numbers", ()):
            return "point"
        unclear = text[text.str.contains(r"[.,][0-9]{3}")]
        mark = self.decimal or shown_mark(text) or self._trained_mark(name, unclear)
        if mark is None and len(unclear):
            shown = set(self._shown_marks.values())
            mark = shown.pop() if len(shown) == 1 else self._likely_mark(name, unclear)
        if mark:
            self._marks[name] = mark
        return mark or "point"

    def _trained_mark(self, name: str, unclear: pd.Series) -> str | None:
        """None if there are signs that this file was saved in another style."""
        marks, delimiter = self._trained["marks"], self.attrs.get("delimiter")
        if name not in marks or unclear.empty:
            return None
        if any(marks.get(other, mark) != mark for other, mark in self._shown_marks.items()):
            return None
        if delimiter != self._trained["delimiter"] and USUAL_MARK.get(delimiter, marks[name]) != marks[name]:
            return None
        notice(f"'{unclear.iloc[0]}' in column '{name}' is read with a decimal {marks[name]}, as in training.")
        return marks[name]

    def _likely_mark(self, name: str, unclear: pd.Series) -> str:
        delimiter, found = self.attrs.get("delimiter"), f"'{unclear.iloc[0]}' in column '{name}'"
        if delimiter == ";" or self._trained["marks"].get(name) == "comma" or unclear.str.contains(",").any():
            raise UsageError(
                f"{found}, line {unclear.index[0]}, could have decimals or thousands. "
                "Name the decimal mark with data.decimal=point or data.decimal=comma."
            )
        if delimiter not in (",", None):
            notice(f"{found} is read as a decimal. If the point marks thousands, set data.decimal=comma.")
        return "point"


def is_number(text: pd.Series) -> pd.Series:
    """Which cells are numbers, with either decimal mark."""
    found = text.str.fullmatch(PLAIN["point"]) | text.str.fullmatch(PLAIN["comma"])
    if not found.all():
        rest = _undecorated(text[~found])
        found[~found] = (_fits(rest, "point") | _fits(rest, "comma")).to_numpy()
    return found


def parse(text: pd.Series, mark: str) -> pd.Series:
    """Read numbers as float64, with NaN for anything else."""
    scale = np.ones(len(text))
    if (dressed := ~text.str.fullmatch(PLAIN[mark])).any():
        scale[dressed & text.str.endswith("%")] = 100
        bare = _undecorated(text[dressed])
        bare = bare.where(_fits(bare, mark)).str.replace("[, ']" if mark == "point" else "[. ']", "", regex=True)
        text = text.mask(dressed, bare)
    if mark == "comma":
        text = text.str.replace(",", ".", regex=False)
    values = text.astype("float64[pyarrow]").astype("float64") / scale
    return values.where(np.isfinite(values))


def _undecorated(text: pd.Series) -> pd.Series:
    """Remove what a spreadsheet's number formats add, except thousands separators."""
    for pattern, replacement in (
        ("[\u00a0\u202f\u2009]", " "),
        ("[−–]", "-"),
        ("’", "'"),
        (" *[$€£¥₹] *| *%$|^'", ""),
        (r"^\((.*)\)$", r"-\1"),
        (r"^(.+)-$", r"-\1"),
    ):
        text = text.str.replace(pattern, replacement, regex=True)
    return text


def _fits(text: pd.Series, mark: str) -> pd.Series:
    return text.str.fullmatch(f"({PLAIN[mark]})|({GROUPED[mark]})")


def shown_mark(text: pd.Series) -> str | None:
    """The decimal mark under which more cells are numbers."""
    sample = _undecorated(text[text.str.contains(".", regex=False) | text.str.contains(",", regex=False)].head(SAMPLE))
    lead = _fits(sample, "point").sum() - _fits(sample, "comma").sum()
    return "point" if lead > 0 else "comma" if lead < 0 else None


def _not_a_number(name: str, words: pd.Series, without_unit: pd.Series) -> UsageError:
    word = words.iloc[0][:40]
    found = f"Column '{name}' should hold numbers, and line {words.index[0]} has {word!r}"
    found += f" ({len(words):,} such cells)." if len(words) > 1 else "."
    if is_number(without_unit.head(1)).all():
        return UsageError(f"{found} Use one decimal mark in the column, and check data.decimal (point or comma).")
    return UsageError(
        f"{found} Correct or delete that line, or count the word as missing with \"data.missing=['{word}']\". "
        f"To train on a feature as categories use \"data.categorical=['{name}']\"; data.ignore leaves it out."
    )
