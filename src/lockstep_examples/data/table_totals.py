"""Finds the notes and totals in a table. A row with numbers is data unless it holds the sums of other rows."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import pyarrow as pa

from lockstep import notice
from lockstep_examples.data.table_cells import Cells
from lockstep_examples.data.table_layout import has_letters
from lockstep_examples.data.table_numbers import matches
from lockstep_examples.data.table_sheet import Sheet

_WORD = r"(sub[ -]?)?tota(l|ls|le|al)|sum|(zwischen|gesamt)?summe|(ins)?gesamt"
LABEL = rf"(?i)^(all|overall|({_WORD})([ :(-].*)?|.+[ (-]({_WORD})[:)]?)$"
NEIGHBOURS = 30  # how many other totals a total may span, unless it reaches an end of the table
FEWEST_ROWS = 20  # among fewer, a row without a label may be the sum of others by chance
MOST_NOTES = 20
ROUNDING = 0.002


def note_rows(sheet: Sheet) -> list[int]:
    """The last rows, if they hold nothing but words in their first cell that no other row has."""
    first, *others = sheet.columns.values()
    rows = []
    for row in range(len(first) - 1, max(len(first) - MOST_NOTES, 0), -1) if len(others) > 1 else ():
        is_alone = not any(text[row].as_py() for text in others) and first.index(first[row]).as_py() == row
        if not (is_alone and has_letters(first[row].as_py())):
            break
        notice(f"Line {sheet.lines[row]} is left out: it is a note.")
        rows.append(row)
    return rows


def total_rows(cells: Cells) -> list[int]:
    """The rows that may be totals have a word such as Total, or nothing in their first cell."""
    columns, lines = list(cells.sheet.columns.values()), cells.sheet.lines
    whole = pa.chunked_array(columns)  # so that the pattern is compiled once
    is_label = matches(whole, LABEL).reshape(len(columns), -1)
    named = np.flatnonzero(is_label.any(0))
    labels = pd.Series([columns[is_label[:, row].argmax()][row].as_py() for row in named], named, dtype="str")
    bare = np.setdiff1d(np.flatnonzero(matches(columns[0], "^$")), named) if len(lines) > FEWEST_ROWS else named[:0]
    if not len(named) and not len(bare):
        return []
    numbers = _numbers(cells)
    codes = columns[is_label.any(1).argmax()].dictionary_encode().indices.to_numpy()
    groups = np.diff(codes, prepend=0).astype(bool).cumsum()
    # An empty cell is more often a missing value. So either all such rows are sums, or the last row alone may be one.
    attempts = [bare] if 2 <= len(bare) <= len(lines) / 3 else []
    for unnamed in (*attempts, bare[bare == len(lines) - 1], bare[:0]):
        rows = np.union1d(named, unnamed)
        adds_up = pd.Series(_add_up(numbers, rows, groups), rows)
        if adds_up[unnamed].all():
            break
    # Among the many rows of a category such as "total loss", some add up by chance.
    is_total = adds_up[named] & (adds_up[named].groupby(labels.str.lower()).transform("mean") >= 0.8)
    if len(found := np.union1d(named[is_total], unnamed)):
        notice(
            f"Totals left out: {len(found):,}, first on line {lines[found[0]]} ({labels.get(found[0], 'no label')})."
        )
    if len(kept := labels[~is_total & labels.str.contains("total", case=False)]):
        notice(f"Line {lines[kept.index[0]]} ({kept.iloc[0][:40]!r}) counts as data: it is not the sum of other rows.")
    return found.tolist()


def _numbers(cells: Cells) -> np.ndarray:
    """The columns that are mostly numbers, with 0 for all else. Their kinds are not known before the totals are out."""
    columns = [np.zeros(len(cells.sheet.lines))]
    for name in cells.sheet.columns:
        amounts, filled = cells.amounts(name), cells.is_filled(name)
        if 2 * amounts.is_number.sum() > filled.sum():
            columns.append(np.nan_to_num(amounts.by_mark[cells.decimal or amounts.shown_mark or "point"]) * filled)
    return np.stack(columns, axis=1)


def _possible_ends(rows: np.ndarray, groups: np.ndarray) -> Iterator[np.ndarray]:
    """For each of `rows`, where the rows that it sums may end: at another total, or with the table or their group."""
    for shift in range(-NEIGHBOURS, NEIGHBOURS + 1):
        yield rows[(np.arange(len(rows)) + shift).clip(0, len(rows) - 1)]
    yield from (np.full_like(rows, 0), np.full_like(rows, len(groups)))
    yield np.searchsorted(groups, groups[(rows - 1).clip(0)], "left")
    yield np.searchsorted(groups, groups[(rows + 1).clip(0, len(groups) - 1)], "right")


def _add_up(numbers: np.ndarray, rows: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Whether each of `rows` holds the sums of the other rows next to it. `groups` numbers the runs of one label."""
    claimed, counted = numbers[rows], np.column_stack([np.ones(len(numbers)), numbers])  # a column that counts rows
    counted[rows] = 0
    above = np.vstack([0 * counted[0], counted.cumsum(0)])
    filled, found = (claimed != 0).sum(1), np.zeros(len(rows), dtype=bool)
    for ends in _possible_ends(rows, groups):
        sums = above[np.maximum(ends, rows)] - above[np.minimum(ends, rows)]
        equal = (np.isclose(sums[:, 1:], claimed, ROUNDING, 0) & (claimed != 0)).sum(1)
        # Some columns may hold a year or a mean. Those equal one row's too easily, so then all must.
        found |= (equal > 0) & (equal >= np.where(sums[:, 0] > 1, filled / 3, filled.clip(2)))
    return found
