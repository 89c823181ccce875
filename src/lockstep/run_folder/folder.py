"""The run folder: one live run at a time, and nothing overwritten."""

import fcntl
import itertools
import json
import math
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import yaml

from lockstep import UsageError
from lockstep.files import parsing, write_atomically, writing
from lockstep.run_folder import migration
from lockstep.run_folder.plain import Config

RUN_FILES = (
    "config.yaml", "metrics.json", "metrics.csv", "checkpoints/best.ckpt", "checkpoints/last.ckpt",
    "checkpoints/previous.ckpt", "predictions.csv", "predictions.json", "summary.csv", "trials.csv",
)  # fmt: skip
DATA_FAILED = ".data-failed"  # marks a sweep's trial that could not load its data


def safe_name(text: str) -> str:
    """Return a name that serves as a file's, and as a value on Hydra's command line."""
    name = re.sub(r"[^A-Za-z0-9._-]", "-", text).strip(".-")
    return name[:80] or "run"


def _holds_a_run(folder: Path) -> bool:
    return any((folder / name).exists() for name in RUN_FILES)


def new(name: str) -> Path:
    """Make a folder under outputs/NAME/ that is named after the time."""
    parent = Path("outputs") / safe_name(name)
    while _holds_a_run(parent):  # after output_dir=outputs/NAME
        parent = parent.with_name(f"{parent.name}-runs")
    stem = parent / time.strftime("%Y-%m-%d_%H-%M-%S")
    for attempt in itertools.count(1):
        folder = stem if attempt == 1 else stem.with_name(f"{stem.name}_{attempt}")
        with writing(folder):
            folder.parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):  # another run began in the same second
                folder.mkdir()
                return folder
    raise AssertionError


@contextmanager
def claim(output_dir: str | None, name: str, resume: bool, can_resume: bool = True) -> Iterator[Path]:
    """Yield `output_dir`, or a new folder for `name`, and keep other runs out of it meanwhile.

    A folder that holds a run is refused without `resume`. `can_resume` says whether the command has that option.
    """
    folder = Path(output_dir) if output_dir else new(name)
    is_new = not output_dir or not folder.exists()
    lock = folder / ".lock"
    if folder.is_file():
        raise UsageError(f"output_dir={folder} is a file. Name a folder.")
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(lock, os.O_CREAT | os.O_RDWR, 0o666)
    try:
        # The system drops this lock when the process dies, and forked loader workers do not inherit it.
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        raise UsageError(
            f"Another run is using {folder} right now. Wait for it, or choose another output_dir."
        ) from None
    except OSError:
        pass  # some cluster file systems have no locks
    try:
        if not resume and _holds_a_run(folder):
            ways = "Add resume=true to continue it, or choose" if can_resume else "Choose"
            raise UsageError(f"{folder} already holds a run. {ways} another output_dir.")
        yield folder
    finally:
        if is_new and os.listdir(folder) == [lock.name]:  # the run was refused before it began
            with suppress(OSError):
                lock.unlink()
                folder.rmdir()
        os.close(descriptor)


def write_config(folder: Path, config: Config) -> None:
    write_atomically(folder / "config.yaml", yaml.safe_dump(config, sort_keys=False, allow_unicode=True))


def write_metrics(folder: Path, values: dict[str, float]) -> None:
    """JSON has no NaN, so that becomes null."""
    finite = {key: value if math.isfinite(value) else None for key, value in values.items()}
    write_atomically(folder / "metrics.json", json.dumps(finite, indent=2) + "\n")


def read_metrics(folder: Path) -> dict[str, float]:
    with parsing(folder / "metrics.json"):
        values = json.loads((folder / "metrics.json").read_text())
        return {key: math.nan if value is None else value for key, value in values.items()}


def read_config(folder: Path) -> Config:
    with parsing(folder / "config.yaml"):
        config = dict(yaml.safe_load((folder / "config.yaml").read_text(encoding="utf-8")))
    migration.upgrade_config(config)
    return config
