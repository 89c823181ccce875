"""Reads a CSV, TSV, Parquet or Excel file, as people save them, into columns of text."""

import io
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from lockstep import UsageError, extras, notice
from lockstep_examples.data.table_layout import (
    GAPS,
    Header,
    Layout,
    Record,
    find_layout,
    has_letters,
    plain_name,
    records,
)
from lockstep_examples.data.text_encoding import announced_encoding

MAX_BYTES = 4 * 2**30
MAX_CELLS = 500_000_000
MAX_COLUMNS = 10_000
CHUNK_CELLS = 500_000  # Python's strings are large, so only this many exist at once
TEXT = pa.large_string()


@dataclass
class Sheet:
    """The rows of a file that are not empty. Columns go by their plain names, and cells are stripped."""

    columns: dict[str, pa.Array]
    lines: np.ndarray  # each row's line in the file
    as_written: dict[str, str]  # the columns' names
    delimiter: str | None = None
    types: dict[str, str] = field(default_factory=dict)  # what a Parquet file says that its columns hold

    def cell(self, name: str, row: int) -> str:
        return self.columns[name][row].as_py()

    def without(self, rows: Collection[int]) -> "Sheet":
        if not len(rows):
            return self
        kept = np.delete(np.arange(len(self.lines)), list(rows))
        columns = {name: text.take(kept) for name, text in self.columns.items()}
        return replace(self, columns=columns, lines=self.lines[kept])


