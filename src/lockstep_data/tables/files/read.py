"""Reads a CSV, TSV, JSON Lines, Parquet or Excel file into columns of text."""

from functools import partial
from pathlib import Path

from lockstep import UsageError
from lockstep_data.encoding import announced_encoding, refuse_archive
from lockstep_data.tables.files.json_objects import is_json, read_json
from lockstep_data.tables.files.layout import Wanted, find_layout
from lockstep_data.tables.files.parquet import read_parquet
from lockstep_data.tables.files.records import Opener, checked_records, records
from lockstep_data.tables.files.rows import as_sheet, data_rows, without_underline
from lockstep_data.tables.files.workbook import read_workbook
from lockstep_data.tables.sheet import Sheet, check_bytes, check_size

# The first bytes of a file tell its format, whatever it is called.
PARQUET = b"PAR1"
ZIP = b"PK\3\4"  # an .xlsx workbook is a zip archive
XLS = b"\xd0\xcf\x11\xe0"
GZIP = b"\x1f\x8b"


def read_table(path: Path, wanted: Wanted, encoding: str | None = None, durations_in_seconds: bool = True) -> Sheet:
    """Return the rows of data in a file. The encoding is detected unless it is given."""
    try:
        sheet = _read_any_format(path, wanted, encoding, durations_in_seconds)
    except (UnicodeError, LookupError) as error:
        raise UsageError(f"Cannot read {path} as text: {error}. Set data.encoding, or save it as UTF-8.") from None
    except OSError as error:
        cause = error.strerror or error
        raise UsageError(
            f"Cannot read {path}: {cause}. Set data.path to a CSV, JSON Lines, Parquet or .xlsx file."
        ) from None
    if not sheet.row_count:
        raise UsageError(f"{path} has no rows of data. It needs a header, then one row for each sample.")
    return sheet


def _read_any_format(path: Path, wanted: Wanted, encoding: str | None, durations_in_seconds: bool) -> Sheet:
    check_bytes(path, path.stat().st_size)
    with path.open("rb") as file:
        start = file.read(4)
    if start == PARQUET:
        return read_parquet(path, durations_in_seconds)
    if start == ZIP:
        return read_workbook(path, wanted)

    refuse_archive(path)
    if start.startswith((XLS, GZIP)):
        raise UsageError(f"{path} is an old workbook or an archive. Save or unpack it as CSV, Parquet or .xlsx.")
    if not encoding:
        encoding = announced_encoding(path.read_bytes(), path)
    opened = partial(path.open, encoding=encoding, newline="")
    if is_json(opened):
        return read_json(path, opened)
    return _read_delimited(path, opened, wanted)


def _read_delimited(path: Path, opened: Opener, wanted: Wanted) -> Sheet:
    layout, dialect = find_layout(path, opened, wanted)
    check_size(path, _count_lines(opened), len(layout.names))
    if wanted.as_version_2:
        rows = records(path, opened, dialect)
    else:
        rows = checked_records(path, opened, dialect, first_row=layout.line + 1)
    sheet = as_sheet(path, layout.names, data_rows(path, rows, layout, wanted))
    sheet.delimiter = layout.delimiter
    return without_underline(sheet)


def _count_lines(opened: Opener) -> int:
    """This is a hundred times as fast as reading the cells, so a file that is too large is refused early."""
    with opened() as file:
        blocks = iter(partial(file.read, 2**20), "")
        return sum(block.count("\n") for block in blocks)
