"""What the data modules that read a table share: its options, its target, its ids and its splits."""

import io
from collections.abc import Mapping
from contextlib import redirect_stderr, suppress
from pathlib import Path
from typing import Any, NotRequired, TypedDict, Unpack

import numpy as np
import pyarrow as pa
from torch.utils.data import Dataset

import lockstep
from lockstep import UsageError, notice, splits
from lockstep.seen import SPLITS, Seen, fingerprints, row_fingerprints
from lockstep_data.options import DataOptions
from lockstep_data.tables.cells import Cells, NumberStyle
from lockstep_data.tables.files.layout import Header, Wanted
from lockstep_data.tables.files.read import read_table
from lockstep_data.tables.kinds import is_id_name
from lockstep_data.tables.names import plain_name, plain_names
from lockstep_data.tables.sheet import Sheet
from lockstep_data.tables.splits import FEWEST_ROWS, Rows, Splitter


class TableOptions(DataOptions, total=False):
    """The optional arguments of `TableSource`, as the type of a subclass's `**kwargs`."""

    missing: list[str] | None
    encoding: str | None
    val_fraction: float
    test_fraction: float
    header: Header
    id: list[str] | None
    group: str | None
    time: str | None
    time_format: str | None


class Reading(TypedDict):
    """How the training table was read. A checkpoint stores it, so that its model gets the same rows and values."""

    # Version 1 keeps totals above the last row, and always finds a header. Up to version 2, durations have the
    # file's own unit, and `Wanted.as_version_2` applies.
    version: int
    names: NotRequired[list[str]]  # the columns of a file without a header
    numbers: NotRequired[NumberStyle]
    ids: NotRequired[list[str]]  # the columns that look like ids


