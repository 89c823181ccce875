"""A table with one column to predict: a number or a class."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.utils.data import Dataset

import lockstep
from lockstep import UsageError, notice
from lockstep_examples.data.table_cells import Cells, is_number
from lockstep_examples.data.table_columns import (
    Column,
    class_numbers,
    describe,
    encode,
    fit,
    fit_classes,
    guess_kind,
    is_id_name,
    require,
)
from lockstep_examples.data.table_file import read_table
from lockstep_examples.data.table_layout import Header, plain_name
from lockstep_examples.data.table_totals import total_rows
from lockstep_examples.data.table_units import without_units

MAX_REPORT_LINES = 100


class Table(lockstep.DataModule):
    """A sample is (numbers, category codes, target). configs/data/table.yaml explains the options."""

    preparation = (
        "In the order of fitted.columns. `numbers` holds (x - mean) / std for each number column, with 0 for a gap, or "
        "one 0 if there is no such column. `categories` holds a code for each category column: the `values` of all "
        "those columns are counted through from 1, and an unseen one is 0. Values are casefolded, with single spaces "
        "and without leading zeros, and a gap is the empty text."
    )

    def __init__(
        self,
        path: str | None,
        target: str,
        features: list[str] | None = None,
        ignore: list[str] | None = None,
        numeric: list[str] | None = None,
        categorical: list[str] | None = None,
        missing: list[str] | None = None,
        decimal: str | None = None,
        encoding: str | None = None,
        val_fraction: float = 0.15,
        test_fraction: float = 0.15,
        header: Header = None,
        id: list[str] | None = None,
        task: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.path, self.target = path, plain_name(target)
        self.features, self.ignore = _names(features), _names(ignore)
        self.numeric, self.categorical = _names(numeric), _names(categorical)
        self.missing, self.decimal, self.encoding = _names(missing), decimal, encoding
        self.fractions = val_fraction, test_fraction
        self.header = header if header is None or isinstance(header, bool) else _names(header)
        self.id = _names(id)
        if task not in (None, "regression", "classification"):
            raise UsageError(f"data.task is '{task}'. Use data.task=regression or data.task=classification.")
        self.classifies = task == "classification"
        self._ids, self._rows = pd.DataFrame(), dict[str, np.ndarray]()
        # Fitted on the training rows, and stored in the checkpoint.
        self.columns: dict[str, Column] = {}
        self.target_column: Column = {}
        self.fingerprint = ""
        self.reading: dict[str, Any] = {"version": 2}

    @property
    def gives(self) -> str:
        return f"rows of a table with a {'class' if self.classifies else 'number'} to predict"

    def state_dict(self) -> dict[str, Any]:
        fitted = {"columns": self.columns, "target": self.target_column, "fingerprint": self.fingerprint}
        return fitted | ({"reading": self.reading} if self.reading["version"] > 1 else {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.columns, self.target_column = state_dict["columns"], state_dict["target"]
        self.fingerprint, self.classifies = state_dict["fingerprint"], "names" in self.target_column
        # A model of format 1 goes on reading tables as it did: with their totals, and whatever their first row is.
        # Other values would give another fingerprint, and the model would be tested on its training rows.
        self.reading = state_dict.get("reading", {"version": 1})

    def model_args(self) -> dict[str, Any]:
        inputs = {
            "numbers": max(1, sum(column["kind"] == "number" for column in self.columns.values())),
            "categories": sum(len(column.get("values", ())) for column in self.columns.values()),
        }
        if self.classifies:
            return inputs | {"classes": self.target_column["names"]}
        return inputs | {"target_mean": self.target_column["mean"], "target_std": self.target_column["std"]}

    def made_up_batch(self) -> list[torch.Tensor]:
        """Inputs like the table's, so that `lockstep export` does not need the file."""
        sizes, draw = self.model_args(), torch.Generator().manual_seed(0)
        width = sum(column["kind"] == "category" for column in self.columns.values())
        codes = torch.randint(sizes["categories"] + 1, (7, width), generator=draw, dtype=torch.int32)
        return [torch.randn(7, sizes["numbers"], generator=draw), codes]

    def identifiers(self, split: str) -> dict[str, list[str]]:
        return {str(name): column.iloc[self._rows[split]].tolist() for name, column in self._ids.items()}

    def read(self) -> pd.DataFrame:
        header = self.header
        if header is None and self.reading["version"] == 1:
            header = True
        if header is False and "names" in self.reading:  # so that a file without the target keeps the numbers
            header = self.reading["names"]
        optional = self.target if self.columns else None
        path = Path(str(self.path)).expanduser()
        return read_table(path, [self.target, *self.columns], self.encoding, header, optional)

    def load(self) -> dict[str, Dataset]:
        cells, is_new = self._cells(), not self.columns
        target = self._read_target(cells)
        labelled = np.flatnonzero(target >= 0 if self.classifies else ~np.isnan(target))
        left_out = self._fit(cells, self._split(labelled)["train"]) if is_new else {}
        for name in self.columns:
            require(cells, name, "the model was trained on")
        arrays = (*(tensor.numpy() for tensor in encode(cells, self.columns)), target)
        if is_new:
            self._remember_reading(cells, left_out)
        self._keep_ids(cells)
        self._report(cells, left_out, len(labelled))
        del cells  # the text is far larger than the arrays, which are copied below

        # Of the values and not the bytes, so that saving the file again cannot turn training rows into test rows.
        digest = hashlib.sha256()
        for array in arrays:
            digest.update(np.nan_to_num(array).tobytes())
        self.fingerprint = self.fingerprint or digest.hexdigest()
        if self.fingerprint == digest.hexdigest():
            rows = self._split(labelled)
        else:
            rows = {"test": labelled} if len(labelled) > 1 else {}  # R² needs two
            notice(f"The model was trained on another table, so this one is not split{'' if rows else ' or tested'}.")
        self._rows = rows | {"predict": np.arange(len(target))}
        # NumPy makes the copies, because it raises MemoryError where torch raises a RuntimeError like any other.
        return {
            name: lockstep.TensorRows(*(torch.from_numpy(array[chosen]) for array in arrays))
            for name, chosen in self._rows.items()
        }

    def _cells(self) -> Cells:
        cells = Cells(self.read(), self.missing, self.decimal, self.reading.get("numbers"), self.reading["version"])
        if cells.version > 1 and (totals := total_rows(cells)):
            cells.table = cells.table.drop(index=totals)
        return cells

    def _read_target(self, cells: Cells) -> np.ndarray:
        """A row without one has NaN for a number, and -1 for a class."""
        if self.columns and self.target not in cells.table:
            return np.full(len(cells.table), -1 if self.classifies else np.nan)
        require(cells, self.target, "data.target names")
        if self.classifies:
            self.target_column = self.target_column or fit_classes(cells, self.target)
            return class_numbers(cells, self.target, self.target_column)
        text = cells.filled(self.target)
        if len(text) and not is_number(without_units(text.head(1000))).any():
            raise UsageError(
                f"The target '{self.target}' holds text such as {text.iloc[0][:40]!r}, not numbers. "
                "For classes, use experiment=table_classifier. List words that mean no value in data.missing."
            )
        return cells.numbers(self.target)

    def _remember_reading(self, cells: Cells, left_out: dict[str, str]) -> None:
        ids = [name for name, reason in left_out.items() if reason == "an id"]
        texts = [name for name, reason in left_out.items() if reason == "free text or an id"]
        self.reading |= {
            "numbers": cells.reading(),
            "ids": ids or [name for name in texts if cells.table[name].is_unique][:1],
        }
        if self.header is False:
            self.reading["names"] = list(cells.table)

    def _keep_ids(self, cells: Cells) -> None:
        unused = [name for name in cells.table if name != self.target and name not in self.columns]
        chosen = [name for name in self.id if name in cells.table] or [
            name for name in unused if name in self.reading.get("ids", ()) or is_id_name(name)
        ]
        self._ids = cells.table[chosen].rename(columns=cells.attrs.get("as_written", {}))

    def _split(self, labelled: np.ndarray) -> dict[str, np.ndarray]:
        sizes = [round(len(labelled) * fraction) for fraction in self.fractions if fraction > 0]
        if min(sizes, default=len(labelled)) < 2:
            raise UsageError(
                f"{len(labelled)} rows have a value for '{self.target}', and validation and test need two each. "
                "Use more rows, or raise data.val_fraction and data.test_fraction."
            )
        parts = self.split(len(labelled), *self.fractions)
        return {name: labelled[part.numpy()] for name, part in zip(("train", "val", "test"), parts, strict=True)}

    def _fit(self, cells: Cells, rows: np.ndarray) -> dict[str, str]:
        """Choose and fit the columns. Return the reason for each that is left out."""
        for option in ("features", "ignore", "numeric", "categorical", "id"):
            for name in getattr(self, option):
                require(cells, name, f"data.{option} names")
                if name == self.target:
                    raise UsageError(f"'{name}' is the target, so it is no feature. Remove it from data.{option}.")
        fitted = fit(cells, self.target, "category" if self.classifies else "number", rows)
        self.target_column = self.target_column or fitted or {}
        if not fitted:
            raise UsageError(f"'{self.target}' is the same in every training row. Choose another data.target.")
        left_out = {}
        for name in sorted(set(cells.table) - {self.target}):  # sorted, so that the file's order changes nothing
            kind = self._kind(cells, name)
            if kind not in ("number", "category"):
                left_out[name] = kind
            elif column := fit(cells, name, kind, rows):
                self.columns[name] = column
            else:
                left_out[name] = "the same in every training row"
        if not self.columns:
            reasons = "; ".join(f"'{name}' is {reason}" for name, reason in list(left_out.items())[:10])
            raise UsageError(
                f"No column is left to predict '{self.target}' from ({reasons or 'there is no other'}). "
                "Name the ones to use in data.numeric or data.categorical."
            )
        return left_out

    def _kind(self, cells: Cells, name: str) -> str:
        if name in self.ignore:
            return "in data.ignore"
        if name in self.id:
            return "an id"
        if name in self.categorical:
            return "category"
        if name in self.numeric:
            return "number"
        if not self.features:
            return guess_kind(cells, name)
        if name not in self.features:
            return "not in data.features"
        return "number" if guess_kind(cells, name) in ("number", "an id") else "category"

    def _report(self, cells: Cells, left_out: dict[str, str], labelled: int) -> None:
        lines = {}
        for name in cells.table:
            if name == self.target:
                lines[name] = f"target: {describe(cells, name, self.target_column)}"
            elif name in self.columns:
                lines[name] = describe(cells, name, self.columns[name])
            else:
                lines[name] = f"left out: {left_out.get(name, 'not used in training')}"
        if len(lines) > MAX_REPORT_LINES:
            lines = {name: line for name, line in lines.items() if not line.startswith("number,")}
            lines["all others"] = "number"
        width = min(40, max(map(len, lines)))
        listing = "".join(f"\n  {name:{width}}  {line}" for name, line in lines.items())
        notice(f"Read {len(cells.table):,} rows{f' from {self.path}' if self.path else ''}:{listing}")
        if 0 < labelled < len(cells.table):
            notice(
                f"{len(cells.table) - labelled:,} rows have no '{self.target}'. Training and metrics leave them out."
            )


def _names(option: Any) -> list[str]:
    """The command line gives `data.ignore=id` as a string, and `data.missing=[-999]` as numbers."""
    if option is None:
        return []
    return [plain_name(item) for item in (option if isinstance(option, list | tuple) else [option])]
