"""Finds the `stages` of a project's train.py or eval.py for the `lockstep` command, which is not that script."""

import importlib.util
import inspect
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import cloudpickle

from lockstep import UsageError, search_paths
from lockstep.run_folder import sources


class Stages(NamedTuple):
    """A function of stages, and how run.json names it. Both are None for the usual stages."""

    function: Callable[..., None] | None = None
    name: dict[str, str] | None = None


def named(function: Callable[..., None] | None) -> Stages:
    """Call this in the command's own process. A cluster's job gets a pickle, which does not say where it came from."""
    if function is None:
        return Stages()
    if not inspect.isfunction(function):  # such as a `partial`, which a rerun could not make again
        return Stages(function, {"file": Path(sys.argv[0]).name, "function": type(function).__name__})
    file = Path(inspect.getfile(inspect.unwrap(function))).resolve()
    folder = next((each for each in search_paths.code_folders() if file.is_relative_to(each)), file.parent)
    name = {"folder": str(folder), "file": str(file.relative_to(folder)), "function": function.__qualname__}
    return Stages(function, name)


def of_project(script: str) -> Stages:
    """Return the function `stages` of the project's `script`, if it has one. `lockstep train` runs that too."""
    for folder in search_paths.code_folders():
        if _defines(folder / script, "stages"):
            return _load(folder / script, "stages")
    return Stages()


def of_stored_run(run: Path, entry: object, digests: dict[str, str]) -> Stages:
    """Return the stages that `entry` of a run.json names. `digests` are those of that run's code.

    The run may be a stranger's, so the file is looked for in the user's project and in Lockstep, and nowhere else.
    """
    if not isinstance(entry, dict):
        return Stages()
    file = str(entry.get("file"))
    function = str(entry.get("function"))
    folders = search_paths.code_folders()
    shipped = search_paths.SHIPPED
    was_shipped = entry.get("folder") == str(shipped) or digests.get(file) == sources.file_digest(shipped / "train.py")
    if was_shipped:
        folders.append(shipped)
    for folder in folders:
        path = (folder / file).resolve()
        if path.is_relative_to(folder.resolve()) and _defines(path, function):
            return _load(path, function)
    raise UsageError(
        f"{run} ran the stages in {file}, and this project has no such file with a function {function!r} at its top "
        "level. Rerun it from its project's folder."
    )


def _defines(file: Path, function: str) -> bool:
    """The file is only read, since it may be some other train.py, which would start to train on import."""
    if file.suffix != ".py" or not file.is_file():
        return False
    text = file.read_text(encoding="utf-8", errors="replace")
    return "lockstep" in text and bool(re.search(rf"^def {re.escape(function)}\(", text, re.MULTILINE))


def _load(file: Path, function: str) -> Stages:
    spec = importlib.util.spec_from_file_location(file.stem, file)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[file.stem] = module  # so that the run records its digest, as for any of its code
    spec.loader.exec_module(module)
    cloudpickle.register_pickle_by_value(module)  # a cluster's job could not import it by its name
    return named(getattr(module, function))
