"""Turns a table's text into numbers, labels and missing values."""

import re
from collections.abc import Collection
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lockstep import UsageError, notice
from lockstep_examples.data.table_layout import plain_name
from lockstep_examples.data.table_numbers import MARKS, SCALES, Amounts, read_amounts
from lockstep_examples.data.table_sheet import Sheet

SPREADSHEET_ERRORS = ("#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!")
NO_VALUE = ("", "?", "n/a", "n.a.", "<na>", "nan", "\\n", *SPREADSHEET_ERRORS)
NO_NUMBER = ("-", "--", "–", "—", ".", "na", "null", "none")  # these can also name a class
USUAL_MARK = {",": "point", ";": "comma"}  # spreadsheets write semicolons where the comma is the decimal mark


class Cells:
    """The columns of one file. A missing value is NaN among numbers and "" among labels.

    `missing` is data.missing, whose numbers are compared as numbers unless `codes_are_text`.
    `trained` is what `reading` returned for the training file.
    """

    def __init__(
        self,
        sheet: Sheet,
        missing: Collection[str] = (),
        decimal: str | None = None,
        trained: dict[str, Any] | None = None,
        codes_are_text: bool = False,
    ) -> None:
        if decimal not in (None, *MARKS):
            raise UsageError(f"data.decimal is '{decimal}'. Use data.decimal=point or data.decimal=comma.")
        self.sheet, self.decimal = sheet, decimal
        self.no_value = {*NO_VALUE, *missing, *(f"{code}.0" for code in missing)}
        self._missing = pa.array([*self.no_value, *NO_NUMBER], pa.large_string())
        codes = read_amounts(pa.array([] if codes_are_text else list(missing), pa.large_string())).by_mark
        # The command line writes numbers with a point. A quoted code may also be written as the file has it.
        self._codes = {mark: np.where(np.isnan(codes["point"]), codes[mark], codes["point"]) for mark in MARKS}
        self._trained = trained or {"delimiter": None, "marks": {}, "units": {}}
        self._amounts: dict[str, Amounts] = {}
        self._numbers: dict[str, np.ndarray] = {}
        self._marks: dict[str, str] = {}
        self._labels: dict[str, np.ndarray] = {}
        self._filled: dict[str, np.ndarray] = {}
        self.unit_of: dict[str, str] = {}  # of the columns that were read as numbers

    def reading(self) -> dict[str, Any]:
        """What was inferred about the numbers, to be used again where another file does not show it."""
        shown = set(self._marks.values())
        marks = dict.fromkeys(self._numbers, shown.pop()) if len(shown) == 1 else self._marks  # whole numbers too
        return {"delimiter": self.sheet.delimiter, "marks": marks, "units": self.unit_of}

    def is_filled(self, name: str) -> np.ndarray:
        if name not in self._filled:
            is_missing = pc.is_in(pc.utf8_lower(self.sheet.columns[name]), self._missing)
            self._filled[name] = ~is_missing.to_numpy(zero_copy_only=False)
        return self._filled[name]

    def amounts(self, name: str) -> Amounts:
        if name not in self._amounts:
            self._amounts[name] = self._read_amounts(name, slice(None))
        return self._amounts[name]

    def _read_amounts(self, name: str, rows: slice) -> Amounts:
        """A cell that is stored as a number has its value under either mark, and so shows none."""
        amounts = read_amounts(self.sheet.columns[name][rows])
        if name in self.sheet.stored_numbers:
            is_stored = self.sheet.stored_numbers[name][rows]
            amounts.by_mark["comma"] = np.where(is_stored, amounts.by_mark["point"], amounts.by_mark["comma"])
        return amounts

    def distinct(self, name: str) -> tuple[list[str], np.ndarray]:
        """The different cells as they are written, with "" for a number in data.missing, and each row's among them."""
        cells = self.sheet.columns[name].dictionary_encode()
        texts = np.array(cells.dictionary.to_pylist(), dtype=object)
        if len(self._codes["point"]):
            for mark, values in read_amounts(cells.dictionary).by_mark.items():
                texts[np.isin(values, self._codes[mark])] = ""
        return texts.tolist(), cells.indices.to_numpy()

    def labels(self, name: str) -> np.ndarray:
        if name not in self._labels:
            texts, rows = self.distinct(name)
            labels = ["" if each in self.no_value or each in NO_NUMBER else each for each in map(plain_label, texts)]
            self._labels[name] = np.array(labels, dtype=object)[rows]
        return self._labels[name]

    def numbers(self, name: str) -> np.ndarray:
        if name not in self._numbers:
            amounts, filled = self.amounts(name), self.is_filled(name)
            mark = self._decimal_mark(name, amounts)
            values = amounts.by_mark[mark]
            is_slip = amounts.has_letters & (2 * (amounts.units != "").sum() < filled.sum())  # a 12x among numbers
            if (wrong := filled & (np.isnan(values) | is_slip)).any():
                raise self._not_a_number(name, wrong, amounts.is_number & ~is_slip)
            values = np.where(filled & ~np.isin(values, self._codes[mark]), values, np.nan)
            self._check_unit(name, amounts.units, np.flatnonzero(abs(values) > 0))  # zero is zero in any unit
            self._numbers[name] = values
            del self._amounts[name]  # it takes three times the memory
        return self._numbers[name]

    def _check_unit(self, name: str, units: np.ndarray, rows: np.ndarray) -> None:
        own = units[rows]
        first = {unit: rows[(own == unit).argmax()] for unit in set(own)}  # the first row with each unit
        trained = self._trained["units"].get(name)
        if not first.keys() & SCALES and trained not in SCALES:
            first.pop("", None)
        if len(first) > 1:
            found = sorted(first, key=first.__getitem__)[:6]
            listed = ", ".join(f"{unit or 'none'} on line {self.sheet.lines[first[unit]]}" for unit in found)
            raise UsageError(
                f"Column '{name}' has numbers in several units: {listed}. Convert them to one. "
                f"A feature can also be left out with \"data.ignore=['{name}']\", or be named in data.categorical."
            )
        for unit in first:
            self.unit_of[name] = unit
            if trained not in (None, unit):
                has = f"is in {unit}" if unit else "has no unit"
                raise UsageError(f"Column '{name}' {has}, and the model was trained on {trained}. Convert it.")

    @cached_property
    def _shown_marks(self) -> dict[str, str]:
        marks = {name: self._read_amounts(name, slice(5000)).shown_mark for name in self.sheet.columns}
        return {name: mark for name, mark in marks.items() if mark}

    @cached_property
    def _is_styled_as_in_training(self) -> bool:
        return all(self._trained["marks"].get(name, mark) == mark for name, mark in self._shown_marks.items())

    def _decimal_mark(self, name: str, amounts: Amounts) -> str:
        """Ask the option, the column, the training file and the other columns. 1,234 alone could be either."""
        if self.sheet.types.get(name) == "number":
            return "point"
        mark = self.decimal or amounts.shown_mark
        if mark is None and amounts.is_unclear.any():
            mark = self._mark_from_outside(name, int(amounts.is_unclear.argmax()))
        if mark:
            self._marks[name] = mark
        return mark or "point"

    def _mark_from_outside(self, name: str, row: int) -> str:
        cell, delimiter, trained = self.sheet.cell(name, row), self.sheet.delimiter, self._trained["marks"].get(name)
        suits_delimiter = delimiter == self._trained["delimiter"] or USUAL_MARK.get(delimiter or "", trained) == trained
        if trained and suits_delimiter and self._is_styled_as_in_training:
            notice(f"'{cell}' in column '{name}' is read with a decimal {trained}, as in training.")
            return trained
        if len(shown := set(self._shown_marks.values())) == 1:
            return shown.pop()
        if delimiter == ";" or trained == "comma" or "," in cell:
            raise UsageError(
                f"'{cell}' in column '{name}', line {self.sheet.lines[row]}, could have decimals or thousands. "
                "Name the decimal mark with data.decimal=point or data.decimal=comma."
            )
        if delimiter not in (",", None):
            notice("Numbers such as 1.234 are read as decimals. For thousands, set data.decimal=comma.", once=True)
        return "point"

    def _not_a_number(self, name: str, wrong: np.ndarray, has_other_mark: np.ndarray) -> UsageError:
        row = int(wrong.argmax())
        word = self.sheet.cell(name, row)[:40]
        found = f"Column '{name}' should hold numbers, and line {self.sheet.lines[row]} has {word!r}"
        found += f" ({wrong.sum():,} such cells)." if wrong.sum() > 1 else "."
        if has_other_mark[row]:
            return UsageError(f"{found} Use one decimal mark in the column, and check data.decimal (point or comma).")
        return UsageError(
            f"{found} Correct or delete that line, or count the word as missing with \"data.missing=['{word}']\". "
            f"To train on a feature as categories use \"data.categorical=['{name}']\"; data.ignore leaves it out."
        )


def plain_label(text: str) -> str:
    """pandas writes the code 3 as 3.0 when its column has a gap, and spreadsheets drop the zeros of 007."""
    return re.sub(r"^0*([0-9]+)([.,]0)?$", r"\1", plain_name(text))
