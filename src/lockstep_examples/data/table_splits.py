"""Which rows of a table train, validate and test."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from lockstep import UsageError
from lockstep_examples.data.table_cells import Cells
from lockstep_examples.data.table_columns import require

SPLITS = ("train", "val", "test")


def split_rows(
    cells: Cells,
    rows: np.ndarray,
    fractions: tuple[float, float],
    draw: Callable[..., list[Any]],
    group: str | None,
    time: str | None,
) -> dict[str, np.ndarray]:
    """Divide `rows` by `draw`, which is `DataModule.draw_split`, or by their times. A group's rows stay together."""
    if min((round(len(rows) * fraction) for fraction in fractions if fraction > 0), default=len(rows)) < 2:
        raise UsageError(
            f"{len(rows)} rows have a value for the target, and validation and test need two each. "
            "Use more rows, or raise data.val_fraction and data.test_fraction."
        )
    groups = np.arange(len(rows)) if group is None else pd.factorize(_groups(cells, group, rows), sort=True)[0]
    if time is not None:
        ends = pd.Series(_times(cells, time, rows)).groupby(groups).transform("max").to_numpy()
        parts = _by_time(ends, fractions)
    else:
        parts = [np.isin(groups, part) for part in draw(int(groups.max()) + 1, *fractions)]
    if any(part.sum() < 2 and fraction for part, fraction in zip(parts, (1, *fractions), strict=True)):
        raise UsageError(
            f"Splitting by '{time or group}' gives {', '.join(str(part.sum()) for part in parts)} rows to train, "
            "validate and test on, and each needs two. Choose a column with more different values, or other fractions."
        )
    return {name: rows[part] for name, part in zip(SPLITS, parts, strict=True)}


def _by_time(times: np.ndarray, fractions: tuple[float, float]) -> list[np.ndarray]:
    """Rows of one time stay together, in the later split."""
    ordered, (val, test) = np.append(np.sort(times), np.inf), (round(len(times) * each) for each in fractions)
    val_start, test_start = ordered[np.clip([len(times) - val - test, len(times) - test], 0, len(times))]
    return [times < val_start, (times >= val_start) & (times < test_start), times >= test_start]


def _groups(cells: Cells, name: str, rows: np.ndarray) -> np.ndarray:
    _require_filled(cells, name, rows, "data.group")
    return cells.labels(name)[rows]


def _times(cells: Cells, name: str, rows: np.ndarray) -> np.ndarray:
    """Numbers that rise with the time."""
    _require_filled(cells, name, rows, "data.time")
    amounts = cells.amounts(name)
    if (amounts.is_number & ~amounts.has_letters)[rows].all():
        return cells.numbers(name)[rows]
    text = pd.Series(cells.sheet.columns[name].take(rows).to_pylist())
    year_first = text.str.match("[0-9]{4}")  # then the month comes next, wherever the file is from
    readings = [_ranks(text, year_first, day_first) for day_first in (False, True)]
    fewest = min(readings, key=lambda ranks: np.isnan(ranks).sum())
    if np.isnan(fewest).any():
        row = int(rows[np.isnan(fewest).argmax()])
        raise UsageError(
            f"Line {cells.sheet.lines[row]} has {cells.sheet.cell(name, row)[:40]!r} in '{name}', which data.time "
            "cannot place among the others. Write all as numbers, or all as dates such as 2024-01-31."
        )
    if (differing := abs(readings[0] - readings[1]) > 0).any() and not np.isnan(readings).any():
        raise UsageError(
            f"{text[differing.argmax()]!r} in '{name}' could begin with the day or the month. Write it as 2024-01-31."
        )
    return fewest


def _ranks(text: pd.Series, year_first: pd.Series, day_first: bool) -> np.ndarray:
    """NaN for a cell that is no date in this order. The parser alone would swap day and month wherever it has to."""
    swap = r"^([0-9]{1,2})[-/.]([0-9]{1,2})[-/.](?=[0-9])"
    month_first = text.str.replace(swap, r"\2/\1/" if day_first else r"\1/\2/", regex=True)
    is_date = year_first | text.str.contains("[0-9]") & ~month_first.str.match("(1[3-9]|[2-9][0-9])/")
    return pd.to_datetime(month_first.where(is_date), format="mixed", errors="coerce", utc=True).rank().to_numpy()


def _require_filled(cells: Cells, name: str, rows: np.ndarray, option: str) -> None:
    require(cells, name, f"{option} names")
    if len(empty := rows[~cells.is_filled(name)[rows]]):
        raise UsageError(f"Line {cells.sheet.lines[empty[0]]} has no '{name}', which {option} needs. Fill it in.")
