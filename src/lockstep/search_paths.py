"""Where configs and the user's own code are found."""

import os
import sys
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path

__all__ = [
    "SHIPPED",
    "code_folders",
    "config_folders",
    "distrust",
    "make_code_importable",
    "project",
    "run_folder_around",
]

_PACKAGE = Path(__file__).resolve().parent

# The files that stand at the top of the repository. A wheel carries them inside the package.
SHIPPED = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parents[1]

_foreign: set[Path] = set()  # folders that came with a checkpoint


def run_folder_around(path: Path) -> Path | None:
    """Return the folder of the run that `path` is, or lies in."""
    for folder in (path, *path.parents):
        if os.path.isfile(folder / "run.json") and os.path.isfile(folder / "config.yaml"):
            return folder
    return None


def distrust(checkpoint: str | Path | None = None, beside: bool = False) -> None:
    """The current folder counts as the project, unless it is a run's folder, which may be a stranger's.

    That shows in its files, or in `checkpoint` lying in its checkpoints/, or with `beside` directly in it.
    """
    here = Path.cwd()
    holders = []
    if checkpoint:
        holder = Path(checkpoint).expanduser().absolute().parent
        if holder.name == "checkpoints":
            holders = [holder, holder.parent]
        elif beside:
            holders = [holder]
    if run_folder_around(here) or here in map(Path.resolve, holders):
        _foreign.add(here)


def project() -> Path:
    """Return the folder of the `train.py` that was started, or else the current one."""
    script = Path(sys.argv[0]).resolve()
    return script.parent if script.suffix == ".py" and (script.parent / "configs").is_dir() else Path.cwd()


def _own_folders() -> list[Path]:
    script = Path(sys.argv[0]).resolve()
    started_in = script.parent if script.suffix == ".py" else None  # whose code is running already
    return [each for each in (Path.cwd(), project()) if each not in _foreign or each == started_in]


def config_folders() -> list[Path]:
    """A file in an earlier folder hides one of the same name in a later one."""
    folders = [each / "configs" for each in (*_own_folders(), SHIPPED)]
    return [folder for folder in dict.fromkeys(folders) if folder.is_dir()]


def code_folders() -> list[Path]:
    own = _own_folders()
    return list(dict.fromkeys([*own, *(each / "src" for each in reversed(own))]))


def make_code_importable(trusted: Iterable[str] = ()) -> None:
    """A `trusted` package that is found nowhere else may come from a distrusted current folder."""
    sys.path += [str(folder) for folder in code_folders() if str(folder) not in sys.path]
    if any(find_spec(str(name).partition(".")[0]) is None for name in trusted):
        sys.path += [str(folder) for folder in (Path.cwd(), Path.cwd() / "src") if str(folder) not in sys.path]
