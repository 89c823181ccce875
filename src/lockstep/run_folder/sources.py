"""The code and the data that a run was made from: digests to notice a change."""

import hashlib
import itertools
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from lockstep import search_paths, trees
from lockstep.run_folder.plain import Config

# Reading a whole data set would delay each start, so a digest covers only so much of it.
MOST_DATA_FILES, MOST_DATA_BYTES = 5000, 2**28


def _holds_no_data(folder: Path) -> bool:
    """Whether it is a run's folder, or a Python environment."""
    return any(os.path.exists(folder / name) for name in (".lock", "run.json", "pyvenv.cfg", "conda-meta"))


def imported_files() -> dict[str, Path]:
    """Return the file of each imported module that is not installed, by its path below the import path."""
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
    """Return a digest for each of `imported_files`."""
    return {path: file_digest(file) for path, file in imported_files().items() if os.path.isfile(file)}


def changed_code(digests: dict[str, str]) -> list[str]:
    """Return the paths of an earlier `code_digests` at which an import would now find another file, or none."""
    imported = imported_files()
    changed = []
    for path, digest in digests.items():
        candidates = [imported[path]] if path in imported else [Path(folder, path) for folder in sys.path]
        file = next((each for each in candidates if os.path.isfile(each)), None)
        if file is None or file_digest(file) != digest:
            changed.append(path)
    return changed


def config_digests() -> dict[str, str]:
    """Return the digests of the project's config files."""
    project = search_paths.project()
    files = [file for file in sorted(project.glob("configs/**/*.yaml")) if os.access(file, os.R_OK) and file.is_file()]
    return {str(file.relative_to(project)): file_digest(file) for file in files}


def file_digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()[:12]


def data_digests(config: Config) -> dict[str, str]:
    """Return a digest for `ckpt_path` and for each option of the data, if it names files or folders."""
    options = {f"data.{key}": value for key, value in config["data"].items()}
    options["ckpt_path"] = config["ckpt_path"]
    digests = {}
    for key, value in options.items():
        # A "." or a "/" is more likely a separator, or the mark of a missing value.
        roots = [Path(text) for text in trees.leaves(str, value) if text.strip("./") and os.path.exists(text)]
        digest = _digest_of_files(roots)
        if digest:
            digests[key] = digest
    return digests


def _digest_of_files(roots: list[Path]) -> str | None:
    found = ((root, file) for root in roots for file in _files(root))
    files = list(itertools.islice(found, MOST_DATA_FILES))
    if not files:
        return None
    digest = hashlib.sha256()
    for root, file in files:
        with suppress(OSError), file.open("rb") as content:
            size = file.stat().st_size
            digest.update(os.fsencode(f"{file.relative_to(root)} {size}"))
            digest.update(content.read(min(size, MOST_DATA_BYTES // len(files))))
    return digest.hexdigest()[:12]


def _files(root: Path) -> Iterator[Path]:
    """Yield plain files only, since reading a pipe would take its content from the run."""
    if root.is_file():
        yield root
    for folder, folders, names in os.walk(root):
        visible = [name for name in folders if not name.startswith(".")]
        folders[:] = sorted(name for name in visible if not _holds_no_data(Path(folder, name)))
        for name in sorted(names):
            if not name.startswith(".") and os.path.isfile(Path(folder, name)):
                yield Path(folder, name)
