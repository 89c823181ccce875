"""Cuts the text of a table into rows of cells, and tells how it is quoted."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from enum import Enum, auto
from itertools import islice
from pathlib import Path
from typing import IO, NamedTuple

import clevercsv

from lockstep import UsageError, notice

GAPS = (" ", "  ")  # columns that are lined up, with at least so many spaces between them
SELDOM_IN_TEXT = ("\t", "|")  # so files with these separators are often written without any quoting
LONGEST_CELL = 2**31 - 1
EXCERPT_ROWS, EXCERPT_CHARACTERS = 50, 200_000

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
    """A quoting must fit the whole file. Where no quoting fits too, CleverCSV decides."""
    standard = Dialect(delimiter)
    if not _has(opened, '"'):
        return standard
    quoted = [standard, Dialect(delimiter, Quoting.BACKSLASH)] if _has(opened, '\\"') else [standard]
    if len(quoted) == 1 and delimiter not in SELDOM_IN_TEXT:
        return standard
    fitting = next((each for each in quoted if _fits(path, opened, each)), None)
    if delimiter not in SELDOM_IN_TEXT or (fitting and fitting != standard):
        return fitting or standard
    unquoted = Dialect(delimiter, Quoting.NONE)
    if fitting is None:
        return standard if _quotes_its_header(opened, delimiter) else unquoted
    found = clevercsv.Detector().detect(_excerpt(path, opened, standard), delimiters=[delimiter])
    return unquoted if found and found.delimiter == delimiter and not found.quotechar else standard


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


def _quotes_its_header(opened: Opener, delimiter: str) -> bool:
    """Then the file does use quotes, and is damaged or cut off."""
    with opened() as file:
        cells = file.readline().strip().split(delimiter)
    return all(re.fullmatch('"[^"]*"', cell) for cell in cells)


def _excerpt(path: Path, opened: Opener, dialect: Dialect) -> str:
    """The rows that tell most, from anywhere in the file, since CleverCSV would take minutes for all of it."""
    telling: dict[str, list[str]] = {"several lines": [], "quotes": [], "plain": []}
    with opened() as file:
        for _, cells in records(path, opened, dialect):
            count = 1 + sum(len(re.findall("\r\n?|\n", cell)) for cell in cells)
            text = "".join(islice(file, count))
            rows = telling["several lines" if count > 1 else "quotes" if '"' in text else "plain"]
            if (
                len(rows) < EXCERPT_ROWS
                and len(cells) > 1
                and (not rows or len(text) < EXCERPT_CHARACTERS / EXCERPT_ROWS)
            ):
                rows.append(text.rstrip("\r\n") + "\n")
    return "".join([*telling["plain"], *telling["quotes"], *telling["several lines"]])


def check_no_rows_are_joined(path: Path, opened: Opener, dialect: Dialect, row: Record) -> None:
    """`row` has a cell of several lines. That is in doubt if each line of the file would also be a whole row."""
    start, cells = row
    with opened() as file:
        widths = Counter(line.count(dialect.delimiter) + 1 for line in islice(file, start - 1, None) if line.strip())
    if len(cells) == 1 or set(widths) != {len(cells)}:
        return
    end = start + max(len(io.StringIO(cell, newline="").readlines()) for cell in cells) - 1
    found = f"A quote on line {start} of {path} is closed only on line {end}"
    if end - start > 1:
        raise UsageError(
            f"{found}, and the lines between look like rows. If they are, put the two cells that have a quote in "
            'quotes, and double those inside: "12"" pizza". Or save the table as Parquet or JSON Lines.'
        )
    notice(f"{found}, so the two lines are one row.")
