"""A table with one column of numbers to predict."""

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
from lockstep_examples.data.table_columns import Column, describe, encode, fit, guess_kind, require
from lockstep_examples.data.table_file import plain_name, read_table

MAX_REPORT_LINES = 100


class Table(lockstep.DataModule):
    """A sample is (numbers, category codes, target). configs/data/table.yaml explains the options."""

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
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.path, self.target = path, plain_name(target)
        self.features, self.ignore = _names(features), _names(ignore)
        self.numeric, self.categorical = _names(numeric), _names(categorical)
        self.missing, self.decimal, self.encoding = _names(missing), decimal, encoding
        self.fractions = val_fraction, test_fraction
        # Fitted on the training rows, and stored in the checkpoint.
        self.columns: dict[str, Column] = {}
        self.target_column: Column = {}
        self.fingerprint = ""

    def state_dict(self) -> dict[str, Any]:
        return {"columns": self.columns, "target": self.target_column, "fingerprint": self.fingerprint}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.columns, self.target_column = state_dict["columns"], state_dict["target"]
        self.fingerprint = state_dict["fingerprint"]

    def model_args(self) -> dict[str, Any]:
        return {
            "numbers": max(1, sum(column["kind"] == "number" for column in self.columns.values())),
            "categories": sum(len(column.get("values", ())) for column in self.columns.values()),
            "target_mean": self.target_column["mean"],
            "target_std": self.target_column["std"],
        }

    def read(self) -> pd.DataFrame:
        return read_table(Path(str(self.path)).expanduser(), [self.target, *self.columns], self.encoding)

    def load(self) -> dict[str, Dataset]:
        cells = Cells(self.read(), self.missing, self.decimal)
        target = self._read_target(cells)
        labelled = np.flatnonzero(~np.isnan(target))
        left_out = {} if self.columns else self._fit(cells, self._split(labelled)["train"])
        for name in self.columns:
            require(cells, name, "the model was trained on")
        tensors = (*encode(cells, self.columns), torch.tensor(target))
        self._report(cells, left_out, len(labelled))
        del cells  # the text is far larger than the tensors, which are copied below

        # Of the values and not the bytes, so that saving the file again cannot turn training rows into test rows.
        digest = hashlib.sha256()
        for tensor in tensors:
            digest.update(tensor.nan_to_num().numpy().tobytes())
        self.fingerprint = self.fingerprint or digest.hexdigest()
        if self.fingerprint == digest.hexdigest():
            rows = self._split(labelled)
        else:
            rows = {"test": labelled} if len(labelled) > 1 else {}  # R² needs two
            notice(f"The model was trained on another table, so this one is not split{'' if rows else ' or tested'}.")
        splits: dict[str, Dataset] = {name: lockstep.TensorRows(*(t[rows[name]] for t in tensors)) for name in rows}
        return splits | {"predict": lockstep.TensorRows(*tensors)}

    def _read_target(self, cells: Cells) -> np.ndarray:
        if self.columns and self.target not in cells.table:
            return np.full(len(cells.table), np.nan)
        require(cells, self.target, "data.target names")
        text = cells.filled(self.target)
        if len(text) and not is_number(text.head(1000)).any():
            raise UsageError(
                f"The target '{self.target}' holds text such as {text.iloc[0][:40]!r}, not numbers. "
                "Choose another data.target, or list words that mean no value in data.missing."
            )
        return cells.numbers(self.target)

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
        for option in ("features", "ignore", "numeric", "categorical"):
            for name in getattr(self, option):
                require(cells, name, f"data.{option} names")
                if name == self.target:
                    raise UsageError(f"'{name}' is the target, so it is no feature. Remove it from data.{option}.")
        self.target_column = fit(cells, self.target, "number", rows) or {}
        if not self.target_column:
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
            lines = {name: line for name, line in lines.items() if not line.startswith("number")}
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
