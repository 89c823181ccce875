"""A search's study, which the sweep and its trials share through a file. Importing this needs Optuna."""

import json
import os
from contextlib import suppress
from pathlib import Path

import optuna
from optuna.storages.journal import JournalFileBackend, JournalFileSymlinkLock

from lockstep.files import write_atomically, writing

NAME = "lockstep"


def storage(path: str | Path) -> optuna.storages.JournalStorage:
    """Open a journal file, which unlike SQLite can be shared by the nodes of a cluster."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    with writing(Path(path)):
        return optuna.storages.JournalStorage(_Journal(Path(path).resolve()))


class _Journal(JournalFileBackend):
    def __init__(self, path: Path) -> None:
        super().__init__(str(path), _MendingLock(path))
        self.path = path

    def append_logs(self, logs: list[dict[str, object]]) -> None:
        with writing(self.path):
            super().append_logs(logs)


class _MendingLock(JournalFileSymlinkLock):
    """A full disk or a kill can leave half a line. Whoever writes next takes it off, or the two would join."""

    def __init__(self, path: Path) -> None:
        super().__init__(str(path))
        self.path = path

    def acquire(self) -> bool:
        super().acquire()
        with suppress(OSError), self.path.open("r+b") as file:  # the write that follows reports any failure
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, size - 1))
            if file.read() not in (b"", b"\n"):
                file.truncate(self.path.read_bytes().rfind(b"\n") + 1)
        return True


def drop_joined_lines(path: Path) -> None:
    """Remove each line that was written onto half of another, since Optuna cannot read past one."""

    def is_whole(line: bytes) -> bool:
        with suppress(ValueError):
            return bool(json.loads(line))
        return False

    if not path.exists():
        return
    lines = path.read_bytes().split(b"\n")[:-1]
    if not all(map(is_whole, lines)):
        write_atomically(path, b"".join(line + b"\n" for line in filter(is_whole, lines)))
