"""Reads the text of an annotation file, and the values in it.

`number`, `flag` and `class_name` raise ValueError, to which a reader adds the file and the place.
"""

import math
import os
import re
import unicodedata
from contextlib import suppress
from pathlib import Path

from lockstep import UsageError
from lockstep_data.encoding import find_encoding

CONTROL_CODES = re.compile(r"\x1b\[[\d;]*m|[\x00-\x1f\x7f]")
XML_ENCODING = re.compile(rb"""\s*<\?xml[^>]*encoding=["'](?!utf)([\w.-]+)""", re.IGNORECASE)
FLAGS = {"": False, "0": False, "false": False, "no": False, "unspecified": False, "1": True, "true": True, "yes": True}


def read_text(path: str | Path, max_bytes: int) -> str:
    """Return the text of a file in Unicode, in Windows-1252, or in the encoding that it declares, as XML may."""
    try:
        size = os.path.getsize(path)
        if size > max_bytes:
            raise UsageError(f"{path} has {size:,} bytes, and the limit is {max_bytes:,}. Split it.")
        data = Path(path).read_bytes()
    except OSError as error:
        raise UsageError(f"{path} cannot be read ({error.strerror}). Check the path.") from error
    declared = XML_ENCODING.match(data)
    with suppress(UnicodeError, LookupError):
        encoding = declared[1].decode() if declared else find_encoding(data)
        text = data.decode(encoding).strip("\ufeff\x1a\0 \t\r\n")
        if "\0" not in text:
            return text
    raise UsageError(f"{path} is not text in a known encoding. Save it as UTF-8.")


def read_lines(path: Path, max_bytes: int) -> list[str]:
    """Return the non-empty lines of a file, stripped."""
    return [line.strip() for line in read_text(path, max_bytes).splitlines() if line.strip()]


def number(value: object, field: str) -> float:
    """Return a finite number. Text may have a decimal comma."""
    if isinstance(value, str) and "," in value and not re.search(r",\d{3}\b", value):  # 1,234 would be ambiguous
        value = value.replace(",", ".")
    if isinstance(value, (float, int, str)):
        try:
            result = float(value)
        except (ValueError, OverflowError):
            result = math.nan
        if math.isfinite(result):
            return result
    found = "missing" if value is None else repr(value)[:40]
    raise ValueError(f"{field} is {found}, where a number is needed")


def flag(value: object, field: str) -> bool:
    if value in (None, 0, 1):
        return bool(value)
    text = str(value).strip().lower()
    if text not in FLAGS:
        raise ValueError(f"{field} is {repr(value)[:40]}, where 0 or 1 is needed")
    return FLAGS[text]


def class_name(value: object) -> str:
    """Return a name with single spaces, and without the codes that would garble a terminal."""
    words = [] if value is None else CONTROL_CODES.sub(" ", str(value)).split()
    if not words:
        raise ValueError("the class name is missing")
    return unicodedata.normalize("NFC", " ".join(words))
