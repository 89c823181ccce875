"""A table as columns of text, whatever file it came from."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lockstep import UsageError
from lockstep_data.tables.names import plain_name
from lockstep_data.wording import first_few

MAX_BYTES = 4 * 2**30
MAX_CELLS = 500_000_000
MAX_COLUMNS = 10_000
TEXT = pa.large_string()


class StoredNumber(str):
    """A cell that its file marks as a number. It is written with a decimal point, whatever the other cells have."""


@dataclass
class Sheet:
    """The non-empty rows of a file. Columns go by their plain names, and cells are stripped of spaces."""

    columns: dict[str, pa.Array]
    lines: np.ndarray  # each row's line in the file
    as_written: dict[str, str]  # each column's name as the file spells it
    delimiter: str | None = None
    types: dict[str, str] = field(default_factory=dict)  # what a Parquet file says that its columns hold
    stored_numbers: dict[str, np.ndarray] = field(default_factory=dict)  # which cells are `StoredNumber`s
    nested: dict[str, int] = field(default_factory=dict)  # a column's first line with a list or an object, read as ""

    @classmethod
    def of(cls, path: Path, header: list[str], raw: list[pa.ChunkedArray], lines: np.ndarray) -> "Sheet":
        """Make a sheet from the `raw` columns. That list is emptied, so that the text is never in memory twice."""
        columns = {}
        for written, name in zip(header, column_names(header), strict=True):
            cells = pc.utf8_trim_whitespace(raw.pop(0).combine_chunks())
            if name in columns:
                raise UsageError(f"{path} has two columns named '{name}'. Rename one of them.")
            # A separator at the end of each line makes a column that has neither a name nor cells.
            if plain_name(written) or any(cells.unique().to_pylist()):
                columns[name] = cells
        return cls(columns, lines, {plain_name(name): name.strip() for name in header})

    @property
    def row_count(self) -> int:
        return len(self.lines)

    def cell(self, name: str, row: int) -> str:
        return self.columns[name][row].as_py()

    def require(self, name: str, reason: str) -> None:
        """Raise an error unless there is this column. `reason` completes "..., which", as in "data.target names"."""
        if name in self.columns:
            return
        present = list(self.columns)
        listed = first_few([repr(other[:40]) for other in present], 30)
        close = get_close_matches(name, present, n=1)
        if close:
            advice = f"Is it '{close[0]}'?"
        else:
            advice = "It needs a header, and commas, semicolons, tabs, | or spaces between cells."
        raise UsageError(f"The table has no column '{name}', which {reason}. Its columns are {listed}. {advice}")

    def without(self, rows: Collection[int]) -> "Sheet":
        if not len(rows):
            return self
        kept = np.delete(np.arange(self.row_count), list(rows))
        return replace(
            self,
            columns={name: text.take(kept) for name, text in self.columns.items()},
            lines=self.lines[kept],
            stored_numbers={name: is_stored[kept] for name, is_stored in self.stored_numbers.items()},
        )


def column_names(header: list[str]) -> list[str]:
    """Return the plain names. A column without a name gets the one that pandas would give it."""
    return [plain_name(name) or f"unnamed: {position}" for position, name in enumerate(header)]


def check_bytes(path: Path, size: int, state: str = "") -> None:
    if size > MAX_BYTES:
        raise UsageError(f"{path} has {size:,} bytes{state}, and the limit is {MAX_BYTES:,}. Use a sample of its rows.")


def check_size(path: Path, rows: int, columns: int) -> None:
    if columns > MAX_COLUMNS or rows * columns > MAX_CELLS:
        raise UsageError(
            f"{path} is past the limit of {MAX_COLUMNS:,} columns or {MAX_CELLS:,} cells. Use fewer columns or rows."
        )