class TableSource(lockstep.DataModule):
    """The base of a data module that reads a table. configs/data/table.yaml explains the options.

    A subclass writes `load_table`, which calls, in this order:

    1. `read`, for the table.
    2. `draw_rows`, in a new run only, which splits the rows. Whatever is fitted, is fitted on its "train" rows.
    3. `settle_rows`, whose result goes into `self.rows`: the rows of each split, in this table or a changed one.
    4. `keep_for_predictions`, which picks the columns that predictions.csv repeats.
    """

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
        **kwargs: Unpack[DataOptions],
    ) -> None:
        super().__init__(**kwargs)
        self.path = path
        self.target = plain_name(target)
        self.missing = plain_names(missing)
        self.encoding = encoding
        self.id = plain_names(id)
        self.header = header
        if header is not None and not isinstance(header, bool):
            self.header = plain_names(header)
        self.group = None if group is None else plain_name(group)
        self.time = None if time is None else plain_name(time)
        if self.time and kwargs.get("folds"):
            raise UsageError("data.folds would train on later rows than it validates on. Leave it or data.time out.")
        if time_format is not None:
            if time is None:
                raise UsageError("data.time_format is the spelling of data.time. Name that column too.")
            time_format = str(time_format)
        self._splitter = Splitter(self.draw_split, (val_fraction, test_fraction), self.group, self.time, time_format)

        self.rows: Rows = {}
        self._shown: dict[str, pa.Array] = {}  # the columns that predictions.csv repeats, by their names as written
        self._targets: pa.Array | None = None
        self._as_version_2 = False

        # Stored in the checkpoint.
        self.fingerprint = ""  # the digest of the training table
        self.split_of_rows = ""  # which split each of its rows is in
        self.seen: dict[str, Seen] = {}  # the "rows", and if the table has such columns, its "named rows" and "groups"
        self.reading: Reading = {"version": 3}

    def state_dict(self) -> dict[str, Any]:
        seen = {kind: each.state_dict() for kind, each in self.seen.items()}
        return {"reading": self.reading, "fingerprint": self.fingerprint, "split": self.split_of_rows, "seen": seen}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.reading = state_dict.get("reading", {"version": 1})
        self.fingerprint = state_dict["fingerprint"]
        self.split_of_rows = state_dict.get("split", "")
        self.seen = {kind: Seen(state) for kind, state in state_dict.get("seen", {}).items()}

    def identifiers(self, split: str) -> dict[str, list[str]]:
        return {name: text.take(self.rows[split]).to_pylist() for name, text in self._shown.items()}

    def training_names(self) -> dict[str, list[int] | list[str]]:
        return {"row of data, from 0": self.rows["train"].tolist(), **self.identifiers("train")}

    def true_values(self, split: str) -> list[str] | None:
        if self._targets is None:
            return None
        return self._targets.take(self.rows[split]).to_pylist()

    def load_table(self) -> Mapping[str, Dataset | list[Any]]:
        """Return the samples of each split. A subclass writes this in place of `load`."""
        raise NotImplementedError

    def load(self) -> dict[str, Any]:
        """A run from before version 3 reads its own table as it did then, and any other table in today's way."""
        if self.reading["version"] < 3:
            self._as_version_2 = True
            with suppress(UsageError), redirect_stderr(io.StringIO()):
                loaded = self.load_table()
                if "train" in loaded:  # only the run's own table has that split
                    return dict(loaded)
            self._as_version_2 = False
        return dict(self.load_table())

    def read(self, features: list[str], is_trained: bool, text: str | None = None) -> Sheet:
        """Read the file, which should have the columns `features`. `text` names one of them that is free text.

        If the model `is_trained`, the file may lack the target.
        """
        header = self.header
        if header is None and self.reading["version"] == 1:
            header = True
        if header is False and "names" in self.reading:  # so that a file without the target keeps the numbers
            header = self.reading["names"]
        wanted = Wanted(
            names=[self.target, *features],
            header=header,
            optional=self.target if is_trained else None,
            text=text,
            as_version_2=self._as_version_2,
        )
        path = Path(str(self.path)).expanduser()
        sheet = read_table(path, wanted, self.encoding, durations_in_seconds=self.reading["version"] >= 3)
        if header is False:
            self.reading["names"] = list(sheet.columns)
        return sheet

    def keep_for_predictions(self, sheet: Sheet, features: list[str]) -> None:
        """Keep the target, and the columns of data.id or else those that look like ids."""
        chosen = [name for name in self.id if name in sheet.columns]
        if not chosen:
            used = {self.target, *features}
            unused = [name for name in sheet.columns if name not in used]
            known_ids = (self.group, self.time, *self.reading.get("ids", ()))
            chosen = [name for name in unused if name in known_ids or is_id_name(name)]
        self._shown = {sheet.as_written.get(name, name): sheet.columns[name] for name in chosen}
        self._targets = sheet.columns.get(self.target)

    def draw_rows(self, cells: Cells, labelled: np.ndarray, copies: np.ndarray) -> Rows:
        """Split the `labelled` rows for a new run. `copies` has each one's group, from `splits.copy_groups`."""
        rows = self._splitter.split(cells, labelled, copies)
        self.split_of_rows = splits.as_text(list(rows.values()), cells.sheet.row_count)
        return rows

    def settle_rows(self, cells: Cells, keys: np.ndarray, digest: str, labelled: np.ndarray) -> Rows:
        """Return the rows of each split. `keys` has a fingerprint of each row, and `digest` one of the whole table.

        The training table keeps its splits. Of any other table, the rows that the run has not used are scored.
        """
        if not self.fingerprint:
            self.fingerprint = digest
        keys_by_kind = self._keys_by_kind(cells, keys)
        if digest != self.fingerprint:
            return self._unused_rows(keys_by_kind, labelled)
        rows = self._rows_of_the_run(cells, keys, labelled)
        if not self.seen:
            self.seen = {kind: Seen.of(each, rows) for kind, each in keys_by_kind.items()}
        self.rows_were_split = True
        return rows

    def _keys_by_kind(self, cells: Cells, keys: np.ndarray) -> dict[str, np.ndarray]:
        """Return each way in which this table's rows can be recognised. The kinds are those of `self.seen`."""
        columns = cells.sheet.columns
        by_kind = {"rows": keys}
        if self.group in columns:
            by_kind["groups"] = fingerprints(cells.labels(self.group))
        # An id tells apart rows that happen to be alike. A row number does not, since it changes with the order.
        ids = self.id or self.reading.get("ids", [])
        if ids and all(name in columns and not _counts_rows(cells, name) for name in ids):
            id_keys = [fingerprints(cells.labels(name)) for name in ids]
            by_kind["named rows"] = row_fingerprints(keys, *id_keys)
        return by_kind

    def _rows_of_the_run(self, cells: Cells, keys: np.ndarray, labelled: np.ndarray) -> Rows:
        """Return the splits of the training table."""
        if self.split_of_rows:
            return dict(zip(SPLITS, splits.from_text(self.split_of_rows, len(SPLITS)), strict=True))
        # A checkpoint that does not list the split is of a run that ignored copies. Its draw is repeated.
        can_draw_again = self.time is None and self.group in (None, *cells.sheet.columns)
        if can_draw_again or not self.seen:
            rows = self._splitter.split(cells, labelled, np.arange(len(labelled)))
            if not self.seen or self.seen["rows"] == Seen.of(keys, rows):
                return rows
        return self.seen["rows"].rows_in(keys, labelled)

    def _unused_rows(self, keys_by_kind: dict[str, np.ndarray], labelled: np.ndarray) -> Rows:
        """Return the rows to validate and to test on, of a table that is not the training table."""
        shared_kinds = self.seen.keys() & keys_by_kind.keys()
        kind = "named rows" if "named rows" in shared_kinds else "rows"
        rows = self.seen.get(kind, Seen()).held_out(keys_by_kind[kind], labelled)
        if "groups" in shared_kinds:  # a new row of a known subject is no test either
            is_used = self.seen["groups"].was_used(keys_by_kind["groups"])[rows["test"]]
            if is_used.any():
                notice(f"Not tested: {is_used.sum():,} more rows of a '{self.group}' that training or validation had.")
            rows["test"] = rows["test"][~is_used]
        return {name: part for name, part in rows.items() if len(part) >= FEWEST_ROWS}


def _counts_rows(cells: Cells, name: str) -> bool:
    values = np.sort(cells.amounts(name).by_mark["point"])
    return values[0] in (0, 1) and bool((np.diff(values) == 1).all())
