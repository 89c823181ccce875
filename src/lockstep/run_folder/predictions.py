"""The files that hold eval.py's predictions."""

import io
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lockstep import UsageError
from lockstep.files import write_atomically
from lockstep.tables import csv_text

CELL_VALUES = 32  # a larger array per sample, such as a picture, goes into predictions.npy
Column = list[object]


def write(
    folder: Path,
    batches: Sequence[object],
    identifiers: Mapping[str, Sequence[object]] = {},
    true: Sequence[object] | None = None,
) -> str:
    """Write `predict_step`'s outputs beside the data's `identifiers` and `true_values`. Return what was written."""
    columns = _columns(batches)
    first_column = next(iter(columns.values()), [])
    count = len(first_column)
    records = _as_records(first_column)
    if records is not None:
        write_atomically(folder / "predictions.json", json.dumps(records))
        return f"predictions.json (samples: {count:,})"
    if any(len(column) != count for column in columns.values()):
        lengths = ", ".join(f"'{name}' has {len(column):,}" for name, column in columns.items())
        raise UsageError(f"predict_step must return one row for each sample in every field, but {lengths}.")

    # The data's columns are cut, because a limit on the batches predicts only the first samples.
    table = {}
    predicted = _column_to_compare(columns)
    for name, column in columns.items():
        table[name] = _cells(folder, name, column)
        if name == predicted and true is not None and len(true) >= count:
            table["target"] = list(true[:count])
    for name, values in identifiers.items():
        if len(values) < count:
            raise UsageError(f"There are {count:,} predictions for {len(values):,} samples. Return one for each.")
        is_taken = name in table or name == "index"
        table[f"input {name}" if is_taken else name] = list(values[:count])
    lines = zip(range(count), *table.values(), strict=True)
    write_atomically(folder / "predictions.csv", csv_text([["index", *table], *lines]))
    return f"predictions.csv (samples: {count:,})"


def _columns(batches: Sequence[object]) -> dict[str, Column]:
    """Join the batches' fields. "prediction" comes first."""
    columns: dict[str, Column] = {}
    for batch in batches:
        for name, values in sorted(_fields(batch).items(), key=lambda field: field[0] != "prediction"):
            if isinstance(values, Tensor):
                if values.dtype in (torch.bfloat16, torch.float16):
                    values = values.float()
                values = torch.atleast_1d(values).numpy()
            columns.setdefault(name, []).extend(values)
    return columns


def _fields(batch: object) -> dict[str, Any]:
    """A dict's fields keep their names. A tuple's are "prediction", "1", "2" and so on. Anything else is one field."""
    if isinstance(batch, Mapping):
        return {str(name): values for name, values in batch.items()}
    if isinstance(batch, tuple):
        return {str(position or "prediction"): values for position, values in enumerate(batch)}
    return {"prediction": batch}


def _as_records(column: Column) -> list[object] | None:
    """Return all samples' records end to end, if each sample has a list of them, as of the things found in it."""
    records: list[object] = []
    for row in column:
        if not (isinstance(row, list) and all(isinstance(item, Mapping) for item in row)):
            return None
        records += row
    return records


def _column_to_compare(columns: dict[str, Column]) -> str | None:
    """Return the name of the column that the true values belong beside, if there is one."""
    name = "label" if "label" in columns else "prediction"
    if name not in columns or "target" in columns:
        return None
    # A class is no true value of a picture or an embedding.
    return name if np.size(np.asarray(columns[name][0])) == 1 else None


def _cells(folder: Path, name: str, column: Column) -> Column:
    """Return a column's cells. Large arrays go into a file of their own, and their cells say where."""
    arrays = [row for row in column if isinstance(row, np.ndarray)]
    is_stackable = len(arrays) == len(column) and len({row.shape for row in arrays}) == 1
    if not is_stackable or arrays[0].size <= CELL_VALUES:
        return [_cell(value) for value in column]
    file = "predictions.npy" if name == "prediction" else f"predictions_{''.join(filter(str.isalnum, name))}.npy"
    content = io.BytesIO()
    np.save(content, np.stack(arrays))
    write_atomically(folder / file, content.getbuffer())
    return [f"{file}[{index}]" for index in range(len(column))]


def _cell(value: object) -> object:
    if not isinstance(value, np.ndarray | Tensor):
        return value
    return value.item() if np.prod(value.shape) == 1 else json.dumps(value.tolist())
