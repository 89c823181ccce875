"""A table with one column to predict: a number or a class."""

import hashlib
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.utils.data import Dataset

import lockstep
from lockstep import UsageError, notice
from lockstep.seen import row_fingerprints
from lockstep.splits import copy_groups, equal_by_chance
from lockstep_examples.data.table_cells import Cells
from lockstep_examples.data.table_columns import (
    Column,
    class_numbers,
    describe,
    encode,
    fit,
    fit_classes,
    guess_kind,
    require,
)
from lockstep_examples.data.table_source import TableSource, names
from lockstep_examples.data.table_totals import note_rows, total_rows

MAX_REPORT_LINES = 100


class Table(TableSource):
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
        *,
        decimal: str | None = None,
        task: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(path, target, **kwargs)
        self.features, self.ignore = set(names(features)), set(names(ignore))
        self.numeric, self.categorical, self.decimal = set(names(numeric)), set(names(categorical)), decimal
        if task not in (None, "regression", "classification"):
            raise UsageError(f"data.task is '{task}'. Use data.task=regression or data.task=classification.")
        self.classifies = task == "classification"
        # Fitted on the training rows, and stored in the checkpoint.
        self.columns: dict[str, Column] = {}
        self.target_column: Column = {}

    @property
    def gives(self) -> str:
        return f"rows of a table with a {'class' if self.classifies else 'number'} to predict"

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"columns": self.columns, "target": self.target_column}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.columns, self.target_column = state_dict["columns"], state_dict["target"]
        self.classifies = "names" in self.target_column
        super().load_state_dict(state_dict)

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

    def load_table(self) -> dict[str, Dataset]:
        cells, is_new = self._cells(), not self.columns
        target = self._read_target(cells)
        labelled = np.flatnonzero(target >= 0 if self.classifies else ~np.isnan(target))
        left_out = self._fit(cells, labelled) if is_new else {}
        for name in self.columns:
            require(cells, name, "the model was trained on")
        arrays = (*encode(cells, self.columns), target)
        if is_new:
            self._remember_reading(cells, left_out)
        self.keep_for_predictions(cells.sheet, list(self.columns))
        self._report(cells, left_out, len(labelled))
        # Of the values and not of the text, so that saving the file again changes nothing.
        digest = hashlib.sha256(b"".join(np.nan_to_num(array).tobytes() for array in arrays)).hexdigest()
        keys = row_fingerprints(*(arrays[:2] if self.classifies else arrays))  # a class may be corrected later
        self.rows = self.settle_rows(cells, keys, digest, labelled) | {"predict": np.arange(len(target))}
        del cells  # the text is far larger than the arrays, which are copied below
        # NumPy makes the copies, because it raises MemoryError where torch raises a RuntimeError like any other.
        return {
            name: lockstep.TensorRows(*(torch.from_numpy(array[chosen]) for array in arrays))
            for name, chosen in self.rows.items()
        }

    def _cells(self) -> Cells:
        sheet, is_first_version = self.read(list(self.columns), bool(self.columns)), self.reading["version"] == 1
        options = self.missing, self.decimal, self.reading.get("numbers"), is_first_version
        cells = Cells(sheet.without(note_rows(sheet)), *options)
        totals = total_rows(cells)
        if is_first_version:
            totals = [row for at, row in enumerate(totals) if row == len(cells.sheet.lines) - len(totals) + at]
        return Cells(cells.sheet.without(totals), *options) if totals else cells

    def _read_target(self, cells: Cells) -> np.ndarray:
        """A row without one has NaN for a number, and -1 for a class."""
        if self.columns and self.target not in cells.sheet.columns:
            return np.full(len(cells.sheet.lines), -1 if self.classifies else np.nan)
        require(cells, self.target, "data.target names")
        if self.classifies:
            self.target_column = self.target_column or {"kind": "category", "names": fit_classes(cells, self.target)}
            return class_numbers(cells, self.target, self.target_column["names"])
        if (filled := cells.is_filled(self.target)).any() and not cells.amounts(self.target).is_number.any():
            raise UsageError(
                f"The target '{self.target}' holds text such as "
                f"{cells.sheet.cell(self.target, int(filled.argmax()))[:40]!r}, not numbers. "
                "For classes, use experiment=table_classifier. List words that mean no value in data.missing."
            )
        return cells.numbers(self.target)

    def _remember_reading(self, cells: Cells, left_out: dict[str, str]) -> None:
        ids = [name for name, reason in left_out.items() if reason == "an id"]
        texts = [name for name, reason in left_out.items() if reason == "free text or an id"]
        unique = [name for name in texts if len(cells.sheet.columns[name].unique()) == len(cells.sheet.lines)]
        self.reading |= {"numbers": cells.reading(), "ids": ids or unique[:1]}

    def _fit(self, cells: Cells, labelled: np.ndarray) -> dict[str, str]:
        """Choose the columns, split the rows, and fit on the training rows. Return why each other column is out."""
        for option in ("features", "ignore", "numeric", "categorical", "id"):
            for name in getattr(self, option):
                require(cells, name, f"data.{option} names")
                if name == self.target:
                    raise UsageError(f"'{name}' is the target, so it is no feature. Remove it from data.{option}.")
        # Sorted, so that the file's order changes nothing.
        kinds = {name: self._kind(cells, name) for name in sorted(set(cells.sheet.columns) - {self.target})}
        rows = self.draw_rows(cells, labelled, self._copies(cells, kinds, labelled))["train"]
        self.target_column = self.target_column or fit(cells, self.target, "number", rows) or {}
        if not self.target_column:
            raise UsageError(f"'{self.target}' is the same in every training row. Choose another data.target.")
        left_out = {}
        for name, kind in kinds.items():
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

    def _copies(self, cells: Cells, kinds: dict[str, str], rows: np.ndarray) -> np.ndarray:
        """Rows are copies if their features are equal, and in regression their targets too."""
        values = [cells.numbers(name) for name, kind in kinds.items() if kind == "number"]
        values += [cells.labels(name) for name, kind in kinds.items() if kind == "category"]
        if not self.classifies:
            values.append(cells.numbers(self.target))
        keys = np.zeros(len(rows), dtype=np.int64)
        for column in values:
            codes = pd.factorize(column[rows], use_na_sentinel=False)[0]
            keys = pd.factorize(keys * len(rows) + codes)[0]
        return copy_groups(keys, equal_by_chance(keys, (pd.factorize(column[rows])[0] for column in values)))

    def _kind(self, cells: Cells, name: str) -> str:
        if name in self.ignore:
            return "in data.ignore"
        if name in self.id:
            return "an id"
        if name in self.categorical:
            return "category"
        if name in self.numeric:
            return "number"
        if name in (self.group, self.time) and name not in self.features:
            return "for the split"
        if not self.features:
            return guess_kind(cells, name)
        if name not in self.features:
            return "not in data.features"
        return "number" if guess_kind(cells, name) in ("number", "an id") else "category"

    def _report(self, cells: Cells, left_out: dict[str, str], labelled: int) -> None:
        lines, count = {}, len(cells.sheet.lines)
        for name in cells.sheet.columns:
            if name == self.target:
                lines[name] = f"target: {describe(cells, name, self.target_column)}"
            elif name in self.columns:
                lines[name] = describe(cells, name, self.columns[name])
            else:
                lines[name] = f"left out: {left_out.get(name, 'not used in training')}"
        if len(lines) > MAX_REPORT_LINES:
            shown = {name: line for name, line in lines.items() if name not in self.columns}
            kinds = " or ".join(sorted({column["kind"] for column in self.columns.values()}))
            lines = dict(list(shown.items())[:MAX_REPORT_LINES]) | {f"{len(self.columns):,} features": kinds}
        width = min(40, max(map(len, lines)))
        listing = "".join(f"\n  {name:{width}}  {line}" for name, line in lines.items())
        notice(f"Read {count:,} rows{f' from {self.path}' if self.path else ''}:{listing}")
        if 0 < labelled < count:
            notice(f"{count - labelled:,} rows have no '{self.target}'. Training and metrics leave them out.")
