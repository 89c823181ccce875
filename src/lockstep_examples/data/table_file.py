"""Reads a CSV, TSV or Parquet file, as people save them, into a frame of text."""

import re
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from lockstep import UsageError, notice
from lockstep_examples.data.table_layout import GAPS, Header, Layout, Record, find_layout, has_letters, records
from lockstep_examples.data.table_layout import plain_name as plain_name
from lockstep_examples.data.text_encoding import find_encoding

MAX_BYTES = 4 * 2**30
MAX_CELLS = 500_000_000
MAX_COLUMNS = 10_000
FOOTER_ROWS = 20
CHUNK_CELLS = 500_000  # Python's strings are large, so only this many exist at once
TOTAL = re.compile(r"(grand )?totals?:?|sum(me)?:?|gesamt:?", re.IGNORECASE)


def read_table(
    path: Path, names: Collection[str], encoding: str | None = None, header: Header = None, optional: str | None = None
) -> pd.DataFrame:
    """Return the rows that are not empty, indexed by their line in the file, with plain names and stripped cells.

    `names` are columns to expect. They show which row is the header and which character separates the cells.
    Of the names that `header` gives to a file without any, the one that is `optional` may be lacking.
    The frame's `attrs` hold the "delimiter", each name "as_written", and the columns stored as "binary_numbers".
    """
    try:
        if (size := path.stat().st_size) > MAX_BYTES:
            raise UsageError(f"{path} has {size:,} bytes, and the limit is {MAX_BYTES:,}. Use a sample of its rows.")
        with path.open("rb") as file:
            start = file.read(4)
        if start.startswith(b"PAR1"):
            table = _read_parquet(path)
        elif start.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
            raise UsageError(f"{path} is a workbook or an archive. Save or unpack it as CSV, TSV or Parquet.")
        else:
            encoding = encoding or find_encoding(path.read_bytes(), path)
            table = _read_text(path, encoding, find_layout(path, encoding, names, header, optional))
    except (UnicodeError, LookupError) as error:
        raise UsageError(f"Cannot read {path} as text: {error}. Set data.encoding, or save it as UTF-8.") from None
    except OSError as error:
        cause = error.strerror or error
        raise UsageError(f"Cannot read {path}: {cause}. Set data.path to a CSV, TSV or Parquet file.") from None
    if table.empty:
        raise UsageError(f"{path} has no rows of data. It needs a header, then one row for each sample.")
    return table


def _read_parquet(path: Path) -> pd.DataFrame:
    try:
        with pq.ParquetFile(path) as file:
            _check_size(path, file.metadata.num_rows, file.metadata.num_columns)
            header = file.schema_arrow.names
            columns = [_as_text(file.read([name]).column(0)) for name in header]
            fields = list(file.schema_arrow)
    except MemoryError:  # Arrow's is an ArrowException too, and the file is not to blame
        raise
    except pa.ArrowException as error:
        raise UsageError(f"{path} is not a readable Parquet file: {error} Copy or export it again.") from None
    table = _tidy(path, header, columns)
    table.attrs["binary_numbers"] = [
        plain_name(field.name)
        for field in fields
        if pa.types.is_floating(field.type) or pa.types.is_decimal(field.type)
    ]
    return table


def _as_text(column: pa.ChunkedArray) -> pd.Series:
    """Through text, which loses no digit, a column is judged by the same rules in every format."""
    lines = range(1, len(column) + 1)
    try:
        return pd.Series(column.cast("string").fill_null(""), index=lines, dtype="str")
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid):  # lists, records and pictures
        return pd.Series("", index=lines, dtype="str")


def _read_text(path: Path, encoding: str, layout: Layout) -> pd.DataFrame:
    width = len(layout.names)
    with path.open(encoding=encoding) as file:  # counting lines is a hundred times as fast as reading their cells
        _check_size(path, sum(block.count("\n") for block in iter(lambda: file.read(2**20), "")), width)
    rows = _data_rows(path, records(path, encoding, layout.delimiter, strict=True), layout)
    chunks = [pd.DataFrame(columns=range(width), dtype="str")]
    while len(chunk := _next_chunk(rows, width)):
        chunks.append(chunk)
    columns = [column for _, column in pd.concat(chunks).items()]
    chunks.clear()
    table = _without_footer(path, _tidy(path, layout.names, columns))
    table.attrs["delimiter"] = layout.delimiter
    return table


def _next_chunk(rows: Iterator[Record], width: int) -> pd.DataFrame:
    lines, cells = [], []  # one flat list, because a list for each row keeps the garbage collector busy
    for line, row in islice(rows, CHUNK_CELLS // width):
        lines.append(line)
        cells += row
    return pd.DataFrame(np.array(cells, dtype=object).reshape(-1, width), index=lines, dtype="str")


def _data_rows(path: Path, rows: Iterator[Record], layout: Layout) -> Iterator[Record]:
    delimiter, header_line, header, is_in_file = layout
    width, short, last = len(header), [], 0
    for line, cells in rows:
        if line <= header_line or (cells == header and is_in_file):  # files that were joined repeat their header
            continue
        if len(cells) != width:
            if not "".join(cells).strip() or cells[0].startswith(("#", "```")):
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


def _tidy(path: Path, header: list[str], raw: list[pd.Series]) -> pd.DataFrame:
    """Empties `raw` column by column, so that the text is never in memory twice."""
    columns = {}
    filled = np.zeros(len(raw[0]) if raw else 0, dtype=bool)
    for position, name in enumerate(map(plain_name, header)):
        cells = raw.pop(0).str.strip()
        if name in columns:
            raise UsageError(f"{path} has two columns named '{name}'. Rename one of them.")
        if name or (cells != "").any():
            columns[name or f"unnamed: {position}"] = cells
            filled |= (cells.str.strip("-") != "").to_numpy()  # a row of dashes is a rule, or stands for units
    if not filled.all():
        for name in columns:
            columns[name] = columns[name][filled]
    table = pd.DataFrame(columns)
    table.attrs["as_written"] = {plain_name(name): name.strip() for name in header}
    return table


def _without_footer(path: Path, table: pd.DataFrame) -> pd.DataFrame:
    """Drop notes and totals below the data. A total would be the largest outlier of all."""
    for _ in range(min(FOOTER_ROWS, len(table) - 1)):
        row = table.iloc[-1]
        words = row[row != ""]
        is_note = len(row) > 2 and list(words.index) == [row.index[0]] and has_letters(words.iloc[0])
        markers = [name for name, word in words.items() if is_note or TOTAL.fullmatch(word)]
        if not any((table[name] == row[name]).sum() == 1 for name in markers):  # a word that recurs is a category
            break
        notice(f"Line {table.index[-1]} of {path} is left out: it is {'a note' if is_note else 'a total'}.")
        table = table.iloc[:-1]
    return table


def _check_size(path: Path, rows: int, columns: int) -> None:
    if columns > MAX_COLUMNS or rows * columns > MAX_CELLS:
        raise UsageError(
            f"{path} is past the limit of {MAX_COLUMNS:,} columns or {MAX_CELLS:,} cells. Use fewer columns or rows."
        )
