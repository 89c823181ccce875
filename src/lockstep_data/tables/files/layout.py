"""Finds the delimiter and the header of a table in a text file."""

import io
import re
from collections import Counter
from collections.abc import Collection, Iterable
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple

from lockstep import UsageError, notice
from lockstep_data.tables.files.records import GAPS, SELDOM_IN_TEXT, Dialect, Opener, Record, find_dialect, records
from lockstep_data.tables.names import NUMBER, has_letters, plain_name

# How far down the header may be.
HEADER_ROWS = 200
HEADER_CHARACTERS = 200_000
DELIMITERS = "\t;|,"  # the comma is last, so that it loses a tie: it also occurs in names and numbers
STARTS_AS_NUMBER = re.compile(r"\W*[0-9]")  # so do amounts, numbers with a unit and most dates

Header = bool | list[str] | None  # data.header


class Wanted(NamedTuple):
    """What is known of a table before it is read."""

    names: Collection[str]  # of columns to expect. They show which row is the header, and what separates the cells.
    header: Header = None
    optional: str | None = None  # a name in `header` whose column may be lacking
    text: str | None = None  # a column of free text, whose cells are never taken for comments or titles
    # For a stored run's own file: standard quotes, any short row with # as a comment, and a workbook's cells as text.
    as_version_2: bool = False


class Layout(NamedTuple):
    """How a file is laid out. The rows of data are those below `line`."""

    delimiter: str
    line: int
    names: list[str]
    names_are_in_file: bool = True


class _Neatness(NamedTuple):
    """How well a delimiter cuts the first rows. Larger is better, and an earlier field counts first."""

    gives_even_rows: bool
    keeps_texts_whole: bool
    numbers: int  # of cells that are a number and nothing else
    full_rows: int


class _HeaderScore(NamedTuple):
    """How much a row looks like the header. Larger is better, and an earlier field counts first."""

    expected_names: int
    has_visible_delimiter: bool
    words: int


def find_layout(path: Path, opened: Opener, wanted: Wanted) -> tuple[Layout, Dialect]:
    """Cut the start of the file by each delimiter, and take the one under which the header shows best."""
    with opened() as file:
        start = "".join(file.readlines(HEADER_CHARACTERS) + list(islice(file, 5)))
    dialects = {delimiter: Dialect(delimiter) for delimiter in (*DELIMITERS, *GAPS)}

    # The wrong quoting would garble the first rows, so it is detected now for each delimiter that may need another.
    in_doubt = list(dialects) if '\\"' in start else SELDOM_IN_TEXT
    detected_early = [delimiter for delimiter in in_doubt if 2 * start.count(delimiter) > start.count("\n")]
    if not wanted.as_version_2:
        for delimiter in detected_early:
            dialects[delimiter] = find_dialect(path, opened, delimiter)

    open_start = partial(io.StringIO, start, newline="")
    starts = {}
    for delimiter, dialect in dialects.items():
        starts[delimiter] = first_rows(records(path, open_start, dialect, strict=False))
    layout = find_header(path, starts, wanted, is_quoted=start.startswith('"'))
    if layout.delimiter in detected_early or wanted.as_version_2:
        return layout, dialects[layout.delimiter]
    return layout, find_dialect(path, opened, layout.delimiter)


def first_rows(rows: Iterable[Record]) -> list[Record]:
    """Return the non-empty rows among which the header may be."""
    return [(line, cells) for line, cells in islice(rows, HEADER_ROWS) if any(map(plain_name, cells))]


def find_header(path: Path, starts: dict[str, list[Record]], wanted: Wanted, is_quoted: bool = False) -> Layout:
    """Return the row that shows most of the wanted names, and among those the one with most words.

    `starts` has the first rows under each delimiter. `is_quoted` says that the file begins with a quote.
    """
    header = wanted.header
    if not any(starts.values()):
        raise UsageError(f"{path} has no header. It needs the names of the columns, then one row for each sample.")
    neatest = max(starts, key=lambda delimiter: _neatness(delimiter, starts[delimiter], wanted))

    if header is False:
        return _without_header(path, neatest, starts[neatest], [], wanted.optional)
    if isinstance(header, list):
        # A file whose header has two of the given names does not need them.
        found = _best_row(starts, list(filter(has_letters, header)), neatest, least=2)
        if found is None:
            return _without_header(path, neatest, starts[neatest], header, wanted.optional)
    else:
        found = _best_row(starts, wanted.names, neatest, least=1)
        if found is None:
            found = Layout(neatest, *_full_rows(starts[neatest])[0])

    rows = starts[found.delimiter]
    # Between commas, a decimal comma gives a cell too many as well. R, which writes row names, quotes its header.
    if (is_quoted or found.delimiter != ",") and _has_row_names(found, rows):
        notice(f"The header of {path} has one cell fewer than its rows, so their first cells count as row names.")
        found = found._replace(names=["", *found.names])
    if header is None and _is_data(found, rows):
        _, first_cells = _full_rows(rows)[0]
        first = " ".join(first_cells)[:60]
        raise UsageError(
            f"{path} seems to have no header: it begins with {first!r}. Name its columns with data.header=[a,b,c], or "
            f"number them from 0 with data.header=false. If line {found.line} is the header, set data.header=true."
        )
    _report_rows_above(path, found, rows)
    return found


