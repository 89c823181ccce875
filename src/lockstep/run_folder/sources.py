"""The code and the data that a run was made from: copies of what git lacks, and digests to notice a change."""

import hashlib
import itertools
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from lockstep import search_paths
from lockstep.run_folder.secrets import redacted_file

MOST_COPIES, LARGEST_COPY = 500, 2**20
# Reading a whole data set would delay each start, so a digest covers only so much of it.
MOST_DATA_FILES, MOST_DATA_BYTES = 5000, 2**28
_COPIED = ("*.py", "*.yaml", "*.yml")


def git(*arguments: str) -> str:
    """Empty if the project is no repository."""
    try:
        done = subprocess.run(
            ["git", *arguments], cwd=search_paths.project(), capture_output=True, timeout=20, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.decode(errors="replace")


def uncommitted_diff() -> str:
    by_file = re.split("(?m)^(?=diff --git )", git("diff", "--no-ext-diff", "--no-color", "HEAD"))
    return "".join(redacted_file(part.partition("\n")[0], part) for part in by_file)


def untracked_files(run: Path) -> dict[str, bytes]:
    """The project's Python and YAML files that git does not have, by their paths."""
    project = search_paths.project()
    if git("rev-parse", "--git-dir"):
        listed = git("ls-files", "-z", "--others", "--exclude-standard", "--", *_COPIED)
        files = [project / name for name in listed.split("\0") if name]
    else:  # the folder may be anything, such as a home folder, so only the places where Lockstep looks for code
        files = [file for pattern in ("*.py", "src/**/*.py", "configs/**/*.yaml") for file in project.glob(pattern)]

    def is_source(file: Path) -> bool:
        inside = [each for each in file.parents if each.is_relative_to(project) and each != project]
        if file.is_symlink() or file == run.resolve() / "config.yaml" or any(map(_holds_no_sources, inside)):
            return False
        return os.access(file, os.R_OK) and file.is_file() and file.stat().st_size <= LARGEST_COPY

    chosen = itertools.islice(filter(is_source, sorted(files)), MOST_COPIES)
    return {str(file.relative_to(project)): _redacted_content(file) for file in chosen}


def _redacted_content(file: Path) -> bytes:
    """All other bytes stay as they are, whatever the encoding."""
    return os.fsencode(redacted_file(file.name, os.fsdecode(file.read_bytes())))


def _holds_no_sources(folder: Path) -> bool:
    """A run's folder, or an environment."""
    return any(os.path.exists(folder / name) for name in (".lock", "run.json", "pyvenv.cfg", "conda-meta"))


def code_digests() -> dict[str, str]:
    """Of each imported module that is not installed, by its path below the import path. Packages have versions."""
    installed = tuple(f"{prefix}{os.sep}lib" for prefix in (sys.prefix, sys.base_prefix))
    digests = {}
    for name, module in list(sys.modules.items()):
        file = str(getattr(module, "__dict__", {}).get("__file__"))
        if os.path.isabs(file) and not file.startswith(installed) and "site-packages" not in file:
            stem = name.replace(".", "/")
            for path in (f"{stem}.py", f"{stem}/__init__.py"):
                if file.endswith(f"/{path}") and (digest := code_digest(path)):
                    digests[path] = digest
    return dict(sorted(digests.items()))


def code_digest(path: str) -> str | None:
    """Of the file that an import would take now."""
    found = [file for folder in sys.path if os.path.isfile(file := Path(folder, path))]
    return hashlib.sha256(found[0].read_bytes()).hexdigest()[:12] if found else None


def data_digests(config: dict[str, Any]) -> dict[str, str]:
    """Of each file or folder that `ckpt_path` or an option of the data names."""
    named = {f"data.{key}": value for key, value in config["data"].items()} | {"ckpt_path": config["ckpt_path"]}
    digests = {}
    for key, value in named.items():
        # A "." or a "/" is more likely a separator, or the mark of a missing value.
        roots = [Path(each) for each in _texts(value) if each.strip("./") and os.path.exists(each)]
        files = list(itertools.islice(((root, file) for root in roots for file in _files(root)), MOST_DATA_FILES))
        digest = hashlib.sha256()
        for root, file in files:
            with suppress(OSError), file.open("rb") as content:
                size = file.stat().st_size
                digest.update(os.fsencode(f"{file.relative_to(root)} {size}"))
                digest.update(content.read(min(size, MOST_DATA_BYTES // len(files))))
        if files:
            digests[key] = digest.hexdigest()[:12]
    return digests


def _texts(value: Any) -> list[str]:
    if isinstance(value, dict | list):
        return [text for inner in (value.values() if isinstance(value, dict) else value) for text in _texts(inner)]
    return [value] if isinstance(value, str) else []


def _files(root: Path) -> Iterator[Path]:
    """Plain files only, since reading a pipe would take its content from the run."""
    if root.is_file():
        yield root
    for folder, folders, names in os.walk(root):
        folders[:] = sorted(each for each in folders if each[0] != "." and not _holds_no_sources(Path(folder, each)))
        yield from (file for name in sorted(names) if name[0] != "." and os.path.isfile(file := Path(folder, name)))
