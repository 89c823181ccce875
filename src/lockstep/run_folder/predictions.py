"""The files that hold eval.py's predictions."""

import io
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lockstep.files import write_atomically
from lockstep.messages import UsageError
from lockstep.tables import csv_text

CELL_VALUES = 32  # a larger array per sample, such as a picture, goes into predictions.npy


def write(
    folder: Path, batches: list[Any], identifiers: Mapping[str, Sequence[Any]] = {}, true: Sequence[Any] | None = None
) -> str:
    """Takes `predict_step`'s outputs, and the data's `identifiers` and `true_values`. Returns what was written."""
    columns = _columns(batches)
    rows = next(iter(columns.values()), [])
    if all(isinstance(row, list) and all(isinstance(item, Mapping) for item in row) for row in rows):
        write_atomically(folder / "predictions.json", json.dumps([item for row in rows for item in row]))
        return f"predictions.json (samples: {len(rows):,})"
    if any(len(column) != len(rows) for column in columns.values()):
        lengths = ", ".join(f"'{name}' has {len(column):,}" for name, column in columns.items())
        raise UsageError(f"predict_step must return one row for each sample in every field, but {lengths}.")
    table = {name: _cells(folder, name, column) for name, column in columns.items()}
    beside = next((name for name in ("label", "prediction") if name in table), None)
    # A class is no true value of a picture or an embedding.
    if (
        true is not None
        and beside
        and "target" not in table
        and len(true) >= len(rows)
        and np.size(columns[beside][0]) == 1
    ):
        fields, after = list(table.items()), list(table).index(beside) + 1
        table = dict([*fields[:after], ("target", list(true[: len(rows)])), *fields[after:]])
    for name, column in identifiers.items():
        if len(column) < len(rows):
            raise UsageError(f"There are {len(rows):,} predictions for {len(column):,} samples. Return one for each.")
        # Cut, because a limit on the batches predicts only the first samples.
        table[f"input {name}" if name in (*table, "index") else name] = list(column[: len(rows)])
    lines = zip(range(len(rows)), *table.values(), strict=True)
    write_atomically(folder / "predictions.csv", csv_text([["index", *table], *lines]))
    return f"predictions.csv (samples: {len(rows):,})"


def _columns(batches: list[Any]) -> dict[str, list]:
    """A dict's fields keep their names. A tuple's are "prediction", "1", "2" and so on. "prediction" comes first."""
    columns: dict[str, list] = {}
    for batch in batches:
        if not isinstance(batch, Mapping):
            parts = batch if isinstance(batch, tuple) else [batch]
            batch = {position or "prediction": part for position, part in enumerate(parts)}
        for key, values in sorted(batch.items(), key=lambda field: field[0] != "prediction"):
            if isinstance(values, Tensor):
                values = values.float() if values.dtype in (torch.bfloat16, torch.float16) else values
                values = torch.atleast_1d(values).numpy()
            columns.setdefault(str(key), []).extend(values)
    return columns


def _cells(folder: Path, name: str, column: list) -> list:
    first = column[0]
    if isinstance(first, np.ndarray) and first.size > CELL_VALUES and len({row.shape for row in column}) == 1:
        file = "predictions.npy" if name == "prediction" else f"predictions_{''.join(filter(str.isalnum, name))}.npy"
        content = io.BytesIO()
        np.save(content, np.stack(column))
        write_atomically(folder / file, content.getbuffer())
        return [f"{file}[{at}]" for at in range(len(column))]
    return [_cell(value) for value in column]


def _cell(value: Any) -> Any:
    if isinstance(value, np.ndarray | Tensor):
        return value.item() if np.prod(value.shape) == 1 else json.dumps(value.tolist())
    return value
