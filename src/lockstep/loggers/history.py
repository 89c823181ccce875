"""metrics.csv. Lightning's own CSV logger erases the file when a run resumes."""

import csv
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lockstep.files import parsing, write_atomically, writing
from lockstep.lightning_api import pl, rank_zero_only
from lockstep.messages import notice
from lockstep.tables import csv_text


class History(pl.loggers.Logger):
    """Writes metrics.csv in `save_dir`, a row for each time that the Trainer logs, and keeps the rows in `rows`."""

    def __init__(self, save_dir: str | Path) -> None:
        super().__init__()
        self.path = Path(save_dir) / "metrics.csv"
        self.rows: list[dict[str, Any]] = []
        self._columns = ["epoch", "step"]
        self._header_written = False

    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return ""

    @property
    def save_dir(self) -> str:
        return str(self.path.parent)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """config.yaml has them."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        row = {"step": step, **metrics}
        self.rows.append(row)
        if new := [key for key in row if key not in self._columns]:
            self._columns += new
            self._header_written = False
        if not self._header_written:
            write_atomically(self.path, csv_text([self._columns, *map(self._cells, self.rows)]))
        else:
            with writing(self.path), self.path.open("a", encoding="utf-8") as file:
                file.write(csv_text([self._cells(row)]))
        self._header_written = True

    def _cells(self, row: dict[str, Any]) -> list[Any]:
        return [row.get(column, "") for column in self._columns]

    def sync(self) -> int:
        """Make the rows outlast a power cut, as a checkpoint is about to count them."""
        if self._header_written:
            with writing(self.path), self.path.open("a") as file:
                os.fsync(file.fileno())
        return len(self.rows)

    @rank_zero_only
    def resume(self, count: int) -> None:
        """Keep the rows that were logged before the checkpoint. The later ones will be logged again."""
        self.rows = read(self.path, count) if count else []
        self._columns = list(dict.fromkeys([*self._columns, *(key for row in self.rows for key in row)]))
        if len(self.rows) < count:
            notice(f"Warning: {self.path} has lost {count - len(self.rows)} of the {count} rows logged so far.")


def read(path: Path, count: int | None = None) -> list[dict[str, Any]]:
    """The first `count` rows of a metrics.csv, or else all."""
    if not path.is_file():
        return []
    with parsing(path):
        header, *lines = csv.reader(path.read_text(encoding="utf-8-sig").splitlines())
        keys = [name.removeprefix("'") for name in header]
        return [
            {key: int(cell) if cell.isdigit() else float(cell) for key, cell in zip(keys, line, strict=False) if cell}
            for line in lines[:count]
        ]
