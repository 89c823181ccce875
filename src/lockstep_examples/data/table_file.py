"""Reads a CSV, TSV or Parquet file, as people save them, into a frame of text."""

import codecs
import csv
import re
import unicodedata
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from lockstep import UsageError, notice

MAX_BYTES = 4 * 2**30
MAX_CELLS = 500_000_000
MAX_COLUMNS = 10_000
HEADER_ROWS = 200  # how far down the header may be
FOOTER_ROWS = 20
CHUNK_CELLS = 500_000  # Python's strings are large, so only this many exist at once
DELIMITERS = "\t;|,"  # the comma is last, as it loses a tie: it also occurs in names and numbers
TOTAL = re.compile(r"(grand )?totals?:?|sum(me)?:?|gesamt:?", re.IGNORECASE)


def plain_name(text: object) -> str:
    """The form in which names are compared: letter case, spacing and Unicode spelling do not count."""
    return " ".join(unicodedata.normalize("NFKC", str(text)).replace("\ufeff", "").casefold().split())


def read_table(path: Path, names: Collection[str], encoding: str | None = None) -> pd.DataFrame:
    """Return the rows that are not empty, indexed by their line in the file, with plain names and stripped cells.

    `names` are columns to expect. They show which row is the header and which character separates the cells.
    """
    try:
        if (size := path.stat().st_size) > MAX_BYTES:
            raise UsageError(f"{path} has {size:,} bytes, and the limit is {MAX_BYTES:,}. Use a sample of its rows.")
        with path.open("rb") as file:
            start = file.read(1024)
        if start.startswith(b"PAR1"):
            table = _read_parquet(path)
        elif start.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
            raise UsageError(f"{path} is a workbook or an archive. Save or unpack it as CSV, TSV or Parquet.")
        else:
            table = _read_text(path, names, encoding or _unicode_encoding(start))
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
    except pa.ArrowException as error:
        raise UsageError(f"{path} is not a readable Parquet file: {error} Copy or export it again.") from None
    return _tidy(path, header, columns)


def _as_text(column: pa.ChunkedArray) -> pd.Series:
    """Through text, which loses no digit, a column is judged by the same rules in every format."""
    lines = range(1, len(column) + 1)
    try:
        return pd.Series(column.cast("string").fill_null(""), index=lines, dtype="str")
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid):  # lists, records and pictures
        return pd.Series("", index=lines, dtype="str")


def _unicode_encoding(start: bytes) -> str | None:
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if start.count(0) > len(start) / 4:  # UTF-16 without its mark: every other byte of ASCII is zero
        return "utf-16-le" if start[1::2].count(0) > start[::2].count(0) else "utf-16-be"
    return None


def _read_text(path: Path, names: Collection[str], encoding: str | None) -> pd.DataFrame:
    try:
        if encoding:
            return _read_delimited(path, names, encoding)
        with suppress(UnicodeError):
            return _read_delimited(path, names, "utf-8-sig")
        notice(f"{path} is not UTF-8, so it is read as Windows-1252. If its letters look wrong, set data.encoding.")
        return _read_delimited(path, names, "cp1252")
    except (UnicodeError, LookupError) as error:
        raise UsageError(f"Cannot read {path} as text: {error}. Set data.encoding, or save it as UTF-8.") from None


def _records(path: Path, encoding: str, delimiter: str, strict: bool) -> Iterator[tuple[int, list[str]]]:
    with path.open(encoding=encoding, newline="") as file:
        reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=strict)
        line = 1
        try:
            for cells in reader:
                yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise UsageError(
                f"Cannot read line {line} of {path}: {error}. Look there for a quote that is not closed."
            ) from None


def _find_header(path: Path, names: Collection[str], encoding: str) -> tuple[str, int, list[str]]:
    """Pick the delimiter and the row that show most of `names`, and then most words."""
    candidates = []
    for delimiter in DELIMITERS:
        with suppress(UsageError):  # the wrong delimiter misplaces the quotes
            for line, cells in islice(_records(path, encoding, delimiter, strict=False), HEADER_ROWS):
                words = {plain_name(cell) for cell in cells}
                score = len(words.intersection(names)), sum(map(_has_letters, words))
                if any(words):
                    candidates.append((score, (delimiter, line, cells)))
    if not candidates:
        raise UsageError(f"{path} has no header. It needs the names of the columns, then one row for each sample.")
    return max(candidates, key=lambda candidate: candidate[0])[1]


def _read_delimited(path: Path, names: Collection[str], encoding: str) -> pd.DataFrame:
    delimiter, header_line, header = _find_header(path, names, encoding)
    width = len(header)
    _check_size(path, 1, width)
    rows = _data_rows(path, _records(path, encoding, delimiter, strict=True), header_line, header)
    chunks = [pd.DataFrame(columns=range(width), dtype="str")]
    while len(chunk := _next_chunk(rows, width)):
        chunks.append(chunk)
        _check_size(path, chunk.index[-1], width)
    columns = [column for _, column in pd.concat(chunks).items()]
    chunks.clear()
    table = _without_footer(path, _tidy(path, header, columns))
    table.attrs["delimiter"] = delimiter
    return table


def _next_chunk(rows: Iterator[tuple[int, list[str]]], width: int) -> pd.DataFrame:
    lines, cells = [], []  # one flat list, because a list for each row keeps the garbage collector busy
    for line, row in islice(rows, CHUNK_CELLS // width):
        lines.append(line)
        cells += row
    return pd.DataFrame(np.array(cells, dtype=object).reshape(-1, width), index=lines, dtype="str")


def _data_rows(
    path: Path, records: Iterator[tuple[int, list[str]]], header_line: int, header: list[str]
) -> Iterator[tuple[int, list[str]]]:
    width, short, last = len(header), [], 0
    for line, cells in records:
        if line <= header_line or cells == header:  # files that were joined repeat their header
            continue
        if len(cells) != width:
            if not "".join(cells).strip() or cells[0].startswith(("#", "```")):
                continue
            if "".join(cells[width:]).strip():
                raise UsageError(
                    f"Line {line} of {path} has {len(cells)} cells, and the header on line {header_line} has {width}. "
                    "Put quotes around a cell that holds the separator, such as a number with a decimal comma."
                )
            if len(cells) < width and (len(cells) > 1 or not _has_letters(cells[0])):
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
    return pd.DataFrame(columns)


def _without_footer(path: Path, table: pd.DataFrame) -> pd.DataFrame:
    """Drop notes and totals below the data. A total would be the largest outlier of all."""
    for _ in range(min(FOOTER_ROWS, len(table) - 1)):
        row = table.iloc[-1]
        words = row[row != ""]
        is_note = len(row) > 2 and list(words.index) == [row.index[0]] and _has_letters(words.iloc[0])
        markers = [name for name, word in words.items() if is_note or TOTAL.fullmatch(word)]
        if not any((table[name] == row[name]).sum() == 1 for name in markers):  # a word that recurs is a category
            break
        notice(f"Line {table.index[-1]} of {path} is left out: it is {'a note' if is_note else 'a total'}.")
        table = table.iloc[:-1]
    return table


def _has_letters(text: str) -> bool:
    return any(map(str.isalpha, text))


def _check_size(path: Path, rows: int, columns: int) -> None:
    if columns > MAX_COLUMNS or rows * columns > MAX_CELLS:
        raise UsageError(
            f"{path} is past the limit of {MAX_COLUMNS:,} columns or {MAX_CELLS:,} cells. Use fewer columns or rows."
        )
