"""Which rows of a table train, validate and test."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from torch import Tensor

from lockstep import UsageError, notice
from lockstep.seen import SPLITS
from lockstep.splits import without_copies
from lockstep_examples.data.table_cells import Cells
from lockstep_examples.data.table_columns import require
from lockstep_examples.data.table_times import read_times

Rows = dict[str, np.ndarray]


@dataclass(frozen=True)
class Splitter:
    """Divides rows at random, by their groups or by their times."""

    draw: Callable[..., list[Tensor]]  # `DataModule.draw_split`
    fractions: tuple[float, float]
    group: str | None
    time: str | None
    time_format: str | None

    def split(self, cells: Cells, rows: np.ndarray, copies: np.ndarray) -> Rows:
        """`copies` has the group of copies of each of `rows`. See Note [Copies]."""
        if min((round(len(rows) * fraction) for fraction in self.fractions if fraction > 0), default=len(rows)) < 2:
            raise UsageError(
                f"{len(rows)} rows have a value for the target, and validation and test need two each. "
                "Use more rows, or raise data.val_fraction and data.test_fraction."
            )
        if self.group is None and self.time is None:
            drawn = self.draw(len(rows), *self.fractions, groups=copies)
            return {name: rows[part.numpy()] for name, part in zip(SPLITS, drawn, strict=True)}

        parts = dict(zip(SPLITS, map(np.flatnonzero, self._by_column(cells, rows)), strict=True))
        parts = without_copies(parts, np.isin(copies, copies[parts["train"]]))
        sizes = [len(part) for part in parts.values()]
        if any(size < 2 and fraction for size, fraction in zip(sizes, (1, *self.fractions), strict=True)):
            raise UsageError(
                f"Splitting by '{self.time or self.group}' gives {', '.join(map(str, sizes))} rows to train, validate "
                "and test on, and each needs two. Choose a column with more different values, or other fractions."
            )
        return {name: rows[part] for name, part in parts.items()}

    def _by_column(self, cells: Cells, rows: np.ndarray) -> list[np.ndarray]:
        """For each split, which of `rows` it has."""
        groups = np.arange(len(rows))
        if self.group is not None:
            _require_filled(cells, self.group, rows, "data.group")
            groups = pd.factorize(cells.labels(self.group)[rows], sort=True)[0]
        if self.time is None:
            return [np.isin(groups, part) for part in self.draw(int(groups.max()) + 1, *self.fractions)]
        _require_filled(cells, self.time, rows, "data.time")
        times = read_times(cells, self.time, rows, self.time_format)
        parts = _by_time(pd.Series(times).groupby(groups).transform("max").to_numpy(), self.fractions)
        lines = [f"Split by '{self.time}':"]
        for name, part in zip(SPLITS, parts, strict=True):
            if part.any():
                first, last = (
                    cells.sheet.cell(self.time, int(row)) for row in rows[part][times[part].argsort()[[0, -1]]]
                )
                lines.append(f"  {name:5}  {first} to {last} ({part.sum():,} rows)")
        notice("\n".join(lines))
        return parts


def _by_time(times: np.ndarray, fractions: tuple[float, float]) -> list[np.ndarray]:
    """Rows of one time stay together, in the later split."""
    ordered, (val, test) = np.append(np.sort(times), np.inf), (round(len(times) * each) for each in fractions)
    val_start, test_start = ordered[np.clip([len(times) - val - test, len(times) - test], 0, len(times))]
    return [times < val_start, (times >= val_start) & (times < test_start), times >= test_start]


def _require_filled(cells: Cells, name: str, rows: np.ndarray, option: str) -> None:
    require(cells, name, f"{option} names")
    if len(empty := rows[~cells.is_filled(name)[rows]]):
        raise UsageError(f"Line {cells.sheet.lines[empty[0]]} has no '{name}', which {option} needs. Fill it in.")
