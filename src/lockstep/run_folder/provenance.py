"""What a run folder records about how the run came to be, without the environment's secrets."""

import json
import os
import platform
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Sequence
from importlib.metadata import distributions
from pathlib import Path
from typing import Any, Protocol

import torch

from lockstep import search_paths
from lockstep.files import write_atomically

_SECRET_NAME = re.compile(r"(KEY|TOKEN|SECRET|PASS(WORD|WD|PHRASE)?|CREDENTIALS?|AUTH|_PWD|_PAT)(_|$)", re.IGNORECASE)
_PASSWORD_IN_URL = re.compile(r"(?<=://)[^/\s@]+:[^/\s@]+(?=@)")
SHORTEST_SECRET = 6  # shorter values, such as "1" or "true", would blank out ordinary text


class Layout(Protocol):
    """Where a run works. As text, it names the strategy and the devices."""

    @property
    def devices(self) -> Sequence[torch.device]: ...


def redacted(value: Any) -> Any:
    secrets = [text for name, text in os.environ.items() if _SECRET_NAME.search(name) and len(text) >= SHORTEST_SECRET]

    def clean(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: inner if key == "_target_" else clean(inner) for key, inner in item.items()}
        if isinstance(item, list):
            return [clean(inner) for inner in item]
        if not isinstance(item, str):
            return "REDACTED" if str(item) in secrets else item
        for secret in sorted(secrets, key=len, reverse=True):
            item = item.replace(secret, "REDACTED")
        return _PASSWORD_IN_URL.sub("REDACTED", item)

    return clean(value)


def resume_command(folder: str | Path) -> str:
    kept = [each for each in sys.argv[1:] if each.partition("=")[0] not in ("resume", "output_dir")]
    return _command([*kept, f"output_dir={folder}", "resume=true"])


def _command(arguments: list[str]) -> str:
    program = ["python", sys.argv[0]] if sys.argv[0].endswith(".py") else [Path(sys.argv[0]).name]
    return shlex.join(redacted([*program, *arguments]))


def record(folder: Path, spec: Layout) -> None:
    """run.json has an entry for each start, since a run may resume with other code or on other hardware."""
    path = folder / "run.json"
    starts = json.loads(path.read_text()) if path.is_file() else []
    diff, diff_name = _git("diff", "--no-ext-diff", "--no-color", "HEAD"), f"uncommitted_{len(starts) + 1}.diff"
    if diff:
        write_atomically(folder / diff_name, redacted(diff))
    start = {
        "time": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
        "command": _command(sys.argv[1:]),
        "directory": os.getcwd(),
        "git_commit": _git("rev-parse", "HEAD").strip() or None,
        "git_diff": diff_name if diff else None,
        "git_untracked": _git("ls-files", "--others", "--exclude-standard", "--directory").splitlines()[:100],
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
        "packages": dict(sorted((each.name, each.version) for each in distributions() if each.name)),
    }
    write_atomically(path, json.dumps([*starts, redacted(start)], indent=2) + "\n")


def _git(*arguments: str) -> str:
    try:
        done = subprocess.run(
            ["git", *arguments], cwd=search_paths.project(), capture_output=True, timeout=20, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.decode(errors="replace")


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.is_file() else None
    return found[1] if found else platform.processor()
