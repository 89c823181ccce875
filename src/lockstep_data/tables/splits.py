"""Which rows of a table train, validate and test."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from torch import Tensor

from lockstep import UsageError, notice
from lockstep.seen import SPLITS
from lockstep.splits import without_copies
from lockstep_data.tables.cells import Cells
from lockstep_data.tables.times import read_times

Rows = dict[str, np.ndarray]  # the row numbers of each split
FEWEST_ROWS = 2  # in a split, since R² needs two


@dataclass(frozen=True)
class Splitter:
    """Divides rows at random, by their groups or by their times."""

    draw: Callable[..., list[Tensor]]  # `DataModule.draw_split`
    fractions: tuple[float, float]  # for validation and for the test
    group: str | None
    time: str | None
    time_format: str | None

    def split(self, cells: Cells, rows: np.ndarray, copies: np.ndarray) -> Rows:
        """Divide `rows`. `copies` has each one's group of copies. See Note [Copies]."""
        held_out = [round(len(rows) * fraction) for fraction in self.fractions if fraction > 0]
        if min(held_out, default=len(rows)) < FEWEST_ROWS:
            raise UsageError(
                f"{len(rows)} rows have a value for the target, and validation and test need two each. "
                "Use more rows, or raise data.val_fraction and data.test_fraction."
            )
        if self.group is None and self.time is None:
            drawn = self.draw(len(rows), *self.fractions, groups=copies)
            return {name: rows[part.numpy()] for name, part in zip(SPLITS, drawn, strict=True)}

        parts = {name: np.flatnonzero(mask) for name, mask in zip(SPLITS, self._masks(cells, rows), strict=True)}
        parts = without_copies(parts, np.isin(copies, copies[parts["train"]]))
        sizes = [len(part) for part in parts.values()]
        if any(size < FEWEST_ROWS and fraction for size, fraction in zip(sizes, (1, *self.fractions), strict=True)):
            raise UsageError(
                f"Splitting by '{self.time or self.group}' gives {', '.join(map(str, sizes))} rows to train, validate "
                "and test on, and each needs two. Choose a column with more different values, or other fractions."
            )
        return {name: rows[part] for name, part in parts.items()}

    def _masks(self, cells: Cells, rows: np.ndarray) -> list[np.ndarray]:
        """Return a mask over `rows` for each split, by the column of groups or of times."""
        groups = np.arange(len(rows))
        if self.group is not None:
            _require_filled(cells, self.group, rows, "data.group")
            groups = pd.factorize(cells.labels(self.group)[rows], sort=True)[0]
        if self.time is None:
            drawn_groups = self.draw(int(groups.max()) + 1, *self.fractions)
            return [np.isin(groups, part) for part in drawn_groups]

        _require_filled(cells, self.time, rows, "data.time")
        times = read_times(cells, self.time, rows, self.time_format)
        latest_of_group = pd.Series(times).groupby(groups).transform("max").to_numpy()
        masks = _by_time(latest_of_group, *self.fractions)
        _report_periods(cells, self.time, rows, times, masks)
        return masks


def _by_time(times: np.ndarray, val_fraction: float, test_fraction: float) -> list[np.ndarray]:
    """The latest rows test, and those before them validate. Rows of one time stay together, in the later split."""
    count = len(times)
    first_test_row = count - round(count * test_fraction)
    first_val_row = first_test_row - round(count * val_fraction)
    ordered = np.append(np.sort(times), np.inf)  # an empty split starts after the last row
    val_start, test_start = ordered[np.clip([first_val_row, first_test_row], 0, count)]
    return [times < val_start, (times >= val_start) & (times < test_start), times >= test_start]


def _report_periods(cells: Cells, name: str, rows: np.ndarray, times: np.ndarray, masks: list[np.ndarray]) -> None:
    lines = [f"Split by '{name}':"]
    for split, mask in zip(SPLITS, masks, strict=True):
        if mask.any():
            in_order = rows[mask][times[mask].argsort()]
            first = cells.sheet.cell(name, int(in_order[0]))
            last = cells.sheet.cell(name, int(in_order[-1]))
            lines.append(f"  {split:5}  {first} to {last} ({mask.sum():,} rows)")
    notice("\n".join(lines))


def _require_filled(cells: Cells, name: str, rows: np.ndarray, option: str) -> None:
    cells.sheet.require(name, f"{option} names")
    empty = rows[~cells.is_filled(name)[rows]]
    if len(empty):
        raise UsageError(f"Line {cells.sheet.lines[empty[0]]} has no '{name}', which {option} needs. Fill it in.")
