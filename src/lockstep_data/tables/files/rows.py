"""Picks the rows of data from a file's rows. Whatever else it leaves out, apart from headers, is named in a notice."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa

from lockstep import UsageError, notice
from lockstep_data.tables.files.layout import Layout, Wanted
from lockstep_data.tables.files.records import GAPS, Record
from lockstep_data.tables.names import has_letters, plain_name
from lockstep_data.tables.sheet import TEXT, Sheet, StoredNumber, column_names

CHUNK_CELLS = 500_000  # Python's strings are large, so only this many exist at once


def data_rows(path: Path, rows: Iterable[Record], layout: Layout, wanted: Wanted) -> Iterator[Record]:
    """Yield the rows below the header, each padded to its width."""
    width = len(layout.names)
    # If the first column is free text, a row with one cell is a sample, and neither a title nor a comment.
    begins_with_text = plain_name(layout.names[0]) == wanted.text and not wanted.as_version_2
    short_lines = []
    comment_lines = []
    last_line = 0
    below = (row for row in rows if row[0] > layout.line)
    for line, cells in _without_headings(path, below, layout, may_have_titles=width > 1 and not begins_with_text):
        if len(cells) != width:
            if not begins_with_text and _is_comment(cells, wanted):
                comment_lines.append(line)
                continue
            _check_can_be_padded(path, line, cells, layout)
            is_note = len(cells) == 1 and has_letters(cells[0])
            if len(cells) < width and not is_note:
                short_lines.append(line)
            cells = (cells + [""] * width)[:width]
        last_line = line
        yield line, cells

    if short_lines == [last_line]:
        raise UsageError(f"{path} seems cut off: line {last_line} has too few cells. Copy it again, or mend that line.")
    if short_lines:
        notice(
            f"{len(short_lines):,} rows of {path} are short, first on line {short_lines[0]}. "
            "Their last cells count as missing."
        )
    if comment_lines:
        notice(f"Comments in {path} left out: {len(comment_lines):,}, first on line {comment_lines[0]}.")


def _check_can_be_padded(path: Path, line: int, cells: list[str], layout: Layout) -> None:
    """Raise an error for a row of the wrong width, unless it only lacks its last cells or has extra empty ones."""
    width = len(layout.names)
    model_row = f"the header on line {layout.line}" if layout.names_are_in_file else "the first row"
    found = f"Line {line} of {path} has {len(cells)} cells, and {model_row} has {width}."
    if layout.delimiter in GAPS:  # there is no telling which cell is empty, or which holds a space
        raise UsageError(f"{found} Spaces separate them, so write ? for an empty cell, and quote text.")
    if "".join(cells[width:]).strip():
        raise UsageError(
            f"{found} Put quotes around a cell that holds the separator, such as a number with a decimal comma."
        )


def _is_comment(cells: list[str], wanted: Wanted) -> bool:
    if len(cells) == 1 or wanted.as_version_2:
        return cells[0].startswith(("#", "```"))
    return cells[0].startswith(("# ", "##"))  # with more cells behind it, #12 is an order's number and #fff a colour


def _without_headings(path: Path, rows: Iterator[Record], layout: Layout, may_have_titles: bool) -> Iterator[Record]:
    """Leave out empty rows, and each repeat of the header with the titles above it, as joined files have them."""
    waiting: list[Record] = []  # rows that are titles if a header follows
    title_lines: list[int] = []
    for line, cells in rows:
        if cells == layout.names and layout.names_are_in_file:
            title_lines += [title_line for title_line, _ in waiting]
            waiting = []
        elif may_have_titles and not any(cells[1:]) and has_letters("".join(cells[:1])):
            waiting.append((line, cells))
        elif "".join(cells).strip():
            yield from waiting
            yield line, cells
            waiting = []
    yield from waiting
    if title_lines:
        notice(
            f"Titles above a repeated header in {path} left out: {len(title_lines):,}, first on line {title_lines[0]}."
        )


def as_sheet(path: Path, header: list[str], rows: Iterator[Record], has_types: bool = False) -> Sheet:
    """Turn rows into columns. `has_types` says that some cells may be `StoredNumber`s."""
    width = len(header)
    lines: list[int] = []
    chunks: list[list[pa.Array]] = [[] for _ in range(width)]  # of each column
    is_stored = [np.zeros(0, dtype=bool)]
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
            is_stored.append(np.array([isinstance(cell, StoredNumber) for cell in cells]))

    # The chunks are popped, so that `Sheet.of` can free each column as it goes.
    columns = [pa.chunked_array(chunks.pop(0), TEXT) for _ in range(width)]
    sheet = Sheet.of(path, header, columns, np.array(lines))
    if not has_types:
        return sheet
    by_column = np.concatenate(is_stored).reshape(-1, width).T
    return replace(sheet, stored_numbers=dict(zip(column_names(header), by_column, strict=True)))


def without_underline(sheet: Sheet) -> Sheet:
    """Drop a row of dashes below the header."""
    if sheet.row_count and all(map(_begins_with_underline, sheet.columns.values())):
        return sheet.without([0])
    return sheet


def _begins_with_underline(column: pa.Array) -> bool:
    """Dashes that other rows have too stand for a missing value."""
    first = column[0].as_py()
    if not first:
        return True
    return not first.strip("-") and first not in column[1:100].to_pylist()
