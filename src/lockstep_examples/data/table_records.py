"""Cuts the text of a table into rows of cells, and tells how it is quoted."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from enum import Enum, auto
from itertools import islice
from pathlib import Path
from typing import IO, NamedTuple

import clevercsv

from lockstep import UsageError, notice

GAPS = (" ", "  ")  # columns that are lined up, with at least so many spaces between them
SELDOM_IN_TEXT = ("\t", "|")  # so files with these separators are often written without any quoting
LONGEST_CELL = 2**31 - 1
EXCERPT_ROWS = 50  # of each kind
EXCERPT_ROW_CHARACTERS = 4000  # a longer row is taken only as the first of its kind

Record = tuple[int, list[str]]  # the line on which a row begins, and its cells
Opener = Callable[[], IO[str]]


class Quoting(Enum):
    DOUBLED = auto()  # the standard: "say ""hi"""
    BACKSLASH = auto()  # R's write.table: "say \"hi\""
    NONE = auto()  # a quote is a character like any other


class Dialect(NamedTuple):
    delimiter: str
    quoting: Quoting = Quoting.DOUBLED


def records(path: Path, opened: Opener, dialect: Dialect, strict: bool = True) -> Iterator[Record]:
    csv.field_size_limit(LONGEST_CELL)
    delimiter = dialect.delimiter
    with opened() as file:
        lines: Iterable[str] = file
        if delimiter in GAPS:
            gap = re.compile(rf"[ \t]*(\t|{delimiter})[ \t]*")
            delimiter = " " if delimiter == " " else "\t"
            lines = (gap.sub(delimiter, line.strip()) for line in lines)
        if dialect.quoting is Quoting.BACKSLASH:  # csv's `escapechar` would also remove every other backslash
            lines = (line.replace('\\"', '""') for line in lines)
        quote = None if dialect.quoting is Quoting.NONE else '"'
        reader = csv.reader(lines, delimiter=delimiter, quotechar=quote, skipinitialspace=True, strict=strict)
        line = 1
        try:
            for cells in reader:
                yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise UsageError(
                f"Cannot read line {line} of {path}: {error}. Look there for a quote that is not closed."
            ) from None


def find_dialect(path: Path, opened: Opener, delimiter: str) -> Dialect:
    """What fits the whole file. Where both the standard and no quoting do, CleverCSV decides."""
    standard, backslash, unquoted = (Dialect(delimiter, quoting) for quoting in Quoting)
    may_be_unquoted = delimiter in SELDOM_IN_TEXT and _has(opened, '"')
    may_be_escaped = _has(opened, '\\"')
    if not (may_be_unquoted or may_be_escaped):
        return standard
    if _fits(path, opened, standard):
        if not may_be_unquoted:
            return standard
        found = clevercsv.Detector().detect(_excerpt(path, opened, standard), delimiters=[delimiter])
        return unquoted if found and found.delimiter == delimiter and not found.quotechar else standard
    if may_be_escaped and _fits(path, opened, backslash):
        return backslash
    return unquoted if may_be_unquoted and not _is_quoted_and_damaged(path, opened, standard) else standard


def _is_quoted_and_damaged(path: Path, opened: Opener, standard: Dialect) -> bool:
    """Whether a file that the standard does not fit relies on quotes all the same, as one that was cut off."""
    with opened() as file:
        if all(re.fullmatch('"[^"]*"', cell) for cell in file.readline().strip().split(standard.delimiter)):
            return True
    widths = _widths(opened, standard.delimiter)
    if len(set(widths)) == 1:
        return False
    with suppress(UsageError):
        if any(_line_breaks(cells) for _, cells in records(path, opened, standard)):
            return True
    return widths[-1] < max(widths)


def _widths(opened: Opener, delimiter: str, first_line: int = 1) -> list[int]:
    """The number of cells in each line that is not empty, if a quote means nothing."""
    with opened() as file:
        return [line.count(delimiter) + 1 for line in islice(file, first_line - 1, None) if line.strip()]


def _has(opened: Opener, text: str) -> bool:
    with opened() as file:
        return any(text in line for line in file)


def _fits(path: Path, opened: Opener, dialect: Dialect) -> bool:
    try:
        for _ in records(path, opened, dialect):
            pass
    except UsageError:
        return False
    return True


def _excerpt(path: Path, opened: Opener, dialect: Dialect) -> str:
    """The rows that tell most, from anywhere in the file, since CleverCSV would take minutes for all of it."""
    telling: dict[str, list[str]] = {"several lines": [], "quotes": [], "plain": []}
    with opened() as file:
        for _, cells in records(path, opened, dialect):
            count = 1 + _line_breaks(cells)
            text = "".join(islice(file, count))
            rows = telling["several lines" if count > 1 else "quotes" if '"' in text else "plain"]
            has_room = not rows or (len(rows) < EXCERPT_ROWS and len(text) < EXCERPT_ROW_CHARACTERS)
            if has_room and len(cells) > 1:
                rows.append(text.replace("\0", "").rstrip("\r\n") + "\n")  # it refuses a NUL
    return "".join([*telling["plain"], *telling["quotes"], *telling["several lines"]])


def checked_records(path: Path, opened: Opener, dialect: Dialect, first_row: int) -> Iterator[Record]:
    """As `records`. Two stray quotes join all lines between them, so rows of several lines do not pass in silence.

    `first_row` is the line on which the data begins.
    """
    spans = []  # the first and the last line of each
    for line, cells in records(path, opened, dialect):
        if breaks := _line_breaks(cells):
            spans.append((line, line + breaks))
        yield line, cells
    if not spans:
        return
    start, end = max(spans, key=lambda span: span[1] - span[0])
    widths = set(_widths(opened, dialect.delimiter, first_row))
    with opened() as file:
        filled = sum(bool(line.strip()) for line in islice(file, start - 1, end))
    if filled > 2 and len(widths) == 1 and widths != {1}:
        raise UsageError(
            f"A quote on line {start} of {path} is closed only on line {end}, and the lines between look like rows. "
            'If they are, put the two cells that have a quote in quotes, and double those inside: "12"" pizza". '
            "Or save the table as Parquet or JSON Lines."
        )
    notice(
        f"Rows of {path} with a quoted cell of several lines: {len(spans):,}. The longest is lines {start} to {end}."
    )


def _line_breaks(cells: list[str]) -> int:
    text = " ".join(cells)
    return len(re.findall(r"\r\n?|\n", text)) if "\n" in text or "\r" in text else 0