def _report_rows_above(path: Path, header: Layout, rows: list[Record]) -> None:
    """Titles are left out in silence, but a row that fills every column may be data."""
    width = len(header.names)
    above = [line for line, cells in rows if line < header.line and sum(map(bool, cells)) == width]
    if above and width > 1:
        notice(f"Line {header.line} of {path} is the header. {len(above):,} rows above it are left out.")


def _has_row_names(header: Layout, rows: list[Record]) -> bool:
    """Whether each row begins with a name of its own that the header has no cell for, as with R's write.table."""
    below = [cells for line, cells in rows if line > header.line]
    if len(below) < 2 or any(len(cells) != len(header.names) + 1 for cells in below):
        return False
    names = [cells[0] for cells in below]
    has_last_cells = any(cells[-1].strip() for cells in below)  # and not just a delimiter at the end
    return len(set(names)) == len(names) and has_last_cells


def _full_rows(rows: list[Record]) -> list[Record]:
    """Return the rows with the most common number of cells, which leaves out titles, comments and notes."""
    uncommented = [(line, cells) for line, cells in rows if not cells[0].startswith("# ")]
    if uncommented:
        rows = uncommented
    widths = Counter(len(cells) for _, cells in rows)
    commonest = max(widths, key=lambda width: (widths[width], width), default=0)
    return [(line, cells) for line, cells in rows if len(cells) == commonest]


def _neatness(delimiter: str, rows: list[Record], wanted: Wanted) -> _Neatness:
    full = [cells for _, cells in _full_rows(rows) if len(cells) > 1]
    numbers = 0
    for cells in full:
        numbers += sum(bool(NUMBER.fullmatch(cell.strip())) for cell in cells)
    cuts_texts = wanted.text is not None and delimiter in GAPS
    is_even = len(full) > 0.9 * len(rows)
    return _Neatness(is_even, is_even and not cuts_texts, numbers, len(full))


def _best_row(starts: dict[str, list[Record]], expected: Collection[str], neatest: str, least: int) -> Layout | None:
    """Return the likeliest header under any delimiter, if it has at `least` so many of the `expected` names."""

    def score(row: Layout) -> _HeaderScore:
        words = {plain_name(cell) for cell in row.names}
        return _HeaderScore(len(words.intersection(expected)), row.delimiter not in GAPS, sum(map(has_letters, words)))

    candidates = []
    for delimiter, rows in starts.items():
        if delimiter not in GAPS:
            candidates += [Layout(delimiter, line, cells) for line, cells in rows]
    if neatest in GAPS:  # any title has spaces, so here the header must fit the data
        for gap in (neatest, *GAPS):
            rows = starts[gap]
            candidates += [Layout(gap, line, cells) for line, cells in _full_rows(rows)]
            if rows and _has_row_names(Layout(gap, *rows[0]), rows):
                candidates.append(Layout(gap, *rows[0]))

    best = max(candidates, key=score, default=None)
    if best is None or score(best).expected_names < least:
        return None
    return best


def _without_header(path: Path, delimiter: str, rows: list[Record], names: list[str], optional: str | None) -> Layout:
    """Return the layout of a file whose columns get the given `names`, or else numbers."""
    line, cells = _full_rows(rows)[0]
    top_line, _ = rows[0]
    if line > top_line:
        notice(f"The lines of {path} above line {line} are left out: they do not have its {len(cells)} cells.")
    if len(cells) == len(names) - 1:
        names = [name for name in names if name != optional]
    if not names:
        names = [str(position) for position in range(len(cells))]
    has_unnamed_cells = any(cell.strip() for cell in cells[len(names) :])
    if len(cells) < len(names) or has_unnamed_cells:
        raise UsageError(
            f"Line {line} of {path} has {len(cells)} cells, and data.header stands for {len(names)} columns. "
            "Give one name for each cell."
        )
    return Layout(delimiter, line - 1, names, names_are_in_file=False)


def _is_data(header: Layout, rows: list[Record]) -> bool:
    """Whether the row looks like those around it: numbers where they have numbers, or else words that they repeat."""
    others = [cells for _, cells in _full_rows(rows) if cells != header.names]  # joined files repeat their header
    if not others or _is_scale(header.names):
        return False
    is_number_too = []  # for each column of numbers
    is_repeated = []  # for each column
    for name, column in zip(header.names, zip(*others, strict=True), strict=False):
        filled = list(filter(_says_something, column))
        if not _says_something(name) or not filled:
            continue
        is_repeated.append(name in column)
        if sum(map(_starts_as_number, filled)) > len(filled) / 2:
            is_number_too.append(_starts_as_number(name) or plain_name(name) in ("na", "nan"))
    if is_number_too:
        return all(is_number_too)
    return sum(is_repeated) > len(is_repeated) / 2


def _is_scale(names: list[str]) -> bool:
    """Whether numbers are names all the same: rising years, or 0, 1, 2."""
    numbers = [int(name) for name in names if name.strip().isdecimal()]
    if len(numbers) < max(2, sum(map(_starts_as_number, names))):
        return False
    steps = {after - before for before, after in pairwise(numbers)}
    are_years = min(steps) > 0 and numbers[0] >= 1800 and numbers[-1] <= 2100
    return steps == {1} or are_years


def _says_something(cell: str) -> bool:
    """False for cells such as "?" and "-"."""
    return any(map(str.isalnum, cell))


def _starts_as_number(cell: str) -> bool:
    return bool(STARTS_AS_NUMBER.match(cell))
