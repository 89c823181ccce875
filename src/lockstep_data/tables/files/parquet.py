"""Reads a Parquet file."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from lockstep import UsageError
from lockstep_data.tables.names import plain_name
from lockstep_data.tables.sheet import TEXT, Sheet, check_size

PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
NUMBER_TESTS = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_duration)


def read_parquet(path: Path, durations_in_seconds: bool) -> Sheet:
    """Each program stores durations in another unit. With `durations_in_seconds`, they all get that one."""
    try:
        with pq.ParquetFile(path) as file:
            check_size(path, file.metadata.num_rows, file.metadata.num_columns)
            table = file.read()
    except MemoryError:  # Arrow's is an ArrowException too, and the file is not to blame
        raise
    except pa.ArrowException as error:
        raise UsageError(f"{path} is not a readable Parquet file: {error} Copy or export it again.") from None

    # Through text, which loses no digit, a column is encoded by the same code in every format.
    columns = [_as_text(column, durations_in_seconds) for column in table.columns]
    sheet = Sheet.of(path, table.column_names, columns, np.arange(table.num_rows) + 1)
    for field in table.schema:
        sheet.types[plain_name(field.name)] = _kind(field.type)
        if pa.types.is_nested(field.type):
            sheet.nested[plain_name(field.name)] = 1

    # Parquet keeps pandas' categories only if they are text. For others, and for the index, pandas leaves a note.
    note = table.schema.pandas_metadata or {}
    for column in note.get("columns", ()):
        if column.get("pandas_type") == "categorical":
            sheet.types[plain_name(column.get("field_name"))] = "category"
    for name in note.get("index_columns", ()):
        if isinstance(name, str):
            sheet.types[plain_name(name)] = "an id"
    return sheet


def _kind(dtype: pa.DataType) -> str:
    if any(test(dtype) for test in NUMBER_TESTS):
        return "number"
    if pa.types.is_temporal(dtype):
        return "dates"
    return "text"


def _as_text(column: pa.ChunkedArray, durations_in_seconds: bool) -> pa.ChunkedArray:
    if durations_in_seconds and pa.types.is_duration(column.type):
        ticks = column.cast(pa.int64()).cast(pa.float64(), safe=False)
        column = pc.divide(ticks, PER_SECOND[column.type.unit])
    try:
        return column.cast(TEXT).fill_null("")
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid):  # lists, records and pictures
        return pa.chunked_array([[""] * len(column)], TEXT)
