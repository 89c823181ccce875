"""Writing files so that a crash or a full disk leaves the previous version whole, and noticing damaged ones."""

import os
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from lockstep.messages import UsageError

_NO_MEMORY = re.compile("can't allocate memory|cannot allocate memory|out of memory|bad_alloc", re.IGNORECASE)


class DamagedFileError(UsageError):
    """A file is gone, or is no longer what was written. An earlier copy may do instead."""


@contextmanager
def within_memory(what: object, remedy: str = "Run with more memory.") -> Iterator[None]:
    """Turn a failed allocation into a short error. torch, pandas and the system each report one in their own way."""
    try:
        yield
    except (MemoryError, RuntimeError, ValueError, OSError) as error:
        if isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)):
            raise UsageError(f"Memory ran out while reading {what}. {remedy}") from None
        raise


@contextmanager
def parsing(path: Path) -> Iterator[None]:
    """For a file that a run wrote, and that it can do without."""
    try:
        yield
    except Exception as error:  # damage can trip a parser anywhere
        raise DamagedFileError(f"{path} is damaged. Restore it from a copy, or delete it and run again.") from error


def check_archive(path: str | Path) -> None:
    """torch.save writes a zip archive with a CRC for each part, and torch.load never looks at them."""
    if not zipfile.is_zipfile(path):  # torch's old format has none, and torch.load refuses anything else
        return
    try:
        with zipfile.ZipFile(path) as archive:
            for entry in archive.infolist():
                if entry.CRC:  # 0 where they were turned off, with torch.serialization.set_crc32_options
                    with archive.open(entry) as part:
                        while part.read(2**20):
                            pass
    except Exception as error:
        raise DamagedFileError(
            f"{path} is damaged: its content does not match its checksums. Copy it again, or use another."
        ) from error


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a refusal by the file system into a short error."""
    try:
        yield
    except OSError as error:
        raise UsageError(
            f"Cannot write {path}: {error.strerror or error}. Earlier files are unchanged. "
            "Free some space or make the folder writable, then run again. A training goes on with resume=true."
        ) from error


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file to write to, which takes the place of `path` once it is whole."""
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
    with replacing(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)
