"""Where configs and the user's own code are found."""

import sys
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent

# The files that stand at the top of the repository. A wheel carries them inside the package.
SHIPPED = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parents[1]


def project() -> Path:
    """The folder of the `train.py` that was started, or else the current one."""
    script = Path(sys.argv[0]).resolve()
    return script.parent if script.suffix == ".py" and (script.parent / "configs").is_dir() else Path.cwd()


def config_folders() -> list[Path]:
    """A file in an earlier folder hides one of the same name in a later one."""
    folders = [Path.cwd() / "configs", project() / "configs", SHIPPED / "configs"]
    return [folder for folder in dict.fromkeys(folders) if folder.is_dir()]


def code_folders() -> list[Path]:
    return list(dict.fromkeys([Path.cwd(), project(), project() / "src", Path.cwd() / "src"]))


def make_code_importable() -> None:
    sys.path += [str(folder) for folder in code_folders() if str(folder) not in sys.path]
