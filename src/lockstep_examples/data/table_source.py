"""What the data modules that read a table share: its options, its target, its ids and its splits."""

import io
from contextlib import redirect_stderr, suppress
from pathlib import Path
from typing import Any

import numpy as np

import lockstep
from lockstep import UsageError, notice, splits
from lockstep.seen import SPLITS, Seen, fingerprints, row_fingerprints
from lockstep_examples.data.table_cells import Cells
from lockstep_examples.data.table_columns import is_id_name
from lockstep_examples.data.table_file import read_table
from lockstep_examples.data.table_layout import Header, Wanted, plain_name
from lockstep_examples.data.table_sheet import Sheet
from lockstep_examples.data.table_splits import Rows, Splitter


class TableSource(lockstep.DataModule):
    """configs/data/table.yaml explains the options."""

    knows_its_samples = True

    def __init__(
        self,
        path: str | None,
        target: str,
        missing: list[str] | None = None,
        encoding: str | None = None,
        val_fraction: float = 0.15,
        test_fraction: float = 0.15,
        header: Header = None,
        id: list[str] | None = None,
        group: str | None = None,
        time: str | None = None,
        time_format: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.path, self.target, self.missing, self.encoding = path, plain_name(target), names(missing), encoding
        self.id = names(id)
        self.header = header if header is None or isinstance(header, bool) else names(header)
        self.group, self.time = (None if name is None else plain_name(name) for name in (group, time))
        if self.time and kwargs.get("folds"):
            raise UsageError("data.folds would train on later rows than it validates on. Leave it or data.time out.")
        if time_format is not None and time is None:
            raise UsageError("data.time_format is the spelling of data.time. Name that column too.")
        time_format = None if time_format is None else str(time_format)
        self._splitter = Splitter(self.draw_split, (val_fraction, test_fraction), self.group, self.time, time_format)
        self.rows: Rows = {}  # of each split
        self._shown: dict[str, Any] = {}  # the columns that predictions.csv repeats, by their names as written
        self._targets: Any = None
        self._as_version_2 = False
        # Stored in the checkpoint.
        self.fingerprint = ""
        self.split_of_rows = ""  # of the training table
        self.seen: dict[str, Seen] = {}  # the "rows", and if the table has such columns, its "named rows" and "groups"
        self.reading: dict[str, Any] = {"version": 3}

    def state_dict(self) -> dict[str, Any]:
        seen = {kind: each.state_dict() for kind, each in self.seen.items()}
        return {"reading": self.reading, "fingerprint": self.fingerprint, "split": self.split_of_rows, "seen": seen}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # Version 1 keeps totals above the last row, and always finds a header. Up to version 2, durations
        # have the file's own unit. Their models must get the same rows and values.
        self.reading = state_dict.get("reading", {"version": 1})
        self.fingerprint = state_dict["fingerprint"]
        self.split_of_rows = state_dict.get("split", "")
        self.seen = {kind: Seen(state) for kind, state in state_dict.get("seen", {}).items()}

    def identifiers(self, split: str) -> dict[str, list[str]]:
        return {name: text.take(self.rows[split]).to_pylist() for name, text in self._shown.items()}

    def training_names(self) -> dict[str, list]:
        return {"row of data, from 0": self.rows["train"].tolist(), **self.identifiers("train")}

    def true_values(self, split: str) -> list[str] | None:
        return None if self._targets is None else self._targets.take(self.rows[split]).to_pylist()

    def load_table(self) -> dict[str, Any]:
        """A subclass writes this in place of `load`."""
        raise NotImplementedError

    def load(self) -> dict[str, Any]:
        """A run from before version 3 reads its own table as it did then, and any other table in today's way."""
        if self.reading["version"] < 3:
            self._as_version_2 = True
            with suppress(UsageError), redirect_stderr(io.StringIO()):
                if "train" in (loaded := self.load_table()):
                    return loaded
            self._as_version_2 = False
        return self.load_table()

    def read(self, features: list[str], is_trained: bool, text: str | None = None) -> Sheet:
        header = True if self.header is None and self.reading["version"] == 1 else self.header
        if header is False and "names" in self.reading:  # so that a file without the target keeps the numbers
            header = self.reading["names"]
        wanted = Wanted([self.target, *features], header, self.target if is_trained else None, text, self._as_version_2)
        sheet = read_table(Path(str(self.path)).expanduser(), wanted, self.encoding, self.reading["version"] >= 3)
        if header is False:
            self.reading["names"] = list(sheet.columns)
        return sheet

    def keep_for_predictions(self, sheet: Sheet, features: list[str]) -> None:
        used = {self.target, *features}
        chosen = [name for name in self.id if name in sheet.columns] or [
            name
            for name in sheet.columns
            if name not in used and (name in (self.group, self.time, *self.reading.get("ids", ())) or is_id_name(name))
        ]
        self._shown = {sheet.as_written.get(name, name): sheet.columns[name] for name in chosen}
        self._targets = sheet.columns.get(self.target)

    def draw_rows(self, cells: Cells, labelled: np.ndarray, copies: np.ndarray) -> Rows:
        """For a new run. `copies` has the group of copies of each labelled row."""
        rows = self._splitter.split(cells, labelled, copies)
        self.split_of_rows = splits.as_text(list(rows.values()), len(cells.sheet.lines))
        return rows

    def _rows_of_the_run(self, cells: Cells, keys: np.ndarray, labelled: np.ndarray) -> Rows:
        """Of the training table. A checkpoint that does not list the split is of a run that ignored copies."""
        if self.split_of_rows:
            return dict(zip(SPLITS, splits.from_text(self.split_of_rows, len(SPLITS)), strict=True))
        if (self.time is None and self.group in (None, *cells.sheet.columns)) or not self.seen:
            rows = self._splitter.split(cells, labelled, np.arange(len(labelled)))
            if not self.seen or self.seen["rows"] == Seen.of(keys, rows):
                return rows
        return self.seen["rows"].rows_in(keys, labelled)

    def settle_rows(self, cells: Cells, keys: np.ndarray, digest: str, labelled: np.ndarray) -> Rows:
        """The training table, known by its `digest`, keeps its splits. Of any other, the unused rows are scored."""
        self.fingerprint, known_by = self.fingerprint or digest, {"rows": keys}
        if self.group in cells.sheet.columns:
            known_by["groups"] = fingerprints(cells.labels(self.group))
        # An id tells apart rows that happen to be alike. A row number does not, since it changes with the order.
        ids = self.id or self.reading.get("ids", ())
        if ids and all(name in cells.sheet.columns and not _counts_rows(cells, name) for name in ids):
            known_by["named rows"] = row_fingerprints(keys, *(fingerprints(cells.labels(name)) for name in ids))
        if digest == self.fingerprint:
            rows = self._rows_of_the_run(cells, keys, labelled)
            self.seen = self.seen or {kind: Seen.of(each, rows) for kind, each in known_by.items()}
            self._rows_were_split = True
            return rows
        kind = "named rows" if "named rows" in self.seen.keys() & known_by else "rows"
        rows = self.seen.get(kind, Seen()).held_out(known_by[kind], labelled)
        if "groups" in self.seen.keys() & known_by:  # a new row of a known subject is no test either
            is_used = self.seen["groups"].was_used(known_by["groups"])
            if count := is_used[rows["test"]].sum():
                notice(f"Not tested: {count:,} more rows of a '{self.group}' that training or validation had.")
            rows["test"] = rows["test"][~is_used[rows["test"]]]
        return {name: part for name, part in rows.items() if len(part) > 1}  # R² needs two


def _counts_rows(cells: Cells, name: str) -> bool:
    values = np.sort(cells.amounts(name).by_mark["point"])
    return values[0] in (0, 1) and bool((np.diff(values) == 1).all())


def names(option: Any) -> list[str]:
    """The command line gives `data.ignore=id` as a string, and `data.missing=[-999]` as numbers."""
    if option is None:
        return []
    return [plain_name(item) for item in (option if isinstance(option, list | tuple) else [option])]
