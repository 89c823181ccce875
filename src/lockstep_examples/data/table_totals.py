"""Finds the rows of totals and subtotals in a table. Each would be a large outlier among the samples."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from lockstep import notice
from lockstep_examples.data.table_cells import SAMPLE, Cells, is_number, parse, shown_mark
from lockstep_examples.data.table_units import is_dressed, without_units

_WORD = r"(sub[ -]?)?tota(l|ls|le|al)|sum|(zwischen|gesamt)?summe|(ins)?gesamt"
LABEL = rf"(?i)(all|overall|({_WORD})([ :(-].{{0,40}})?|.{{1,40}}[ (-]({_WORD})[:)]?)"
CERTAIN = r"(?i)sub[ -]?total|grand total|zwischensumme"
NEIGHBOURS = 30  # how many other totals a total may span, unless it reaches an end of the table
FEWEST_ROWS = 20  # among fewer, a row may be the sum of all others by chance
ROUNDING = 0.002


def total_rows(cells: Cells) -> list[int]:
    """Their lines."""
    named = _named_totals(cells)
    return sorted([*named, *_bare_subtotals(cells, named)])


def _bare_subtotals(cells: Cells, named: list[int]) -> list[int]:
    """Rows with nothing in the first column. That can also be a missing value, so there must be several, all sums."""
    first = cells.table.iloc[:, 0]
    bare = first.index[first == ""].difference(named)
    if not 2 <= len(bare) <= min(len(first) / 3, SAMPLE) or len(first) <= FEWEST_ROWS:
        return []
    rows, groups = first.index.get_indexer([*bare, *named]), (first != first.shift()).to_numpy().cumsum()
    order = rows.argsort()
    if not _add_up(_numbers(cells), rows[order], groups)[order < len(bare)].all():
        return []
    notice(f"Subtotals without a label left out: {len(bare):,}, first on line {bare[0]}.")
    return bare.tolist()


def _named_totals(cells: Cells) -> list[int]:
    """Total is also a brand, so beside such a word the numbers must be the sums of other rows."""
    table, labels = cells.table, pd.Series(dtype="str")
    group = table.iloc[:, 0]
    for name in table:
        if is_dressed(column := table[name]).any() and (matches := column.str.fullmatch(LABEL)).any():
            labels, group = labels.combine_first(column[matches]), column if labels.empty else group
    if len(table) > FEWEST_ROWS and table.iloc[-1, 0] == "":  # a spreadsheet's sums at the bottom need no label
        labels = labels.combine_first(table.iloc[-1:, 0])
    if labels.empty:
        return []
    labels = labels.sort_index()
    groups = (group != group.shift()).to_numpy().cumsum()
    adds_up = pd.Series(_add_up(_numbers(cells), table.index.get_indexer(labels.index), groups), index=labels.index)
    # Among the many rows of a category such as "total loss", some add up by chance.
    is_total = (adds_up.groupby(labels.str.lower()).transform("mean") >= 0.8) | labels.str.contains(CERTAIN)
    if len(found := labels[is_total]):
        notice(f"Totals left out: {len(found):,}, first on line {found.index[0]} ({found.iloc[0] or 'no label'}).")
    if len(kept := labels[~is_total & labels.str.contains("total", case=False)]):
        notice(f"Line {kept.index[0]} ({kept.iloc[0]!r}) counts as data: it is not the sum of other rows.")
    return found.index.tolist()


def _numbers(cells: Cells) -> np.ndarray:
    """The columns that are mostly numbers, with 0 for all else. Their kinds are not known before the totals are out."""
    columns = [np.zeros(len(cells.table))]
    for name in cells.table:
        if is_number(without_units(cells.filled(name).head(SAMPLE))).mean() > 0.5:
            text = without_units(cells.filled(name))
            mark = cells.decimal or shown_mark(text) or "point"
            columns.append(parse(text, mark).reindex(cells.table.index).fillna(0).to_numpy())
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
