"""Turns a table's text into numbers, labels and missing values."""

from collections.abc import Collection
from functools import cached_property

import numpy as np
import pandas as pd

from lockstep import UsageError
from lockstep_examples.data.table_file import plain_name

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


class Cells:
    """The columns of one file. A missing value is NaN among numbers and "" among labels."""

    def __init__(self, table: pd.DataFrame, missing: Collection[str], decimal: str | None) -> None:
        if decimal not in (None, *PLAIN):
            raise UsageError(f"data.decimal is '{decimal}'. Use data.decimal=point or data.decimal=comma.")
        self.table = table
        self.missing = [*MISSING, *SPREADSHEET_ERRORS, *missing, *(f"{code}.0" for code in missing)]
        self.decimal = decimal
        self._numbers: dict[str, np.ndarray] = {}

    def filled(self, name: str) -> pd.Series:
        column = self.table[name]
        return column[~column.str.lower().isin(self.missing)]

    def labels(self, name: str) -> pd.Series:
        codes, distinct = pd.factorize(self.table[name])
        labels = pd.Series([plain_name(text) for text in distinct], dtype="str")
        # pandas writes the code 3 as 3.0 when its column has a gap, and spreadsheets drop the zeros of 007.
        labels = labels.mask(labels.isin(self.missing), "").str.replace(r"^0*([0-9]+)([.,]0)?$", r"\1", regex=True)
        return labels.take(codes)

    def numbers(self, name: str) -> np.ndarray:
        if name not in self._numbers:
            text = self.filled(name)
            values = parse(text, self.decimal or self._decimal_mark(name, text))
            if values.isna().any():
                raise _not_a_number(name, text[values.isna()])
            self._numbers[name] = values.reindex(self.table.index).to_numpy()
        return self._numbers[name]

    @cached_property
    def _shown_marks(self) -> set[str]:
        return {mark for name in self.table if (mark := _shown_mark(self.table[name].head(SAMPLE)))}

    def _decimal_mark(self, name: str, text: pd.Series) -> str:
        """Ask the column, then the other columns. 1,234 alone could be either."""
        if mark := _shown_mark(text):
            return mark
        unclear = text[text.str.contains(r"[.,][0-9]{3}")]
        if unclear.empty:
            return "point"
        if len(self._shown_marks) == 1:
            return next(iter(self._shown_marks))
        # Semicolons are what spreadsheets write in the countries where 1.234 is a whole number.
        if self.table.attrs.get("delimiter") != ";" and not unclear.str.contains(",", regex=False).any():
            return "point"
        raise UsageError(
            f"'{unclear.iloc[0]}' in column '{name}', line {unclear.index[0]}, could have decimals or thousands. "
            "Name the decimal mark with data.decimal=point or data.decimal=comma."
        )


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


def _shown_mark(text: pd.Series) -> str | None:
    sample = _undecorated(text[text.str.contains(".", regex=False) | text.str.contains(",", regex=False)].head(SAMPLE))
    lead = _fits(sample, "point").sum() - _fits(sample, "comma").sum()
    return "point" if lead > 0 else "comma" if lead < 0 else None


def _not_a_number(name: str, words: pd.Series) -> UsageError:
    word = words.iloc[0][:40]
    found = f"Column '{name}' should hold numbers, and line {words.index[0]} has {word!r}"
    found += f" ({len(words):,} such cells)." if len(words) > 1 else "."
    if is_number(words.head(1)).all():
        return UsageError(f"{found} Use one decimal mark in the column, and check data.decimal (point or comma).")
    return UsageError(
        f"{found} Correct or delete that line, or count the word as missing with \"data.missing=['{word}']\". "
        f"To train on a feature as categories use \"data.categorical=['{name}']\"; data.ignore leaves it out."
    )
