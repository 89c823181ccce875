"""metrics.csv. Lightning's own CSV logger erases the file when a run resumes."""

import csv
import os
from collections.abc import Mapping
from pathlib import Path

from lockstep.files import parsing, write_atomically, writing
from lockstep.lightning_api import pl, rank_zero_only
from lockstep.messages import notice
from lockstep.tables import csv_text

Row = dict[str, float | None]  # the logged numbers by name, with "step" and "epoch"


class History(pl.loggers.Logger):
    """Writes metrics.csv in `save_dir`, a row for each time that the Trainer logs, and keeps the rows in `rows`."""

    def __init__(self, save_dir: str | Path) -> None:
        super().__init__()
        self.path = Path(save_dir) / "metrics.csv"
        self.rows: list[Row] = []
        self._columns = ["epoch", "step"]
        self._header_written = False  # whether the file has all of `_columns`

    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return ""

    @property
    def save_dir(self) -> str:
        return str(self.path.parent)

    def log_hyperparams(self, params: object, *args: object, **kwargs: object) -> None:
        """Do nothing: config.yaml has them."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        row: Row = {"step": step, **metrics}
        self.rows.append(row)
        self._add_columns(row)
        if self._header_written:
            with writing(self.path), self.path.open("a", encoding="utf-8") as file:
                file.write(csv_text([self._cells(row)]))
        else:
            write_atomically(self.path, csv_text([self._columns, *map(self._cells, self.rows)]))
            self._header_written = True

    def _add_columns(self, row: Row) -> None:
        for key in row:
            if key not in self._columns:
                self._columns.append(key)
                self._header_written = False

    def _cells(self, row: Row) -> list[object]:
        return [row.get(column, "") for column in self._columns]

    def sync(self) -> int:
        """Flush the file to the disk, and return the number of rows. A checkpoint is about to count on them."""
        if self._header_written:
            with writing(self.path), self.path.open("a") as file:
                os.fsync(file.fileno())
        return len(self.rows)

    @rank_zero_only
    def resume(self, count: int) -> None:
        """Keep the `count` rows that were logged before the checkpoint. The later ones will be logged again."""
        self.rows = read(self.path, count) if count else []
        self._header_written = False  # so the next row writes the file anew
        for row in self.rows:
            self._add_columns(row)
        if len(self.rows) < count:
            notice(
                f"Warning: {self.path} has lost {count - len(self.rows)} of the {count} rows logged so far.", once=True
            )


def read(path: Path, count: int | None = None) -> list[Row]:
    """Return the first `count` rows of a metrics.csv, or else all. A row has no key for an empty cell."""
    if not path.is_file():
        return []
    with parsing(path):
        header, *lines = csv.reader(path.read_text(encoding="utf-8-sig").splitlines())
        keys = [name.removeprefix("'") for name in header]  # see `csv_text`
        return [_parse(keys, cells) for cells in lines[:count]]


def _parse(keys: list[str], cells: list[str]) -> Row:
    row: Row = {}
    for key, cell in zip(keys, cells, strict=False):
        if cell.isdigit():
            row[key] = int(cell)
        elif cell:
            row[key] = float(cell)
    return row
