"""Detects the encoding of a table, a text or an annotation file."""

import tarfile
import zipfile
from contextlib import suppress
from pathlib import Path

import chardet

from lockstep import UsageError, notice

# Other code pages cannot be told apart by a few names among numbers, so they need data.encoding.
ENCODINGS = "ascii utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 utf-32-le utf-32-be cp1252".split()


def find_encoding(content: bytes) -> str:
    """Return UTF-8 unless the content shows another encoding. So a binary file fails when it is decoded."""
    detected = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=ENCODINGS, compat_names=False)
    if detected["encoding"] in (None, "ascii", "utf-8"):
        return "utf-8-sig"
    return str(detected["encoding"])


def announced_encoding(content: bytes, path: Path) -> str:
    """As `find_encoding`, with a notice of a guess. For files whose encoding can be set with data.encoding."""
    encoding = find_encoding(content)
    if encoding == "cp1252":
        notice(f"{path} is not UTF-8, so it is read as Windows-1252. If its letters look wrong, set data.encoding.")
    return encoding


def refuse_archive(path: Path) -> None:
    """Raise an error for a tar or zip file. A tar file's headers and padding would otherwise pass for text."""
    is_archive = False
    with suppress(Exception):  # a damaged or unreadable file is reported when it is read
        is_archive = zipfile.is_zipfile(path) or tarfile.is_tarfile(path)
    if is_archive:
        raise UsageError(f"{path} is a tar or zip archive. Unpack it, and set data.path to a file from it.")
