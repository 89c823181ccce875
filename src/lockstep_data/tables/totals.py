"""Finds the notes and totals in a table. A row with numbers is data unless it holds the sums of other rows."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import pyarrow as pa

from lockstep import notice
from lockstep_data.tables.cells import Cells
from lockstep_data.tables.names import has_letters
from lockstep_data.tables.numbers import matches
from lockstep_data.tables.sheet import Sheet

_WORD = r"(sub[ -]?)?tota(l|ls|le|al)|sum|(zwischen|gesamt)?summe|(ins)?gesamt"
LABEL = rf"(?i)^(all|overall|({_WORD})([ :(-].*)?|.+[ (-]({_WORD})[:)]?)$"
NEIGHBOURS = 30  # how many other totals a total may span, unless it reaches an end of the table
FEWEST_ROWS = 20  # among fewer, a row without a label may be the sum of others by chance
MOST_NOTES = 20
ROUNDING = 0.002  # by how much a total may differ from the sum, as a share


def note_rows(sheet: Sheet) -> list[int]:
    """Return the last rows, if they hold nothing but words in their first cell that no other row has."""
    first, *others = sheet.columns.values()
    if len(others) < 2:  # in so narrow a table, such a row is as likely data with a gap
        return []
    rows = []
    for row in range(len(first) - 1, max(len(first) - MOST_NOTES, 0), -1):
        if any(text[row].as_py() for text in others):
            break
        is_unique = first.index(first[row]).as_py() == row
        if not is_unique or not has_letters(first[row].as_py()):
            break
        notice(f"Line {sheet.lines[row]} is left out: it is a note.")
        rows.append(row)
    return rows


def total_rows(cells: Cells) -> list[int]:
    """Return the rows that hold the sums of others, and have a label such as Total or an empty first cell."""
    columns = list(cells.sheet.columns.values())
    lines = cells.sheet.lines
    all_cells = pa.chunked_array(columns)  # so that the pattern is compiled once
    is_label = matches(all_cells, LABEL).reshape(len(columns), -1)  # columns × rows
    labelled = np.flatnonzero(is_label.any(0))
    labels = pd.Series([columns[is_label[:, row].argmax()][row].as_py() for row in labelled], labelled, dtype="str")
    blank = labelled[:0]
    if len(lines) > FEWEST_ROWS:
        blank = np.setdiff1d(np.flatnonzero(matches(columns[0], "^$")), labelled)
    if not len(labelled) and not len(blank):
        return []

    numbers = _numbers(cells)
    groups = _runs(columns[is_label.any(1).argmax()])
    for unlabelled in _possible_unlabelled_totals(blank, len(lines)):
        rows = np.union1d(labelled, unlabelled)
        adds_up = pd.Series(_are_sums(numbers, rows, groups), rows)
        if adds_up[unlabelled].all():
            break
    # Among the many rows of a category such as "total loss", some add up by chance. So most with a label must.
    share_of_label = adds_up[labelled].groupby(labels.str.lower()).transform("mean")
    is_total = adds_up[labelled] & (share_of_label >= 0.8)

    found = np.union1d(labelled[is_total], unlabelled)
    if len(found):
        first_label = labels.get(found[0], "no label")
        notice(f"Totals left out: {len(found):,}, first on line {lines[found[0]]} ({first_label}).")
    kept = labels[~is_total & labels.str.contains("total", case=False)]
    if len(kept):
        notice(f"Line {lines[kept.index[0]]} ({kept.iloc[0][:40]!r}) counts as data: it is not the sum of other rows.")
    return found.tolist()


def _possible_unlabelled_totals(blank: np.ndarray, row_count: int) -> Iterator[np.ndarray]:
    """An empty first cell is more often a missing value. So try all such rows, then the last row alone, then none."""
    if 2 <= len(blank) <= row_count / 3:
        yield blank
    yield blank[blank == row_count - 1]
    yield blank[:0]


def _runs(column: pa.Array) -> np.ndarray:
    """Return a rising number for each row, which adjacent rows share if their cells are equal."""
    codes = column.dictionary_encode().indices.to_numpy()
    return np.diff(codes, prepend=0).astype(bool).cumsum()


def _numbers(cells: Cells) -> np.ndarray:
    """Return the columns that are mostly numbers, with 0 for any other cell.

    The kinds of the columns are not known before the totals are out.
    """
    columns = [np.zeros(cells.sheet.row_count)]  # so that there is always one
    for name in cells.sheet.columns:
        amounts = cells.amounts(name)
        filled = cells.is_filled(name)
        if 2 * amounts.is_number.sum() > filled.sum():
            mark = cells.decimal or amounts.shown_mark or "point"
            columns.append(np.nan_to_num(amounts.by_mark[mark]) * filled)
    return np.stack(columns, axis=1)


def _possible_ends(rows: np.ndarray, groups: np.ndarray) -> Iterator[np.ndarray]:
    """Yield, for all of `rows` at once, each place where the rows that a total sums may end."""
    for shift in range(-NEIGHBOURS, NEIGHBOURS + 1):  # at another total
        yield rows[(np.arange(len(rows)) + shift).clip(0, len(rows) - 1)]
    yield np.full_like(rows, 0)
    yield np.full_like(rows, len(groups))
    # With the group above the total, or the one below it.
    yield np.searchsorted(groups, groups[(rows - 1).clip(0)], "left")
    yield np.searchsorted(groups, groups[(rows + 1).clip(0, len(groups) - 1)], "right")


def _are_sums(numbers: np.ndarray, rows: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Whether each of `rows` holds the sums of the other rows next to it. `groups` numbers the runs of one label."""
    claimed = numbers[rows]
    filled = (claimed != 0).sum(1)
    summands = np.column_stack([np.ones(len(numbers)), numbers])  # the first column counts the rows
    summands[rows] = 0
    sums_above = np.vstack([0 * summands[0], summands.cumsum(0)])

    found = np.zeros(len(rows), dtype=bool)
    for ends in _possible_ends(rows, groups):
        sums = sums_above[np.maximum(ends, rows)] - sums_above[np.minimum(ends, rows)]
        equal = (np.isclose(sums[:, 1:], claimed, rtol=ROUNDING, atol=0) & (claimed != 0)).sum(1)
        # Some columns may hold a year or a mean, so a third of them will do. But such a column equals the "sum" of
        # a single row too easily, so then all must.
        needed = np.where(sums[:, 0] > 1, filled / 3, filled.clip(2))
        found |= (equal > 0) & (equal >= needed)
    return found
