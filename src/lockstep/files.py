"""Writing files so that a crash or a full disk leaves the previous version whole."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lockstep.messages import UsageError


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


def write_atomically(path: Path, content: bytes | memoryview | str) -> None:
    # A fixed name, so that what a killed run left behind is replaced and does not pile up.
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            with suppress(OSError):
                partial.unlink()
