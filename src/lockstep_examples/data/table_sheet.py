"""A table as columns of text, whatever file it came from."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lockstep import UsageError
from lockstep_examples.data.table_layout import plain_name

MAX_BYTES = 4 * 2**30
MAX_CELLS = 500_000_000
MAX_COLUMNS = 10_000
TEXT = pa.large_string()


class StoredNumber(str):
    """A cell that its file marks as a number. It is written with a decimal point, whatever the other cells have."""


@dataclass
class Sheet:
    """The rows of a file that are not empty. Columns go by their plain names, and cells are stripped."""

    columns: dict[str, pa.Array]
    lines: np.ndarray  # each row's line in the file
    as_written: dict[str, str]  # the columns' names
    delimiter: str | None = None
    types: dict[str, str] = field(default_factory=dict)  # what a Parquet file says that its columns hold
    stored_numbers: dict[str, np.ndarray] = field(default_factory=dict)  # which cells are `StoredNumber`s
    nested: dict[str, int] = field(default_factory=dict)  # a column's first line with a list or an object, read as ""

    @classmethod
    def of(cls, path: Path, header: list[str], raw: list[pa.ChunkedArray], lines: np.ndarray) -> "Sheet":
        """Empties `raw` column by column, so that the text is never in memory twice."""
        columns = {}
        for position, name in enumerate(column_names(header)):
            cells = pc.utf8_trim_whitespace(raw.pop(0).combine_chunks())
            if name in columns:
                raise UsageError(f"{path} has two columns named '{name}'. Rename one of them.")
            if plain_name(header[position]) or any(cells.unique().to_pylist()):
                columns[name] = cells
        return cls(columns, lines, {plain_name(name): name.strip() for name in header})

    def cell(self, name: str, row: int) -> str:
        return self.columns[name][row].as_py()

    def without(self, rows: Collection[int]) -> "Sheet":
        if not len(rows):
            return self
        kept = np.delete(np.arange(len(self.lines)), list(rows))
        return replace(
            self,
            columns={name: text.take(kept) for name, text in self.columns.items()},
            lines=self.lines[kept],
            stored_numbers={name: marks[kept] for name, marks in self.stored_numbers.items()},
        )


def column_names(header: list[str]) -> list[str]:
    return [plain_name(name) or f"unnamed: {position}" for position, name in enumerate(header)]


def check_bytes(path: Path, size: int, state: str = "") -> None:
    if size > MAX_BYTES:
        raise UsageError(f"{path} has {size:,} bytes{state}, and the limit is {MAX_BYTES:,}. Use a sample of its rows.")


def check_size(path: Path, rows: int, columns: int) -> None:
    if columns > MAX_COLUMNS or rows * columns > MAX_CELLS:
        raise UsageError(
            f"{path} is past the limit of {MAX_COLUMNS:,} columns or {MAX_CELLS:,} cells. Use fewer columns or rows."
        )
