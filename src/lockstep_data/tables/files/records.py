"""Cuts the text of a table into records, which are rows of cells, and detects how it is quoted."""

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

GAPS = (" ", "  ")  # the delimiters of columns that are lined up, with at least so many spaces between them
SELDOM_IN_TEXT = ("\t", "|")  # so files with these delimiters are often written without any quoting
LONGEST_CELL = 2**31 - 1
EXCERPT_ROWS = 50  # of each kind
EXCERPT_ROW_CHARACTERS = 4000  # a longer row is taken only as the first of its kind

# The line on which a row begins, and its cells. A plain pair, since one is made for each row of a large file.
Record = tuple[int, list[str]]
Opener = Callable[[], IO[str]]  # opens the file anew, in its encoding


class Quoting(Enum):
    DOUBLED = auto()  # the standard: "say ""hi"""
    BACKSLASH = auto()  # R's write.table: "say \"hi\""
    NONE = auto()  # a quote is a character like any other


class Dialect(NamedTuple):
    delimiter: str
    quoting: Quoting = Quoting.DOUBLED


def records(path: Path, opened: Opener, dialect: Dialect, strict: bool = True) -> Iterator[Record]:
    """Yield every row of the file. With `strict`, a misplaced quote is an error."""
    csv.field_size_limit(LONGEST_CELL)
    delimiter = dialect.delimiter
    with opened() as file:
        lines: Iterable[str] = file
        if delimiter in GAPS:  # csv takes a single character, so each gap is replaced by one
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


def checked_records(path: Path, opened: Opener, dialect: Dialect, first_row: int) -> Iterator[Record]:
    """As `records`, and report the rows of several lines, since two stray quotes join all the lines between them.

    `first_row` is the line on which the data begins.
    """
    spans = []  # the lines of each such row
    for line, cells in records(path, opened, dialect):
        breaks = _line_breaks(cells)
        if breaks:
            spans.append(range(line, line + breaks + 1))
        yield line, cells
    if not spans:
        return

    longest = max(spans, key=len)
    start = longest[0]
    end = longest[-1]
    widths = set(_widths(opened, dialect.delimiter, first_row))
    with opened() as file:
        filled_lines = sum(bool(line.strip()) for line in islice(file, start - 1, end))
    if filled_lines > 2 and len(widths) == 1 and widths != {1}:
        raise UsageError(
            f"A quote on line {start} of {path} is closed only on line {end}, and the lines between look like rows. "
            'If they are, put the two cells that have a quote in quotes, and double those inside: "12"" pizza". '
            "Or save the table as Parquet or JSON Lines."
        )
    notice(
        f"Rows of {path} with a quoted cell of several lines: {len(spans):,}. The longest is lines {start} to {end}."
    )


def find_dialect(path: Path, opened: Opener, delimiter: str) -> Dialect:
    """Return the quoting that fits the whole file. Where both the standard and no quoting fit, CleverCSV decides."""
    standard = Dialect(delimiter, Quoting.DOUBLED)
    backslash = Dialect(delimiter, Quoting.BACKSLASH)
    unquoted = Dialect(delimiter, Quoting.NONE)
    may_be_unquoted = delimiter in SELDOM_IN_TEXT and _contains(opened, '"')
    may_be_escaped = _contains(opened, '\\"')
    if not (may_be_unquoted or may_be_escaped):
        return standard
    if _fits(path, opened, standard):
        if may_be_unquoted and _looks_unquoted(path, opened, standard):
            return unquoted
        return standard
    if may_be_escaped and _fits(path, opened, backslash):
        return backslash
    if may_be_unquoted and not _is_quoted_and_damaged(path, opened, standard):
        return unquoted
    return standard


def _looks_unquoted(path: Path, opened: Opener, standard: Dialect) -> bool:
    found = clevercsv.Detector().detect(_excerpt(path, opened, standard), delimiters=[standard.delimiter])
    return found is not None and found.delimiter == standard.delimiter and not found.quotechar


def _is_quoted_and_damaged(path: Path, opened: Opener, standard: Dialect) -> bool:
    """Whether a file that the standard does not fit relies on quotes all the same, as one that was cut off does."""
    with opened() as file:
        first_cells = file.readline().strip().split(standard.delimiter)
    if all(re.fullmatch('"[^"]*"', cell) for cell in first_cells):
        return True
    widths = _widths(opened, standard.delimiter)
    if len(set(widths)) == 1:
        return False
    with suppress(UsageError):
        if any(_line_breaks(cells) for _, cells in records(path, opened, standard)):
            return True
    return widths[-1] < max(widths)


def _widths(opened: Opener, delimiter: str, first_line: int = 1) -> list[int]:
    """Return the number of cells in each non-empty line, as if a quote meant nothing."""
    with opened() as file:
        return [line.count(delimiter) + 1 for line in islice(file, first_line - 1, None) if line.strip()]


def _contains(opened: Opener, text: str) -> bool:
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
    """Return a few rows of each kind from anywhere in the file, since CleverCSV would take minutes for all of it."""
    plain: list[str] = []
    with_quotes: list[str] = []
    of_several_lines: list[str] = []
    with opened() as file:
        for _, cells in records(path, opened, dialect):
            line_count = 1 + _line_breaks(cells)
            text = "".join(islice(file, line_count))
            if line_count > 1:
                rows = of_several_lines
            elif '"' in text:
                rows = with_quotes
            else:
                rows = plain
            has_room = not rows or (len(rows) < EXCERPT_ROWS and len(text) < EXCERPT_ROW_CHARACTERS)
            if has_room and len(cells) > 1:
                rows.append(text.replace("\0", "").rstrip("\r\n") + "\n")  # CleverCSV refuses a NUL
    return "".join(plain + with_quotes + of_several_lines)


def _line_breaks(cells: list[str]) -> int:
    text = " ".join(cells)
    if "\n" not in text and "\r" not in text:  # nearly every row, and much faster than the pattern
        return 0
    return len(re.findall(r"\r\n?|\n", text))
