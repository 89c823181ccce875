"""Writing files so that a crash or a full disk leaves the previous version whole, and noticing damaged ones."""

import os
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from lockstep.messages import UsageError

__all__ = ["DamagedFileError", "check_archive", "parsing", "replacing", "within_memory", "write_atomically", "writing"]

_NO_MEMORY = re.compile("can't allocate memory|cannot allocate memory|out of memory|bad_alloc", re.IGNORECASE)


class DamagedFileError(UsageError):
    """A file is gone, or is no longer what was written. An earlier copy may do instead."""


@contextmanager
def within_memory(what: object, remedy: str = "Run with more memory.") -> Iterator[None]:
    """Turn a failed allocation while `what` is read into a short error that ends in `remedy`."""
    try:
        yield
    except (MemoryError, RuntimeError, ValueError, OSError) as error:
        # torch, pandas and the system each raise another class, so only the message tells.
        if isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)):
            raise UsageError(f"Memory ran out while reading {what}. {remedy}") from None
        raise


@contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Turn any error into a `DamagedFileError`. For reading a file that a run wrote, and that it can do without."""
    try:
        yield
    except Exception as error:  # damage can trip a parser anywhere
        raise DamagedFileError(f"{path} is damaged. Restore it from a copy, or delete it and run again.") from error


def check_archive(path: str | Path) -> None:
    """Raise `DamagedFileError` if a file from torch.save does not match its checksums. torch.load never checks them."""
    if not zipfile.is_zipfile(path):  # torch's old format has none, and torch.load refuses anything else
        return
    try:
        with zipfile.ZipFile(path) as archive:
            for entry in archive.infolist():
                if entry.CRC:  # 0 where they were turned off, with torch.serialization.set_crc32_options
                    _read_through(archive, entry)
    except Exception as error:
        raise DamagedFileError(
            f"{path} is damaged: its content does not match its checksums. Copy it again, or use another."
        ) from error


def _read_through(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> None:
    """zipfile compares an entry with its checksum when it reaches the end."""
    with archive.open(entry) as part:
        while part.read(2**20):
            pass


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a refusal by the file system, such as a full disk, into a short error that names `path`."""
    try:
        yield
    except OSError as error:
        raise UsageError(
            f"Cannot write {path}: {error.strerror or error}. Earlier files are unchanged. "
            "Free some space or make the folder writable, then run again. A training goes on with resume=true."
        ) from error


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file for writing, which takes the place of `path` once it is whole."""
    # A fixed name, so that what a killed run left behind is replaced and does not pile up.
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            with suppress(OSError):
                partial.unlink()


def write_atomically(path: Path, content: bytes | memoryview | str) -> None:
    """Write a whole file, and make its folder if need be. Text is written as UTF-8."""
    if isinstance(content, str):
        content = content.encode()
    with replacing(path) as file:
        file.write(content)
