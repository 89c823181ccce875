"""Finds the rows of totals and subtotals in a table. Each would be a large outlier among the samples."""

import numpy as np
import pandas as pd

from lockstep import notice
from lockstep_examples.data.table_cells import SAMPLE, Cells, is_number, parse, shown_mark
from lockstep_examples.data.table_units import is_dressed, without_units

_WORD = r"(sub[ -]?)?tota(l|ls|le|al)|sum|(zwischen|gesamt)?summe|(ins)?gesamt|all|overall"
LABEL = rf"(?i)(({_WORD})([ :(-].{{0,40}})?|.{{1,40}}[ (-]({_WORD})[:)]?)"
CERTAIN = r"(?i)sub[ -]?total|grand total|zwischensumme"
NEIGHBOURS = 30  # how many other totals a total may span, unless it reaches an end of the table
ROUNDING = 0.005


def total_rows(cells: Cells) -> list[int]:
    """Their lines. Total is also a brand, so beside such a word the numbers must be the sums of other rows."""
    table, labels = cells.table, pd.Series(dtype="str")
    for name in table:
        if is_dressed(column := table[name]).any() and (matches := column.str.fullmatch(LABEL)).any():
            labels = labels.combine_first(column[matches])
    if labels.empty:
        return []
    labels = labels.sort_index()
    adds_up = pd.Series(_add_up(_numbers(cells), table.index.get_indexer(labels.index)), index=labels.index)
    # Among the many rows of a category such as "total loss", some add up by chance.
    is_total = (adds_up.groupby(labels.str.lower()).transform("mean") >= 0.8) | labels.str.contains(CERTAIN)
    if len(found := labels[is_total]):
        notice(f"Totals left out: {len(found):,}, first on line {found.index[0]} ({found.iloc[0]!r}).")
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


def _add_up(numbers: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Whether each of `rows` holds the sums of the other rows from it to another of them, or to an end of the table."""
    claimed = numbers[rows]
    numbers[rows] = 0
    # The running sums and counts at the top of the table, at each of `rows`, and at the bottom.
    sums = np.vstack([0 * numbers[0], numbers.cumsum(0)[[*rows, -1]]])
    counts = np.array([0, *(rows - np.arange(len(rows))), len(numbers) - len(rows)])
    own, last = np.arange(len(rows)) + 1, len(rows) + 1
    filled, found = (claimed != 0).sum(1), np.zeros(len(rows), dtype=bool)
    for shift in (-last, last, *range(-NEIGHBOURS, NEIGHBOURS + 1)):
        other = (own + shift).clip(0, last)
        equal = (np.isclose(np.sign(shift) * (sums[other] - sums[own]), claimed, ROUNDING, 0) & (claimed != 0)).sum(1)
        # Some columns may hold a year or a mean. Those equal one row's too easily, so then all must.
        found |= (equal > 0) & (equal >= np.where(abs(counts[other] - counts[own]) > 1, filled / 3, filled))
    return found
