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
from lockstep.files import parsing, write_atomically

_SECRET_NAME = re.compile(r"(KEY|TOKEN|SECRET|PASS(WORD|WD|PHRASE)?|CREDENTIALS?|AUTH|_PWD|_PAT)(_|$)", re.IGNORECASE)
_PASSWORD_IN_URL = re.compile(r"(?<=://)[^/\s@]+:[^/\s@]+(?=@)")
_FIGURE = re.compile(r"(?<=[ (])-?\d+(\.\d+)?(e[-+]?\d+)?")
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
    return command([*kept, f"output_dir={folder}", "resume=true"])


def command(arguments: list[str]) -> str:
    """This program with these arguments, ready for a shell."""
    program = ["python", sys.argv[0]] if sys.argv[0].endswith(".py") else [Path(sys.argv[0]).name]
    return shlex.join(redacted([*program, *arguments]))


def record(folder: Path, spec: Layout, found: Sequence[str] = ()) -> None:
    """run.json has an entry for each start, since a run may resume with other code or on other hardware."""
    starts = _starts(folder)
    diff, diff_name = _git("diff", "--no-ext-diff", "--no-color", "HEAD"), f"uncommitted_{len(starts) + 1}.diff"
    if diff:
        write_atomically(folder / diff_name, redacted(diff))
    start = {
        "time": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
        "command": command(sys.argv[1:]),
        "directory": os.getcwd(),
        "git_commit": _git("rev-parse", "HEAD").strip() or None,
        "git_diff": diff_name if diff else None,
        "git_untracked": _git("ls-files", "--others", "--exclude-standard", "--directory").splitlines()[:100],
        "findings": _joined(findings(folder), found),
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
    _write(folder, [*starts, redacted(start)])


def findings(folder: str | Path) -> list[str]:
    """The warnings about values that depend on how a batch is cut. The latest start has those of the earlier ones."""
    starts = _starts(Path(folder))
    return starts[-1].get("findings", []) if starts else []


def add_findings(folder: Path, found: Sequence[str]) -> None:
    starts = _starts(folder) if found else []
    if starts and (joined := _joined(findings(folder), found)) != starts[-1].get("findings"):
        starts[-1]["findings"] = joined
        _write(folder, starts)


def _joined(earlier: list[str], found: Sequence[str]) -> list[str]:
    """Each start rehearses on other rows, and so repeats a warning with other figures."""
    known = {_FIGURE.sub("", text) for text in earlier}
    return earlier + [text for text in redacted(list(found)) if _FIGURE.sub("", text) not in known]


def _starts(folder: Path) -> list[dict[str, Any]]:
    path = folder / "run.json"
    with parsing(path):
        return [dict(start) for start in json.loads(path.read_text())] if path.is_file() else []


def _write(folder: Path, starts: list[dict[str, Any]]) -> None:
    write_atomically(folder / "run.json", json.dumps(starts, indent=2) + "\n")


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
