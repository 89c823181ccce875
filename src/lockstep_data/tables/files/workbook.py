"""Reads the first sheet of an Excel workbook."""

import zipfile
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path

from lockstep import UsageError, extras, notice
from lockstep_data.tables.files.layout import Wanted, find_header, first_rows
from lockstep_data.tables.files.records import Record
from lockstep_data.tables.files.rows import as_sheet, data_rows, without_underline
from lockstep_data.tables.sheet import Sheet, StoredNumber, check_bytes, check_size

Values = Iterable[tuple[object, ...]]  # a sheet's rows, as openpyxl gives them


def read_workbook(path: Path, wanted: Wanted) -> Sheet:
    """Titles and notes around the table are found as in a CSV file."""
    try:
        rows = _first_sheet(path)
    except (UsageError, MemoryError):
        raise
    except Exception as error:  # a damaged archive can fail anywhere in the reader
        raise UsageError(f"{path} is no readable .xlsx workbook ({error}). Save or unpack it as CSV.") from None
    width = max((len(cells) for _, cells in rows), default=0)

    def padded_rows() -> Iterator[Record]:
        for line, cells in rows:
            yield line, cells + [""] * (width - len(cells))

    layout = find_header(path, {",": first_rows(padded_rows())}, wanted)
    data = data_rows(path, padded_rows(), layout, wanted)
    sheet = as_sheet(path, layout.names, data, has_types=not wanted.as_version_2)
    sheet.delimiter = ","
    return without_underline(sheet)


def _first_sheet(path: Path) -> list[Record]:
    """Return the non-empty rows of the first sheet that has any."""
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
            if _has_values(sheet.values):
                filled.append(sheet)
        if not filled:
            return []
        if len(filled) > 1:
            notice(f"Of the {len(filled)} sheets in {path}, only the first is read: '{filled[0].title}'.")
        return list(_filled_rows(path, filled[0].values))


def _has_values(rows: Values) -> bool:
    return any(value is not None for row in rows for value in row)


def _filled_rows(path: Path, rows: Values) -> Iterator[Record]:
    count = 0
    width = 0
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
    if value is None:
        return ""
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value)
    if float(value).is_integer():
        return StoredNumber(int(value))
    return StoredNumber(value)
