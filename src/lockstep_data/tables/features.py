"""A table whose columns are the features of a model, and one of them its target: a number or a class."""

import hashlib
from typing import Any, Unpack

import numpy as np
import pandas as pd
from torch.utils.data import Dataset

from lockstep import UsageError, notice
from lockstep.seen import row_fingerprints
from lockstep.splits import copy_groups, equal_by_chance
from lockstep_data.tables.cells import Cells
from lockstep_data.tables.classes import NO_CLASS, class_numbers, fit_classes
from lockstep_data.tables.columns import Column, encode, fit_categories, fit_numbers
from lockstep_data.tables.kinds import guess_kind
from lockstep_data.tables.names import plain_names
from lockstep_data.tables.report import column_report
from lockstep_data.tables.sheet import Sheet
from lockstep_data.tables.source import TableOptions, TableSource
from lockstep_data.tables.totals import note_rows, total_rows

_FIT = {"number": fit_numbers, "category": fit_categories}  # by the kinds that make a feature


class FeatureTable(TableSource):
    """Chooses the features, splits the rows, and encodes them as it has fitted on the training rows.

    A subclass writes `dataset`. configs/data/table.yaml explains the options.
    """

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
        **kwargs: Unpack[TableOptions],
    ) -> None:
        super().__init__(path, target, **kwargs)
        self.features = set(plain_names(features))
        self.ignore = set(plain_names(ignore))
        self.numeric = set(plain_names(numeric))
        self.categorical = set(plain_names(categorical))
        self.decimal = decimal
        if task not in (None, "regression", "classification"):
            raise UsageError(f"data.task is '{task}'. Use data.task=regression or data.task=classification.")
        self.classifies = task == "classification"
        # Fitted on the training rows, and stored in the checkpoint.
        self.columns: dict[str, Column] = {}
        self.target_column: Column = {}

    @property
    def number_width(self) -> int:
        """The columns of `numbers`. There is always one, since a linear layer needs an input."""
        return max(1, sum(column["kind"] == "number" for column in self.columns.values()))

    @property
    def category_width(self) -> int:
        """The columns of `categories`."""
        return sum(column["kind"] == "category" for column in self.columns.values())

    @property
    def category_count(self) -> int:
        """The highest code in `categories`. They run on from column to column, and 0 is one not seen in training."""
        return sum(len(column.get("values", ())) for column in self.columns.values())

    def dataset(self, numbers: np.ndarray, categories: np.ndarray, target: np.ndarray) -> Dataset:
        """Return the data set of one split, from arrays with a row for each sample.

        `numbers` are standardised, and `categories` are codes. `target` has the values in their own unit, or the
        classes counted from 0. A row that is only predicted may have no target, which is NaN or -1.
        """
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"columns": self.columns, "target": self.target_column}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.columns = state_dict["columns"]
        self.target_column = state_dict["target"]
        self.classifies = "names" in self.target_column
        super().load_state_dict(state_dict)

    def load_table(self) -> dict[str, Dataset]:
        is_new_run = not self.columns
        cells = self._read_cells()
        target = self._read_target(cells)
        labelled = np.flatnonzero(target != NO_CLASS if self.classifies else ~np.isnan(target))
        left_out = {}
        if is_new_run:
            left_out = self._fit(cells, labelled)
        for name in self.columns:
            cells.sheet.require(name, "the model was trained on")
        numbers, categories = encode(cells, self.columns)
        if is_new_run:
            self.reading["numbers"] = cells.style()
            self.reading["ids"] = _id_columns(cells.sheet, left_out)
        self.keep_for_predictions(cells.sheet, list(self.columns))
        self._report(cells, left_out, len(labelled))

        digest = _digest(numbers, categories, target)
        if self.classifies:  # a row is the same row after its class has been corrected
            keys = row_fingerprints(numbers, categories)
        else:
            keys = row_fingerprints(numbers, categories, target)
        self.rows = self.settle_rows(cells, keys, digest, labelled) | {"predict": np.arange(len(target))}

        del cells  # the text is far larger than the arrays, which are copied below
        # NumPy makes the copies, because it raises MemoryError where torch raises a RuntimeError like any other.
        return {name: self.dataset(numbers[rows], categories[rows], target[rows]) for name, rows in self.rows.items()}

    def _read_cells(self) -> Cells:
        """Read the table, without its notes and totals."""
        sheet = self.read(list(self.columns), is_trained=bool(self.columns))
        cells = self._cells_of(sheet.without(note_rows(sheet)))
        totals = total_rows(cells)
        if self.reading["version"] == 1:  # it left out only the unbroken run of totals at the end
            first_of_run = cells.sheet.row_count - len(totals)
            totals = [row for at, row in enumerate(totals) if row == first_of_run + at]
        if not totals:
            return cells
        return self._cells_of(cells.sheet.without(totals))

    def _cells_of(self, sheet: Sheet) -> Cells:
        style = self.reading.get("numbers")
        return Cells(sheet, self.missing, self.decimal, style, codes_are_text=self.reading["version"] == 1)

    def _read_target(self, cells: Cells) -> np.ndarray:
        """Return each row's target. A row without one has NaN for a number, and -1 for a class."""
        if self.columns and self.target not in cells.sheet.columns:  # a trained model, and rows to predict
            return np.full(cells.sheet.row_count, NO_CLASS if self.classifies else np.nan)
        cells.sheet.require(self.target, "data.target names")
        if self.classifies:
            if not self.target_column:
                self.target_column = {"kind": "category", "names": fit_classes(cells, self.target)}
            return class_numbers(cells, self.target, self.target_column["names"])
        filled = cells.is_filled(self.target)
        if filled.any() and not cells.amounts(self.target).is_number.any():
            example = cells.sheet.cell(self.target, int(filled.argmax()))[:40]
            raise UsageError(
                f"The target '{self.target}' holds text such as {example!r}, not numbers. "
                "For classes, use experiment=table_classifier. List words that mean no value in data.missing."
            )
        return cells.numbers(self.target)

    def _fit(self, cells: Cells, labelled: np.ndarray) -> dict[str, str]:
        """Choose the columns, split the rows, and fit on the training rows. Return why each other column is out."""
        self._check_named_columns(cells.sheet)
        names = sorted(set(cells.sheet.columns) - {self.target})  # so that the file's order changes nothing
        kinds = {name: self._kind(cells, name) for name in names}
        training_rows = self.draw_rows(cells, labelled, self._copy_groups(cells, kinds, labelled))["train"]

        if not self.target_column:
            fitted = fit_numbers(cells, self.target, training_rows)
            if fitted is None:
                raise UsageError(f"'{self.target}' is the same in every training row. Choose another data.target.")
            self.target_column = fitted

        left_out = {}
        for name, kind in kinds.items():
            if kind not in _FIT:
                left_out[name] = kind
                continue
            fitted = _FIT[kind](cells, name, training_rows)
            if fitted is None:
                left_out[name] = "the same in every training row"
            else:
                self.columns[name] = fitted
        if not self.columns:
            reasons = "; ".join(f"'{name}' is {reason}" for name, reason in list(left_out.items())[:10])
            raise UsageError(
                f"No column is left to predict '{self.target}' from ({reasons or 'there is no other'}). "
                "Name the ones to use in data.numeric or data.categorical."
            )
        return left_out

    def _check_named_columns(self, sheet: Sheet) -> None:
        for option in ("features", "ignore", "numeric", "categorical", "id"):
            for name in getattr(self, option):
                sheet.require(name, f"data.{option} names")
                if name == self.target:
                    raise UsageError(f"'{name}' is the target, so it is no feature. Remove it from data.{option}.")

    def _kind(self, cells: Cells, name: str) -> str:
        """Return "number" or "category", or else why the column is no feature. The options come before any guess."""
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
        if guess_kind(cells, name) in ("number", "an id"):
            return "number"
        return "category"

    def _copy_groups(self, cells: Cells, kinds: dict[str, str], rows: np.ndarray) -> np.ndarray:
        """Rows are copies if their features are equal, and in regression their targets too. See Note [Copies]."""
        columns = [cells.numbers(name) for name, kind in kinds.items() if kind == "number"]
        columns += [cells.labels(name) for name, kind in kinds.items() if kind == "category"]
        if not self.classifies:
            columns.append(cells.numbers(self.target))
        keys = np.zeros(len(rows), dtype=np.int64)  # equal for rows that are equal in the columns so far
        for column in columns:
            codes = pd.factorize(column[rows], use_na_sentinel=False)[0]
            keys = pd.factorize(keys * len(rows) + codes)[0]
        by_chance = equal_by_chance(keys, (pd.factorize(column[rows])[0] for column in columns))
        return copy_groups(keys, by_chance)

    def _report(self, cells: Cells, left_out: dict[str, str], labelled: int) -> None:
        count = cells.sheet.row_count
        source = f" from {self.path}" if self.path else ""
        listing = column_report(cells, self.columns, self.target, self.target_column, left_out)
        notice(f"Read {count:,} rows{source}:\n{listing}")
        if 0 < labelled < count:
            notice(f"{count - labelled:,} rows have no '{self.target}'. Training and metrics leave them out.")


def _id_columns(sheet: Sheet, left_out: dict[str, str]) -> list[str]:
    """Return the columns that were taken for ids, or else the first column of text whose cells all differ."""
    ids = [name for name, reason in left_out.items() if reason == "an id"]
    if ids:
        return ids
    for name, reason in left_out.items():
        if reason == "free text or an id" and len(sheet.columns[name].unique()) == sheet.row_count:
            return [name]
    return []


def _digest(*arrays: np.ndarray) -> str:
    """Hash the values and not the text, so that saving the file again changes nothing."""
    return hashlib.sha256(b"".join(np.nan_to_num(array).tobytes() for array in arrays)).hexdigest()
