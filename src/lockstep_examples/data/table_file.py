"""Reads a CSV, TSV, JSON Lines, Parquet or Excel file, as people save them, into columns of text."""

from functools import partial
from pathlib import Path

from lockstep import UsageError
from lockstep_examples.data.table_layout import Wanted, find_layout
from lockstep_examples.data.table_records import Opener, checked_records, records
from lockstep_examples.data.table_rows import as_sheet, data_rows, without_underline
from lockstep_examples.data.table_sheet import Sheet, check_bytes, check_size
from lockstep_examples.data.table_typed import is_json, read_json, read_parquet, read_workbook
from lockstep_examples.data.text_encoding import announced_encoding, refuse_archive


def read_table(path: Path, wanted: Wanted, encoding: str | None = None, durations_in_seconds: bool = True) -> Sheet:
    try:
        check_bytes(path, path.stat().st_size)
        with path.open("rb") as file:
            start = file.read(4)
        if start == b"PAR1":
            sheet = read_parquet(path, durations_in_seconds)
        elif start == b"PK\3\4":
            sheet = read_workbook(path, wanted)
        else:
            refuse_archive(path)
            if start.startswith((b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
                raise UsageError(
                    f"{path} is an old workbook or an archive. Save or unpack it as CSV, Parquet or .xlsx."
                )
            opened = partial(path.open, encoding=encoding or announced_encoding(path.read_bytes(), path), newline="")
            sheet = read_json(path, opened) if is_json(opened) else _read_text(path, opened, wanted)
    except (UnicodeError, LookupError) as error:
        raise UsageError(f"Cannot read {path} as text: {error}. Set data.encoding, or save it as UTF-8.") from None
    except OSError as error:
        cause = error.strerror or error
        raise UsageError(
            f"Cannot read {path}: {cause}. Set data.path to a CSV, JSON Lines, Parquet or .xlsx file."
        ) from None
    if not len(sheet.lines):
        raise UsageError(f"{path} has no rows of data. It needs a header, then one row for each sample.")
    return sheet


def _read_text(path: Path, opened: Opener, wanted: Wanted) -> Sheet:
    layout, dialect = find_layout(path, opened, wanted)
    with opened() as file:  # counting lines is a hundred times as fast as reading their cells
        check_size(path, sum(block.count("\n") for block in iter(lambda: file.read(2**20), "")), len(layout.names))
    rows = (
        records(path, opened, dialect)
        if wanted.as_version_2
        else checked_records(path, opened, dialect, layout.line + 1)
    )
    sheet = as_sheet(path, layout.names, data_rows(path, rows, layout, wanted))
    sheet.delimiter = layout.delimiter
    return without_underline(sheet)