def read_table(
    path: Path, names: Collection[str], encoding: str | None = None, header: Header = None, optional: str | None = None
) -> Sheet:
    """`names` are columns to expect. They show which row is the header and which character separates the cells.

    Of the names that `header` gives to a file without any, the one that is `optional` may be lacking.
    """
    try:
        if (size := path.stat().st_size) > MAX_BYTES:
            raise UsageError(f"{path} has {size:,} bytes, and the limit is {MAX_BYTES:,}. Use a sample of its rows.")
        with path.open("rb") as file:
            start = file.read(4)
        if start == b"PAR1":
            sheet = _read_parquet(path)
        elif start.startswith((b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
            raise UsageError(f"{path} is an old workbook or an archive. Save or unpack it as CSV, Parquet or .xlsx.")
        else:
            opened: Callable[[], IO[str]]
            if start == b"PK\3\4":
                opened = partial(io.StringIO, _workbook_as_csv(path), newline="")
            else:
                opened = partial(
                    path.open, encoding=encoding or announced_encoding(path.read_bytes(), path), newline=""
                )
            sheet = _read_text(path, opened, find_layout(path, opened, names, header, optional))
    except (UnicodeError, LookupError) as error:
        raise UsageError(f"Cannot read {path} as text: {error}. Set data.encoding, or save it as UTF-8.") from None
    except OSError as error:
        cause = error.strerror or error
        raise UsageError(f"Cannot read {path}: {cause}. Set data.path to a CSV, Parquet or .xlsx file.") from None
    if not len(sheet.lines):
        raise UsageError(f"{path} has no rows of data. It needs a header, then one row for each sample.")
    return sheet


def _workbook_as_csv(path: Path) -> str:
    """So that titles and notes around the table are found as in any other file."""
    extras.require("excel", "openpyxl", purpose="Reading a workbook")
    try:
        sheets = pd.read_excel(path, sheet_name=None, header=None, dtype=str, na_filter=False, engine="openpyxl")
    except MemoryError:
        raise
    except Exception as error:  # a damaged archive can fail anywhere in the reader
        raise UsageError(f"{path} is no readable .xlsx workbook ({error}). Save or unpack it as CSV.") from None
    filled = [name for name, cells in sheets.items() if not cells.empty]
    if len(filled) > 1:
        notice(f"Of the {len(filled)} sheets in {path}, only the first is read: '{filled[0]}'.")
    return sheets[filled[0]].to_csv(header=False, index=False) if filled else ""


def _read_parquet(path: Path) -> Sheet:
    try:
        with pq.ParquetFile(path) as file:
            _check_size(path, file.metadata.num_rows, file.metadata.num_columns)
            table = file.read()
    except MemoryError:  # Arrow's is an ArrowException too, and the file is not to blame
        raise
    except pa.ArrowException as error:
        raise UsageError(f"{path} is not a readable Parquet file: {error} Copy or export it again.") from None
    # Through text, which loses no digit, a column is encoded by the same code in every format.
    sheet = _tidy(path, table.column_names, list(map(_as_text, table.columns)), np.arange(table.num_rows) + 1)
    described = table.schema.pandas_metadata or {}
    for each in table.schema:
        kind = "number" if _is_number(each.type) else "dates" if pa.types.is_temporal(each.type) else "text"
        sheet.types[plain_name(each.name)] = kind
    # Parquet keeps pandas' categories only if they are text. For others, and for the index, pandas leaves a note.
    categories = [each for each in described.get("columns", ()) if each.get("pandas_type") == "categorical"]
    sheet.types |= {plain_name(each.get("field_name")): "category" for each in categories}
    sheet.types |= {plain_name(name): "an id" for name in described.get("index_columns", ()) if isinstance(name, str)}
    return sheet


def _is_number(kind: pa.DataType) -> bool:
    return any(
        test(kind) for test in (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_duration)
    )


def _as_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    try:
        return column.cast(TEXT).fill_null("")
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid):  # lists, records and pictures
        return pa.chunked_array([[""] * len(column)], TEXT)


def _read_text(path: Path, opened: Callable[[], IO[str]], layout: Layout) -> Sheet:
    width = len(layout.names)
    with opened() as file:  # counting lines is a hundred times as fast as reading their cells
        _check_size(path, sum(block.count("\n") for block in iter(lambda: file.read(2**20), "")), width)
    rows = _data_rows(path, records(path, opened, layout.delimiter, strict=True), layout)
    lines: list[int] = []
    chunks: list[list[pa.Array]] = [[] for _ in range(width)]
    while True:
        cells = []  # one flat list, because a list for each row keeps the garbage collector busy
        for line, row in islice(rows, CHUNK_CELLS // width):
            lines.append(line)
            cells += row
        if not cells:
            break
        for position, column in enumerate(chunks):
            column.append(pa.array(cells[position::width], TEXT))
    columns = [pa.chunked_array(chunks.pop(0), TEXT) for _ in range(width)]
    return replace(_tidy(path, layout.names, columns, np.array(lines)), delimiter=layout.delimiter)


def _data_rows(path: Path, rows: Iterator[Record], layout: Layout) -> Iterator[Record]:
    delimiter, header_line, header, is_in_file = layout
    width, short, last = len(header), [], 0
    for line, cells in _without_headings((row for row in rows if row[0] > header_line), layout):
        if len(cells) != width:
            if cells[0].startswith(("#", "```")):
                continue
            found = f"Line {line} of {path} has {len(cells)} cells, and "
            found += f"the header on line {header_line} has {width}." if is_in_file else f"the first row has {width}."
            if delimiter in GAPS:  # there is no telling which cell is empty, or which holds a space
                raise UsageError(f"{found} Spaces separate them, so write ? for an empty cell, and quote text.")
            if "".join(cells[width:]).strip():
                raise UsageError(
                    f"{found} Put quotes around a cell that holds the separator, such as a number with a decimal comma."
                )
            if len(cells) < width and (len(cells) > 1 or not has_letters(cells[0])):
                short.append(line)
            cells = (cells + [""] * width)[:width]
        last = line
        yield line, cells
    if short == [last]:
        raise UsageError(f"{path} seems cut off: line {last} has too few cells. Copy it again, or mend that line.")
    if short:
        notice(f"{len(short):,} rows of {path} are short, first on line {short[0]}. Their last cells count as missing.")


def _without_headings(rows: Iterator[Record], layout: Layout) -> Iterator[Record]:
    """Leave out empty rows, and each repeat of the header with the titles above it, as joined files have them."""
    titles: list[Record] = []  # rows that are titles if a header follows
    for line, cells in rows:
        if cells == layout.names and layout.names_are_in_file:
            titles = []
        elif any(cells[1:]) or not has_letters("".join(cells[:1])) or len(layout.names) == 1:
            if "".join(cells).strip():
                yield from titles
                yield line, cells
                titles = []
        else:
            titles.append((line, cells))
    yield from titles


def _tidy(path: Path, header: list[str], raw: list[pa.ChunkedArray], lines: np.ndarray) -> Sheet:
    """Empties `raw` column by column, so that the text is never in memory twice."""
    columns = {}
    for position, name in enumerate(map(plain_name, header)):
        cells = pc.utf8_trim_whitespace(raw.pop(0).combine_chunks())
        if name in columns:
            raise UsageError(f"{path} has two columns named '{name}'. Rename one of them.")
        if name or any(cells.unique().to_pylist()):
            columns[name or f"unnamed: {position}"] = cells
    sheet = Sheet(columns, lines, {plain_name(name): name.strip() for name in header})
    # Dashes below the header underline it, unless the other rows have such cells too.
    is_rule = len(lines) and all(
        not (cell := text[0].as_py()) or (not cell.strip("-") and cell not in text[1:100].to_pylist())
        for text in columns.values()
    )
    return sheet.without([0] if is_rule else [])


def _check_size(path: Path, rows: int, columns: int) -> None:
    if columns > MAX_COLUMNS or rows * columns > MAX_CELLS:
        raise UsageError(
            f"{path} is past the limit of {MAX_COLUMNS:,} columns or {MAX_CELLS:,} cells. Use fewer columns or rows."
        )
