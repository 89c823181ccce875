"""Finds the separator and the header of a table in a text file."""

import io
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple

from lockstep import UsageError, notice
from lockstep_examples.data.table_records import GAPS, SELDOM_IN_TEXT, Dialect, Opener, Record, find_dialect, records

HEADER_ROWS, HEADER_CHARACTERS = 200, 200_000  # how far down the header may be
DELIMITERS = "\t;|,"  # the comma is last, as it loses a tie: it also occurs in names and numbers
NUMBER = re.compile(r"[+-]?[0-9.,]*[0-9]\.?(e[+-]?[0-9]+)?", re.IGNORECASE)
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


def plain_name(text: object) -> str:
    """The form in which names are compared: letter case, spacing and Unicode spelling do not count."""
    return " ".join(unicodedata.normalize("NFKC", str(text)).replace("\ufeff", "").casefold().split())


def has_letters(text: str) -> bool:
    return any(map(str.isalpha, text))


def find_layout(path: Path, opened: Opener, wanted: Wanted) -> tuple[Layout, Dialect]:
    with opened() as file:
        start = "".join(file.readlines(HEADER_CHARACTERS) + list(islice(file, 5)))
    dialects = {delimiter: Dialect(delimiter) for delimiter in (*DELIMITERS, *GAPS)}
    # The wrong quoting would garble the first rows, so it is told now for each separator that may need another.
    in_doubt = dialects if '\\"' in start else SELDOM_IN_TEXT
    early = [delimiter for delimiter in in_doubt if 2 * start.count(delimiter) > start.count("\n")]
    if not wanted.as_version_2:
        dialects |= {delimiter: find_dialect(path, opened, delimiter) for delimiter in early}
    beginning = partial(io.StringIO, start, newline="")
    starts = {
        delimiter: first_rows(records(path, beginning, each, strict=False)) for delimiter, each in dialects.items()
    }
    layout = find_header(path, starts, wanted, is_quoted=start.startswith('"'))
    delimiter = layout.delimiter
    return layout, dialects[delimiter] if delimiter in early or wanted.as_version_2 else find_dialect(
        path, opened, delimiter
    )


def first_rows(rows: Iterable[Record]) -> list[Record]:
    """Those in which the header may be."""
    return [(line, cells) for line, cells in islice(rows, HEADER_ROWS) if any(map(plain_name, cells))]


def find_header(path: Path, starts: dict[str, list[Record]], wanted: Wanted, is_quoted: bool = False) -> Layout:
    """The row that shows most of the wanted names, and then most words.

    `starts` has the first rows under each separator. `is_quoted` says that the file begins with a quote.
    """
    header = wanted.header
    if not any(starts.values()):
        raise UsageError(f"{path} has no header. It needs the names of the columns, then one row for each sample.")
    neatest = max(starts, key=lambda delimiter: _neatness(delimiter, starts[delimiter], wanted))
    if isinstance(header, list):  # a file that has two of these names as its header needs none given
        found = _best_row(starts, list(filter(has_letters, header)), neatest, least=2)
    else:
        found = None if header is False else _best_row(starts, wanted.names, neatest, least=1)
    if found is None and (header is False or isinstance(header, list)):
        return _without_header(path, neatest, starts[neatest], header or [], wanted.optional)
    found = found or Layout(neatest, *_full_rows(starts[neatest])[0])
    rows = starts[found.delimiter]
    # Between commas, a decimal comma gives a cell too many as well. R quotes its header.
    if (is_quoted or found.delimiter != ",") and _has_row_names(found, rows):
        notice(f"The header of {path} has one cell fewer than its rows, so their first cells count as row names.")
        found = found._replace(names=["", *found.names])
    if header is None and _is_data(found, rows):
        first = " ".join(_full_rows(rows)[0][1])[:60]
        raise UsageError(
            f"{path} seems to have no header: it begins with {first!r}. Name its columns with data.header=[a,b,c], or "
            f"number them from 0 with data.header=false. If line {found.line} is the header, set data.header=true."
        )
    above = [line for line, cells in rows if line < found.line and sum(map(bool, cells)) == len(found.names) > 1]
    if above:
        notice(f"Line {found.line} of {path} is the header. {len(above):,} rows above it are left out.")
    return found


def _has_row_names(header: Layout, rows: list[Record]) -> bool:
    """R's write.table gives them no name in the header."""
    below = [cells for line, cells in rows if line > header.line]
    if len(below) < 2 or any(len(cells) != len(header.names) + 1 for cells in below):
        return False
    names = [cells[0] for cells in below]
    has_last_cells = any(cells[-1].strip() for cells in below)  # and not just a separator at the end
    return len(set(names)) == len(names) and has_last_cells


def _full_rows(rows: list[Record]) -> list[Record]:
    """Those with the most common number of cells, so no titles, comments or notes."""
    rows = [(line, cells) for line, cells in rows if not cells[0].startswith("# ")] or rows
    widths = Counter(len(cells) for _, cells in rows)
    width = max(widths, key=lambda width: (widths[width], width), default=0)
    return [(line, cells) for line, cells in rows if len(cells) == width]


def _neatness(delimiter: str, rows: list[Record], wanted: Wanted) -> tuple[bool, bool, int, int]:
    """The right delimiter gives rows of one width, cuts no text into words, and sets most numbers free."""
    full = [cells for _, cells in _full_rows(rows) if len(cells) > 1]
    numbers = sum(bool(NUMBER.fullmatch(cell.strip())) for cells in full for cell in cells)
    cuts_texts = wanted.text is not None and delimiter in GAPS
    is_even = len(full) > 0.9 * len(rows)
    return is_even, is_even and not cuts_texts, numbers, len(full)


def _best_row(starts: dict[str, list[Record]], expected: Collection[str], neatest: str, least: int) -> Layout | None:
    def score(row: Layout) -> tuple[int, bool, int]:
        words = {plain_name(cell) for cell in row.names}
        return len(words.intersection(expected)), row.delimiter not in GAPS, sum(map(has_letters, words))

    rows = [Layout(delimiter, *record) for delimiter in starts if delimiter not in GAPS for record in starts[delimiter]]
    if neatest in GAPS:  # any title has spaces, so here the header must fit the data
        for gap in (neatest, *GAPS):
            rows += [Layout(gap, *record) for record in _full_rows(starts[gap])]
            rows += [first for record in starts[gap][:1] if _has_row_names(first := Layout(gap, *record), starts[gap])]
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
