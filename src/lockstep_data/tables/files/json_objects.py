"""Reads a JSON file with an object for each row: one on each line, or all of them in one list."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from lockstep import UsageError
from lockstep_data.tables.files.records import Opener, Record
from lockstep_data.tables.files.rows import as_sheet
from lockstep_data.tables.names import plain_name
from lockstep_data.tables.sheet import Sheet, StoredNumber, check_size

START_CHARACTERS = 4096
# Comments in front are not valid. They are matched, so that the file is refused as JSON and the line is named.
_START = re.compile(r'(\s*(#|//|```).*\n)*\s*\[?\s*\{\s*"')


def is_json(opened: Opener) -> bool:
    with opened() as file:
        return bool(_START.match(file.read(START_CHARACTERS)))


def read_json(path: Path, opened: Opener) -> Sheet:
    """A key that a row lacks is an empty cell. So the file is read twice: for its keys, and for its cells."""
    keys: dict[str, None] = {}  # an ordered set
    nested: dict[str, int] = {}
    for count, (line, row) in enumerate(_objects(path, opened), 1):
        keys.update(dict.fromkeys(row))
        for key, value in row.items():
            if isinstance(value, list | dict):
                nested.setdefault(key, line)
        check_size(path, count, len(keys))
    if count == 1 and nested:
        raise UsageError(f"{path} holds one JSON object. Write one for each row, as pandas does with orient='records'.")

    def rows() -> Iterator[Record]:
        for line, row in _objects(path, opened):
            yield line, [_cell(row.get(key)) for key in keys]

    sheet = as_sheet(path, list(keys), rows(), has_types=True)
    sheet.nested = {plain_name(key): line for key, line in nested.items()}
    return sheet


def _objects(path: Path, opened: Opener) -> Iterator[tuple[int, dict[str, object]]]:
    """Yield each object with its line, or with its place in the list."""
    decoder = json.JSONDecoder(parse_float=StoredNumber, parse_int=StoredNumber, strict=False)
    with opened() as file:
        is_list = file.read(START_CHARACTERS).lstrip().startswith("[")
        file.seek(0)
        documents: Iterable[str] = [file.read()] if is_list else file
        for line, text in enumerate(documents, 1):
            if not text.strip():
                continue
            try:
                decoded = decoder.decode(text)
            except (json.JSONDecodeError, RecursionError) as error:
                wrong_line = getattr(error, "lineno", 1) if is_list else line
                raise UsageError(
                    f"Line {wrong_line} of {path} is not a whole JSON object ({getattr(error, 'msg', 'too deep')}). "
                    "Write one object on each line, or all of them in a list."
                ) from None
            rows = decoded if isinstance(decoded, list) else [decoded]
            for number, row in enumerate(rows, line):
                if not isinstance(row, dict):
                    raise UsageError(f"Row {number} of {path} is no JSON object. Give each of its values a key.")
                yield number, row


def _cell(value: object) -> str:
    if isinstance(value, StoredNumber):
        return value
    if isinstance(value, str):
        return value.encode(errors="replace").decode()  # a text that was cut may end in half an emoji
    if value is None or isinstance(value, list | dict):
        return ""
    return json.dumps(value)
