"""Turns a table's text into numbers, labels and missing values."""

from collections.abc import Collection
from functools import cached_property
from typing import TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lockstep import UsageError, notice
from lockstep_data.tables.names import plain_label
from lockstep_data.tables.numbers import MARKS, SCALES, Amounts, read_amounts
from lockstep_data.tables.sheet import TEXT, Sheet

SPREADSHEET_ERRORS = ("#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!")
NO_VALUE = ("", "?", "n/a", "n.a.", "<na>", "nan", "\\n", *SPREADSHEET_ERRORS)
NO_NUMBER = ("-", "--", "–", "—", ".", "na", "null", "none")  # these can also name a class
USUAL_MARK = {",": "point", ";": "comma"}  # by delimiter: spreadsheets write semicolons with a decimal comma
SURVEYED_ROWS = 5000  # that show the decimal marks of the other columns


class NumberStyle(TypedDict):
    """How the training file wrote its numbers. A checkpoint stores it, for files that do not show their own style."""

    delimiter: str | None
    marks: dict[str, str]  # each column's decimal mark
    units: dict[str, str]


class Cells:
    """The columns of one sheet, each parsed when it is first asked for.

    A missing value is NaN among numbers and "" among labels. `missing` is data.missing, whose numbers, such as -999,
    are compared as numbers unless `codes_are_text`. `trained` is what `style` returned for the training file.
    """

    def __init__(
        self,
        sheet: Sheet,
        missing: Collection[str] = (),
        decimal: str | None = None,
        trained: NumberStyle | None = None,
        codes_are_text: bool = False,
    ) -> None:
        if decimal not in (None, *MARKS):
            raise UsageError(f"data.decimal is '{decimal}'. Use data.decimal=point or data.decimal=comma.")
        self.sheet = sheet
        self.decimal = decimal
        self.no_value = {*NO_VALUE, *missing, *(f"{code}.0" for code in missing)}
        self.unit_of: dict[str, str] = {}  # for the columns that were read as numbers
        self._missing_words = pa.array([*self.no_value, *NO_NUMBER], TEXT)
        self._missing_numbers = _numbers_among(() if codes_are_text else missing)
        self._trained = trained or NumberStyle(delimiter=None, marks={}, units={})
        self._marks: dict[str, str] = {}  # for the columns whose decimal mark is known
        # What has been parsed, by column.
        self._filled: dict[str, np.ndarray] = {}
        self._amounts: dict[str, Amounts] = {}
        self._numbers: dict[str, np.ndarray] = {}
        self._labels: dict[str, np.ndarray] = {}

    def style(self) -> NumberStyle:
        """Return what was inferred about the columns that were read as numbers."""
        marks = self._marks
        shown = set(marks.values())
        if len(shown) == 1:  # it then holds for the columns of whole numbers too
            marks = dict.fromkeys(self._numbers, shown.pop())
        return {"delimiter": self.sheet.delimiter, "marks": marks, "units": self.unit_of}

    def is_filled(self, name: str) -> np.ndarray:
        if name not in self._filled:
            is_missing = pc.is_in(pc.utf8_lower(self.sheet.columns[name]), self._missing_words)
            self._filled[name] = ~is_missing.to_numpy(zero_copy_only=False)
        return self._filled[name]

    def amounts(self, name: str) -> Amounts:
        """Return the column under both decimal marks. Unlike `numbers`, this accepts any cell."""
        if name not in self._amounts:
            self._amounts[name] = self._read_amounts(name, slice(None))
        return self._amounts[name]

    def distinct(self, name: str) -> tuple[list[str], np.ndarray]:
        """Return the distinct cells as written, with "" for a number in data.missing, and each row's index in them."""
        cells = self.sheet.columns[name].dictionary_encode()
        texts = np.array(cells.dictionary.to_pylist(), dtype=object)
        if len(self._missing_numbers["point"]):
            for mark, values in read_amounts(cells.dictionary).by_mark.items():
                texts[np.isin(values, self._missing_numbers[mark])] = ""
        return texts.tolist(), cells.indices.to_numpy()

    def labels(self, name: str) -> np.ndarray:
        if name not in self._labels:
            texts, indices = self.distinct(name)
            self._labels[name] = np.array(list(map(self._label, texts)), dtype=object)[indices]
        return self._labels[name]

    def numbers(self, name: str) -> np.ndarray:
        """Return the column in float64. Raise an error at a word, or if the units differ."""
        if name not in self._numbers:
            self._numbers[name] = self._read_numbers(name)
            del self._amounts[name]  # it takes three times the memory
        return self._numbers[name]

    def _label(self, text: str) -> str:
        label = plain_label(text)
        if label in self.no_value or label in NO_NUMBER:
            return ""
        return label

    def _read_amounts(self, name: str, rows: slice) -> Amounts:
        amounts = read_amounts(self.sheet.columns[name][rows])
        if name in self.sheet.stored_numbers:
            # A cell that is stored as a number has the same value under either mark, and so shows neither.
            is_stored = self.sheet.stored_numbers[name][rows]
            amounts.by_mark["comma"] = np.where(is_stored, amounts.by_mark["point"], amounts.by_mark["comma"])
        return amounts

    def _read_numbers(self, name: str) -> np.ndarray:
        amounts = self.amounts(name)
        filled = self.is_filled(name)
        mark = self._decimal_mark(name, amounts)
        values = amounts.by_mark[mark]

        units_are_rare = 2 * (amounts.units != "").sum() < filled.sum()
        is_typo = amounts.has_letters & units_are_rare  # a 12x among plain numbers
        is_wrong = filled & (np.isnan(values) | is_typo)
        if is_wrong.any():
            raise self._not_a_number(name, is_wrong, has_other_mark=amounts.is_number & ~is_typo)

        has_value = filled & ~np.isin(values, self._missing_numbers[mark])
        values = np.where(has_value, values, np.nan)
        self._check_unit(name, amounts.units, np.flatnonzero(abs(values) > 0))  # zero is zero in any unit
        return values

    def _check_unit(self, name: str, units: np.ndarray, rows: np.ndarray) -> None:
        """Raise an error unless `rows` have one unit, and that is the training file's."""
        own = units[rows]
        first_row = {unit: rows[(own == unit).argmax()] for unit in set(own)}
        trained = self._trained["units"].get(name)
        if first_row.keys().isdisjoint(SCALES) and trained not in SCALES:
            first_row.pop("", None)  # a cell may then leave out its unit
        if len(first_row) > 1:
            found = sorted(first_row, key=first_row.__getitem__)[:6]
            listed = ", ".join(f"{unit or 'none'} on line {self.sheet.lines[first_row[unit]]}" for unit in found)
            raise UsageError(
                f"Column '{name}' has numbers in several units: {listed}. Convert them to one. "
                f"A feature can also be left out with \"data.ignore=['{name}']\", or be named in data.categorical."
            )
        if not first_row:
            return
        (unit,) = first_row
        self.unit_of[name] = unit
        if trained not in (None, unit):
            has = f"is in {unit}" if unit else "has no unit"
            raise UsageError(f"Column '{name}' {has}, and the model was trained on {trained}. Convert it.")

    @cached_property
    def _shown_marks(self) -> dict[str, str]:
        """The decimal mark of each column that shows one."""
        marks = {name: self._read_amounts(name, slice(SURVEYED_ROWS)).shown_mark for name in self.sheet.columns}
        return {name: mark for name, mark in marks.items() if mark}

    @cached_property
    def _is_styled_as_in_training(self) -> bool:
        return all(self._trained["marks"].get(name, mark) == mark for name, mark in self._shown_marks.items())

    def _decimal_mark(self, name: str, amounts: Amounts) -> str:
        """Ask, in this order: the option, the column itself, the training file and the other columns."""
        if self.sheet.types.get(name) == "number":
            return "point"
        mark = self.decimal or amounts.shown_mark
        if mark is None:
            if not amounts.is_unclear.any():  # either mark gives the same numbers
                return "point"
            mark = self._mark_from_outside(name, int(amounts.is_unclear.argmax()))
        self._marks[name] = mark
        return mark

    def _mark_from_outside(self, name: str, row: int) -> str:
        """Return the mark of a column that does not show its own. `row` has a cell such as 1,234."""
        cell = self.sheet.cell(name, row)
        delimiter = self.sheet.delimiter
        trained = self._trained["marks"].get(name)
        suits_delimiter = delimiter == self._trained["delimiter"] or USUAL_MARK.get(delimiter or "", trained) == trained
        if trained and suits_delimiter and self._is_styled_as_in_training:
            notice(f"'{cell}' in column '{name}' is read with a decimal {trained}, as in training.")
            return trained
        shown = set(self._shown_marks.values())
        if len(shown) == 1:
            return shown.pop()
        if delimiter == ";" or trained == "comma" or "," in cell:
            raise UsageError(
                f"'{cell}' in column '{name}', line {self.sheet.lines[row]}, could have decimals or thousands. "
                "Name the decimal mark with data.decimal=point or data.decimal=comma."
            )
        if delimiter not in (",", None):
            notice("Numbers such as 1.234 are read as decimals. For thousands, set data.decimal=comma.", once=True)
        return "point"

    def _not_a_number(self, name: str, is_wrong: np.ndarray, has_other_mark: np.ndarray) -> UsageError:
        row = int(is_wrong.argmax())
        word = self.sheet.cell(name, row)[:40]
        found = f"Column '{name}' should hold numbers, and line {self.sheet.lines[row]} has {word!r}"
        if is_wrong.sum() > 1:
            found += f" ({is_wrong.sum():,} such cells)"
        if has_other_mark[row]:
            return UsageError(f"{found}. Use one decimal mark in the column, and check data.decimal (point or comma).")
        return UsageError(
            f"{found}. Correct or delete that line, or count the word as missing with \"data.missing=['{word}']\". "
            f"To train on a feature as categories use \"data.categorical=['{name}']\"; data.ignore leaves it out."
        )


def _numbers_among(codes: Collection[str]) -> dict[str, np.ndarray]:
    """Return the values of data.missing under each decimal mark, with NaN for a word.

    The command line writes numbers with a point. A quoted code may also be written as the file has it.
    """
    values = read_amounts(pa.array(list(codes), TEXT)).by_mark
    return {mark: np.where(np.isnan(values["point"]), values[mark], values["point"]) for mark in MARKS}
