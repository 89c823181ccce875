"""Finds a run's folder again when torchrun restarts its tasks.

torchrun does so whenever a node joins, whatever --max-restarts says, and nothing in a task's environment shows it.
But each torchrun command has a folder of its own for logs, which outlasts the tasks. They leave a note there.
"""

import hashlib
import os
import sys
from pathlib import Path

from lockstep import ranks
from lockstep.files import write_atomically
from lockstep.launch import WorkerSpec


def remember(folder: str, spec: WorkerSpec) -> None:
    """Call once the folder is this run's."""
    note = _note()
    if note and spec.local_rank == 0:
        write_atomically(note, os.fsencode(folder))


def earlier_folder(spec: WorkerSpec) -> str | None:
    """Return the folder that this command had before a restart, on any node. All ranks call this together."""
    if spec.tasks.starter != "torchrun":
        return None
    note = _note()
    own = None
    if note and note.is_file():
        own = os.fsdecode(note.read_bytes())
    folders = ranks.all_gather_object("the check for a restart", own)
    return next((folder for folder in folders if folder), None)


def _note() -> Path | None:
    error_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))  # LOGS/attempt_N/LOCAL_RANK/error.json
    if len(error_file.parents) < 3:
        return None
    command = hashlib.sha256(repr(sys.argv).encode()).hexdigest()[:16]  # a task may be a script of several
    return error_file.parents[2] / f"lockstep-{command}"
