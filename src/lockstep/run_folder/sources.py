"""The code and the data that a run was made from: digests to notice a change."""

import hashlib
import itertools
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from lockstep import search_paths

# Reading a whole data set would delay each start, so a digest covers only so much of it.
MOST_DATA_FILES, MOST_DATA_BYTES = 5000, 2**28


def _holds_no_data(folder: Path) -> bool:
    """A run's folder, or an environment."""
    return any(os.path.exists(folder / name) for name in (".lock", "run.json", "pyvenv.cfg", "conda-meta"))


def imported_files() -> dict[str, Path]:
    """The file of each imported module that is not installed, by its path below the import path."""
    installed = tuple(f"{prefix}{os.sep}lib" for prefix in (sys.prefix, sys.base_prefix))  # these have versions
    files = {}
    for name, module in list(sys.modules.items()):
        file = str(getattr(module, "__dict__", {}).get("__file__"))
        if not os.path.isabs(file) or file.startswith(installed) or "site-packages" in file:
            continue
        stem = Path(file).stem if name == "__main__" else name.replace(".", "/")
        for path in (f"{stem}.py", f"{stem}/__init__.py"):
            if file.endswith(f"/{path}"):
                files[path] = Path(file)
    return dict(sorted(files.items()))


def code_digests() -> dict[str, str]:
    return {path: digest for path in imported_files() if (digest := code_digest(path))}


def code_digest(path: str) -> str | None:
    """Of the file that an import would take now."""
    found = [file for folder in sys.path if os.path.isfile(file := Path(folder, path))]
    return _digest(found[0]) if found else None


def config_digests() -> dict[str, str]:
    """Of the project's config files."""
    project = search_paths.project()
    files = [file for file in sorted(project.glob("configs/**/*.yaml")) if os.access(file, os.R_OK) and file.is_file()]
    return {str(file.relative_to(project)): _digest(file) for file in files}


def _digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()[:12]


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
        folders[:] = sorted(each for each in folders if each[0] != "." and not _holds_no_data(Path(folder, each)))
        yield from (file for name in sorted(names) if name[0] != "." and os.path.isfile(file := Path(folder, name)))
