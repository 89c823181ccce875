"""Reads the formats whose cells have types: Parquet, Excel's workbooks and JSON."""

import json
import re
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from lockstep import UsageError, extras, notice
from lockstep_examples.data.table_layout import Wanted, find_header, first_rows, plain_name
from lockstep_examples.data.table_records import Opener, Record
from lockstep_examples.data.table_rows import as_sheet, data_rows, without_underline
from lockstep_examples.data.table_sheet import TEXT, Sheet, StoredNumber, check_bytes, check_size

PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}

# Parquet


def read_parquet(path: Path, in_seconds: bool) -> Sheet:
    """With `in_seconds`, durations get that unit. Each program stores them in another."""
    try:
        with pq.ParquetFile(path) as file:
            check_size(path, file.metadata.num_rows, file.metadata.num_columns)
            table = file.read()
    except MemoryError:  # Arrow's is an ArrowException too, and the file is not to blame
        raise
    except pa.ArrowException as error:
        raise UsageError(f"{path} is not a readable Parquet file: {error} Copy or export it again.") from None
    # Through text, which loses no digit, a column is encoded by the same code in every format.
    columns = [_as_text(_in_seconds(column) if in_seconds else column) for column in table.columns]
    sheet = Sheet.of(path, table.column_names, columns, np.arange(table.num_rows) + 1)
    for each in table.schema:
        kind = "number" if _is_number(each.type) else "dates" if pa.types.is_temporal(each.type) else "text"
        sheet.types[plain_name(each.name)] = kind
        if pa.types.is_nested(each.type):
            sheet.nested[plain_name(each.name)] = 1
    # Parquet keeps pandas' categories only if they are text. For others, and for the index, pandas leaves a note.
    described = table.schema.pandas_metadata or {}
    categories = [each for each in described.get("columns", ()) if each.get("pandas_type") == "categorical"]
    sheet.types |= {plain_name(each.get("field_name")): "category" for each in categories}
    sheet.types |= {plain_name(name): "an id" for name in described.get("index_columns", ()) if isinstance(name, str)}
    return sheet


def _is_number(kind: pa.DataType) -> bool:
    return any(
        test(kind) for test in (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_duration)
    )


def _in_seconds(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if not pa.types.is_duration(column.type):
        return column
    return pc.divide(column.cast(pa.int64()).cast(pa.float64(), safe=False), PER_SECOND[column.type.unit])


def _as_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    try:
        return column.cast(TEXT).fill_null("")
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid):  # lists, records and pictures
        return pa.chunked_array([[""] * len(column)], TEXT)


# Workbooks


def read_workbook(path: Path, wanted: Wanted) -> Sheet:
    """Titles and notes around the table are found as in any other file."""
    try:
        rows = _first_sheet(path)
    except (UsageError, MemoryError):
        raise
    except Exception as error:  # a damaged archive can fail anywhere in the reader
        raise UsageError(f"{path} is no readable .xlsx workbook ({error}). Save or unpack it as CSV.") from None
    width = max((len(cells) for _, cells in rows), default=0)

    def filled_up() -> Iterator[Record]:
        return ((line, cells + [""] * (width - len(cells))) for line, cells in rows)

    layout = find_header(path, {",": first_rows(filled_up())}, wanted)
    sheet = as_sheet(path, layout.names, data_rows(path, filled_up(), layout, wanted), not wanted.as_version_2)
    sheet.delimiter = ","
    return without_underline(sheet)


def _first_sheet(path: Path) -> list[Record]:
    """The rows that are not empty, of the first sheet that has any."""
    with zipfile.ZipFile(path) as archive:
        if "[Content_Types].xml" not in archive.namelist():
            raise UsageError(f"{path} is a zip archive, and no .xlsx workbook. Unpack it, or save it as CSV.")
        check_bytes(path, sum(entry.file_size for entry in archive.infolist()), " when it is unpacked")
    extras.require("excel", "openpyxl", purpose="Reading a workbook")
    import openpyxl

    with path.open("rb") as file, closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book:
        filled = []
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # the size that a sheet states is often wrong
            if any(value is not None for row in sheet.values for value in row):
                filled.append(sheet)
        if len(filled) > 1:
            notice(f"Of the {len(filled)} sheets in {path}, only the first is read: '{filled[0].title}'.")
        return list(_filled_rows(path, filled[0].values)) if filled else []


def _filled_rows(path: Path, rows: Iterable[tuple]) -> Iterator[Record]:
    count = width = 0
    for line, values in enumerate(rows, 1):
        cells = list(map(_cell, values))
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            count += 1
            width = max(width, len(cells))
            check_size(path, count, width)
            yield line, cells


def _cell(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return "" if value is None else str(value)
    return StoredNumber(int(value) if float(value).is_integer() else value)


# JSON


def is_json(opened: Opener) -> bool:
    with opened() as file:
        return bool(
            re.match(r'(\s*(#|//|```).*\n)*\s*\[?\s*\{\s*"', file.read(4096))
        )  # a comment is refused by its line


def read_json(path: Path, opened: Opener) -> Sheet:
    """An object for each row: one on each line, or all in one list. A key that a row lacks is an empty cell."""
    keys: dict[str, None] = {}
    nested: dict[str, int] = {}
    for count, (line, row) in enumerate(_objects(path, opened), 1):
        keys.update(dict.fromkeys(row))
        for key, value in row.items():
            if isinstance(value, list | dict):
                nested.setdefault(key, line)
        check_size(path, count, len(keys))
    if count == 1 and nested:
        raise UsageError(f"{path} holds one JSON object. Write one for each row, as pandas does with orient='records'.")
    rows = ((line, [_json_cell(row.get(key)) for key in keys]) for line, row in _objects(path, opened))
    sheet = as_sheet(path, list(keys), rows, has_types=True)
    sheet.nested = {plain_name(key): line for key, line in nested.items()}
    return sheet


def _objects(path: Path, opened: Opener) -> Iterator[tuple[int, dict]]:
    decoder = json.JSONDecoder(parse_float=StoredNumber, parse_int=StoredNumber, strict=False)
    with opened() as file:
        is_list = file.read(4096).lstrip().startswith("[")
        file.seek(0)
        for line, text in [(1, file.read())] if is_list else enumerate(file, 1):
            try:
                found = decoder.decode(text) if text.strip() else []
            except (json.JSONDecodeError, RecursionError) as error:
                raise UsageError(
                    f"Line {getattr(error, 'lineno', 1) if is_list else line} of {path} is not a whole JSON object "
                    f"({getattr(error, 'msg', 'too deep')}). Write one object on each line, or all of them in a list."
                ) from None
            for number, row in enumerate(found if isinstance(found, list) else [found], line):
                if not isinstance(row, dict):
                    raise UsageError(f"Row {number} of {path} is no JSON object. Give each of its values a key.")
                yield number, row


def _json_cell(value: object) -> str:
    if isinstance(value, StoredNumber):
        return value
    if isinstance(value, str):
        return value.encode(errors="replace").decode()  # a text that was cut may end in half an emoji
    return "" if value is None or isinstance(value, list | dict) else json.dumps(value)
