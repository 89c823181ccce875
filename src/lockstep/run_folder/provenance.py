"""What a run folder records about how the run came to be, without the environment's secrets."""

import json
import os
import platform
import re
import shlex
import sys
import time
from collections.abc import Mapping
from importlib.metadata import distributions
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from lockstep.files import parsing, write_atomically
from lockstep.run_folder import snapshot, sources
from lockstep.run_folder.plain import Config
from lockstep.run_folder.secrets import redacted_overrides

if TYPE_CHECKING:
    from lockstep.launch import WorkerSpec

# How many words of `sys.argv` come before the options, by the `lockstep` command. For a script it is one.
_WORDS_BEFORE_OPTIONS = {"train": 2, "eval": 2, "rerun": 3}


def resume_command(folder: str | Path) -> str:
    """Return the command that was typed, changed so that it resumes the run in `folder`."""
    kept = [each for each in _typed() if each.partition("=")[0] not in ("resume", "output_dir")]
    return command([*kept, f"output_dir={folder}", "resume=true"])


def command(arguments: list[str]) -> str:
    """Return this program with these arguments, ready for a shell."""
    program = ["python", sys.argv[0]] if sys.argv[0].endswith(".py") else [Path(sys.argv[0]).name]
    subcommand = sys.argv[1 : len(sys.argv) - len(_typed())]
    return shlex.join([*program, *subcommand, *redacted_overrides(arguments)])


def _typed() -> list[str]:
    """Return the arguments after `python train.py`, `lockstep train` or `lockstep rerun RUN`."""
    second_word = sys.argv[1] if len(sys.argv) > 1 else ""
    return sys.argv[_WORDS_BEFORE_OPTIONS.get(second_word, 1) :]


def record(folder: Path, spec: "WorkerSpec", for_rerun: Mapping[str, object] = {}) -> None:
    """Add an entry to run.json. It has one for each start, since a run may resume with other code or hardware."""
    earlier = starts(folder)
    head = snapshot.head()
    start = {
        "time": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
        "command": command(_typed()),
        "directory": os.getcwd(),
        "git_commit": head,
        "git_snapshot": snapshot.commit(sources.imported_files().values(), head),
        "hardware": {
            "layout": str(spec),
            "host": platform.node(),
            "system": platform.platform(),
            "cpu": _processor(),
            "cores": os.cpu_count(),
            "memory_gb": round(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30, 1),
            "gpus": [torch.cuda.get_device_name(device) for device in spec.devices if device.type == "cuda"],
        },
        "python": platform.python_version(),
        "packages": packages(),
        "code": sources.code_digests(),
        **for_rerun,
    }
    if not snapshot.is_repository():
        start["configs"] = sources.config_digests()
    _write(folder, [*earlier, start])


def record_later_imports(folder: Path) -> None:
    """Add the modules that were first imported in a step or a hook to this start's entry."""
    entries = starts(folder)
    if not entries:
        return
    start = entries[-1]
    later = {path: file for path, file in sources.imported_files().items() if path not in start["code"]}
    if later:
        parent = start["git_snapshot"] or start["git_commit"]
        start["git_snapshot"] = snapshot.commit(later.values(), parent, with_configs=False) or start["git_snapshot"]
        start["code"] = sources.code_digests() | start["code"]
        _write(folder, entries)


def packages() -> dict[str, str]:
    found = [each.metadata for each in distributions()]  # once, since `name` and `version` each parse the file anew
    return dict(sorted((each["Name"], each["Version"]) for each in found if each["Name"]))


def starts(folder: Path) -> list[Config]:
    """Return the entries of run.json, the earliest first."""
    path = folder / "run.json"
    if not path.is_file():
        return []
    with parsing(path):
        return [dict(start) for start in json.loads(path.read_text())]


def _write(folder: Path, entries: list[Config]) -> None:
    write_atomically(folder / "run.json", json.dumps(entries, indent=2) + "\n")


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.is_file() else None
    return found[1] if found else platform.processor()
