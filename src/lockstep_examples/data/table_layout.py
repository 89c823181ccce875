"""Finds the separator and the header of a table in a text file."""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from typing import IO, NamedTuple

from lockstep import UsageError, notice

HEADER_ROWS, HEADER_CHARACTERS = 200, 200_000  # how far down the header may be
DELIMITERS = "\t;|,"  # the comma is last, as it loses a tie: it also occurs in names and numbers
GAPS = (" ", "  ")  # columns that are lined up, with at least so many spaces between them
NUMBER = re.compile(r"[+-]?[0-9.,]*[0-9]\.?(e[+-]?[0-9]+)?", re.IGNORECASE)
STARTS_AS_NUMBER = re.compile(r"\W*[0-9]")  # so do amounts, numbers with a unit and most dates

Record = tuple[int, list[str]]  # the line on which a row begins, and its cells
Opener = Callable[[], IO[str]]
Header = bool | list[str] | None  # data.header


class Layout(NamedTuple):
    """How a file is laid out. The rows of data are those below `line`."""

    delimiter: str
    line: int
    names: list[str]
    names_are_in_file: bool = True


def plain_name(text: object) -> str:
    """The form in which names are compared: letter case, spacing and Unicode spelling do not count."""
    return " ".join(unicodedata.normalize("NFKC", str(text)).replace("\ufeff", "").casefold().split())


def has_letters(text: str) -> bool:
    return any(map(str.isalpha, text))


def records(path: Path, opened: Opener, delimiter: str, strict: bool) -> Iterator[Record]:
    with opened() as file:
        lines: Iterator[str] = file
        if delimiter in GAPS:
            gap = re.compile(rf"[ \t]*(\t|{delimiter})[ \t]*")
            delimiter = " " if delimiter == " " else "\t"
            lines = (gap.sub(delimiter, line.strip()) for line in file)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
        line = 1
        try:
            for cells in reader:
                yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise UsageError(
                f"Cannot read line {line} of {path}: {error}. Look there for a quote that is not closed."
            ) from None


def find_layout(path: Path, opened: Opener, expected: Collection[str], header: Header, optional: str | None) -> Layout:
    """The header is the row that shows most of the `expected` names, and then most words."""
    with opened() as file:
        start = "".join(file.readlines(HEADER_CHARACTERS) + list(islice(file, 5)))
    opened = partial(io.StringIO, start, newline="")
    starts = {delimiter: _first_rows(path, opened, delimiter) for delimiter in (*DELIMITERS, *GAPS)}
    if not any(starts.values()):
        raise UsageError(f"{path} has no header. It needs the names of the columns, then one row for each sample.")
    neatest = max(starts, key=lambda delimiter: _neatness(starts[delimiter]))
    if isinstance(header, list):  # a file that has two of these names as its header needs none given
        found = _best_row(starts, list(filter(has_letters, header)), neatest, least=2)
    else:
        found = None if header is False else _best_row(starts, expected, neatest, least=1)
    if found is None and (header is False or isinstance(header, list)):
        return _without_header(path, neatest, starts[neatest], header or [], optional)
    found = found or Layout(neatest, *_full_rows(starts[neatest])[0])
    if header is None and _is_data(found, starts[found.delimiter]):
        first = " ".join(_full_rows(starts[found.delimiter])[0][1])[:60]
        raise UsageError(
            f"{path} seems to have no header: it begins with {first!r}. Name its columns with data.header=[a,b,c], or "
            f"number them from 0 with data.header=false. If line {found.line} is the header, set data.header=true."
        )
    return found


def _first_rows(path: Path, opened: Opener, delimiter: str) -> list[Record]:
    rows = []
    with suppress(UsageError):  # the wrong delimiter misplaces the quotes
        for line, cells in islice(records(path, opened, delimiter, strict=False), HEADER_ROWS):
            if any(map(plain_name, cells)):
                rows.append((line, cells))
    return rows


def _full_rows(rows: list[Record]) -> list[Record]:
    """Those with the most common number of cells, so no titles, comments or notes."""
    rows = [(line, cells) for line, cells in rows if not cells[0].startswith("# ")] or rows
    widths = Counter(len(cells) for _, cells in rows)
    width = max(widths, key=lambda width: (widths[width], width), default=0)
    return [(line, cells) for line, cells in rows if len(cells) == width]


def _neatness(rows: list[Record]) -> tuple[bool, int, int]:
    """The right delimiter gives rows of one width, and sets most numbers free."""
    full = [cells for _, cells in _full_rows(rows) if len(cells) > 1]
    numbers = sum(bool(NUMBER.fullmatch(cell.strip())) for cells in full for cell in cells)
    return len(full) > 0.9 * len(rows), numbers, len(full)


def _best_row(starts: dict[str, list[Record]], expected: Collection[str], neatest: str, least: int) -> Layout | None:
    def score(row: Layout) -> tuple[int, bool, int]:
        words = {plain_name(cell) for cell in row.names}
        return len(words.intersection(expected)), row.delimiter not in GAPS, sum(map(has_letters, words))

    rows = [Layout(delimiter, *record) for delimiter in DELIMITERS for record in starts[delimiter]]
    if neatest in GAPS:  # any title has spaces, so here the header must be as wide as the data
        rows += [Layout(gap, *record) for gap in (neatest, *GAPS) for record in _full_rows(starts[gap])]
    best = max(rows, key=score, default=None)
    return best if best and score(best)[0] >= least else None


def _without_header(path: Path, delimiter: str, rows: list[Record], names: list[str], optional: str | None) -> Layout:
    line, cells = _full_rows(rows)[0]
    if line > rows[0][0]:
        notice(f"The lines of {path} above line {line} are left out: they do not have its {len(cells)} cells.")
    if len(cells) == len(names) - 1:
        names = [name for name in names if name != optional]
    if names and (len(cells) < len(names) or any(map(str.strip, cells[len(names) :]))):
        raise UsageError(
            f"Line {line} of {path} has {len(cells)} cells, and data.header stands for {len(names)} columns. "
            "Give one name for each cell."
        )
    return Layout(delimiter, line - 1, names or [str(position) for position in range(len(cells))], False)


def _is_data(header: Layout, rows: list[Record]) -> bool:
    """Whether the row looks like those around it: numbers where they have numbers, or else words that they repeat."""
    others = [cells for _, cells in _full_rows(rows) if cells != header.names]  # joined files repeat their header
    if not others or _is_scale(header.names):
        return False
    over_numbers, repeated = [], []
    for name, column in zip(header.names, zip(*others, strict=True), strict=False):
        filled = [cell for cell in column if any(map(str.isalnum, cell))]
        if any(map(str.isalnum, name)) and filled:  # "?" and "" say nothing
            repeated.append(name in column)
            if sum(bool(STARTS_AS_NUMBER.match(cell)) for cell in filled) > len(filled) / 2:
                over_numbers.append(bool(STARTS_AS_NUMBER.match(name)) or plain_name(name) in ("na", "nan"))
    return all(over_numbers) if over_numbers else sum(repeated) > len(repeated) / 2


def _is_scale(names: list[str]) -> bool:
    """Columns can be named by rising years, or be numbered 0, 1, 2."""
    numbers = [int(name) for name in names if name.strip().isdecimal()]
    if len(numbers) < max(2, sum(bool(STARTS_AS_NUMBER.match(name)) for name in names)):
        return False
    steps = {after - before for before, after in pairwise(numbers)}
    return steps == {1} or (min(steps) > 0 and numbers[0] >= 1800 and numbers[-1] <= 2100)
