"""The files that hold eval.py's predictions."""

import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lockstep.files import write_atomically
from lockstep.tables import csv_text

CELL_VALUES = 32  # a larger array per sample, such as a picture, goes into predictions.npy


def write(folder: Path, batches: list[Any]) -> str:
    """Takes what `predict_step` returned for each batch. Returns what was written."""
    columns = _columns(batches)
    rows = columns["prediction"]
    if all(isinstance(row, list) and all(isinstance(item, Mapping) for item in row) for row in rows):
        write_atomically(folder / "predictions.json", json.dumps([item for row in rows for item in row]))
        return f"predictions.json (samples: {len(rows):,})"
    cells = [_cells(folder, name, column) for name, column in columns.items()]
    lines = zip(range(len(rows)), *cells, strict=True)
    write_atomically(folder / "predictions.csv", csv_text([["index", *columns], *lines]))
    return f"predictions.csv (samples: {len(rows):,})"


def _columns(batches: list[Any]) -> dict[str, list]:
    """A dict or a tuple gives further columns. The first is the prediction, unless one has that name."""
    columns: dict[str, list] = {"prediction": []}
    for batch in batches:
        fields = (
            batch if isinstance(batch, Mapping) else dict(enumerate(batch if isinstance(batch, tuple) else [batch]))
        )
        main = "prediction" if "prediction" in fields else next(iter(fields))
        for key, values in fields.items():
            if isinstance(values, Tensor):
                values = values.float() if values.dtype in (torch.bfloat16, torch.float16) else values
                values = torch.atleast_1d(values).numpy()
            columns.setdefault("prediction" if key == main else str(key), []).extend(values)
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
