"""Picks the rows of data from a file's rows. Whatever else it leaves out, apart from headers, is named in a notice."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa

from lockstep import UsageError, notice
from lockstep_examples.data.table_layout import Layout, Wanted, has_letters, plain_name
from lockstep_examples.data.table_records import GAPS, Record
from lockstep_examples.data.table_sheet import TEXT, Sheet, StoredNumber, column_names

CHUNK_CELLS = 500_000  # Python's strings are large, so only this many exist at once


def data_rows(path: Path, rows: Iterable[Record], layout: Layout, wanted: Wanted) -> Iterator[Record]:
    """Those below the header, each as wide as it. If the texts come first, a row with one cell is a sample."""
    delimiter, header_line, header, is_in_file = layout
    begins_with_text = plain_name(header[0]) == wanted.text and not wanted.as_version_2
    width = len(header)
    short, comments, last = [], [], 0
    below = (row for row in rows if row[0] > header_line)
    for line, cells in _without_headings(path, below, layout, may_have_titles=width > 1 and not begins_with_text):
        if len(cells) != width:
            if not begins_with_text and _is_comment(cells, wanted):
                comments.append(line)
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
    if comments:
        notice(f"Comments in {path} left out: {len(comments):,}, first on line {comments[0]}.")


def _is_comment(cells: list[str], wanted: Wanted) -> bool:
    """With more cells behind it, #12 is an order's number and #fff a colour."""
    return cells[0].startswith(("#", "```") if len(cells) == 1 or wanted.as_version_2 else ("# ", "##"))


def _without_headings(path: Path, rows: Iterator[Record], layout: Layout, may_have_titles: bool) -> Iterator[Record]:
    """Leave out empty rows, and each repeat of the header with the titles above it, as joined files have them."""
    waiting: list[Record] = []  # rows that are titles if a header follows
    titles: list[Record] = []
    for line, cells in rows:
        if cells == layout.names and layout.names_are_in_file:
            titles += waiting
            waiting = []
        elif may_have_titles and not any(cells[1:]) and has_letters("".join(cells[:1])):
            waiting.append((line, cells))
        elif "".join(cells).strip():
            yield from waiting
            yield line, cells
            waiting = []
    yield from waiting
    if titles:
        notice(f"Titles above a repeated header in {path} left out: {len(titles):,}, first on line {titles[0][0]}.")


def as_sheet(path: Path, header: list[str], rows: Iterator[Record], has_types: bool = False) -> Sheet:
    """`has_types` says that some cells may be `StoredNumber`s."""
    width = len(header)
    lines: list[int] = []
    chunks: list[list[pa.Array]] = [[] for _ in range(width)]
    marks = [np.zeros(0, dtype=bool)]
    while True:
        cells = []  # one flat list, because a list for each row keeps the garbage collector busy
        for line, row in islice(rows, CHUNK_CELLS // width):
            lines.append(line)
            cells += row
        if not cells:
            break
        for position, column in enumerate(chunks):
            column.append(pa.array(cells[position::width], TEXT))
        if has_types:
            marks.append(np.array([isinstance(cell, StoredNumber) for cell in cells]))
    columns = [pa.chunked_array(chunks.pop(0), TEXT) for _ in range(width)]
    sheet = Sheet.of(path, header, columns, np.array(lines))
    if not has_types:
        return sheet
    by_column = np.concatenate(marks).reshape(-1, width).T
    return replace(sheet, stored_numbers=dict(zip(column_names(header), by_column, strict=True)))


def without_underline(sheet: Sheet) -> Sheet:
    """Dashes below the header underline it, unless the other rows have such cells too."""
    is_underline = len(sheet.lines) and all(
        not (cell := text[0].as_py()) or (not cell.strip("-") and cell not in text[1:100].to_pylist())
        for text in sheet.columns.values()
    )
    return sheet.without([0] if is_underline else [])
