"""The command: its arguments, the package's name, and writing the files."""

import argparse
import importlib.util
import keyword
import re
import shlex
import sys
import unicodedata
from pathlib import Path

from lockstep import UsageError
from lockstep.run.scaffold.example import example_files, example_names
from lockstep.run.scaffold.requirements import TOOLS
from lockstep.run.scaffold.tooling import tooling_files

LONGEST_NAME = 32
_NAMES_IN_A_PROJECT = ("train", "eval", "configs", "src", "tests")


def new(arguments: list[str]) -> int:
    """Make a project as the command line `arguments` say, and return the exit status."""
    parser = argparse.ArgumentParser("lockstep new", description="Start a project of your own from an example.")
    parser.add_argument("folder", metavar="DIR", help="a new or empty folder; the package is named after it")
    parser.add_argument("--example", default="classifier", choices=example_names(), help="default: %(default)s")
    given = parser.parse_args(arguments)
    folder = Path(given.folder).expanduser().resolve()
    try:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise UsageError(f"{folder} exists and is not an empty folder. Nothing was written. Name a new folder.")
        package = _package_name(folder.name)
        # All contents are made before the first is written, so that an error leaves no half project.
        files = example_files(given.example, package) | tooling_files(given.example, package)
        for name, content in files.items():
            path = folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(content, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"Cannot make a project in {folder}: {error}. Name a folder that you can write to.") from error
    print(
        f"Made {folder}, with the {given.example} example as src/{package}. Next:\n\n"
        f"  cd {shlex.quote(str(folder))}\n  python train.py\n\n"
        "`make setup` gives the project an environment of its own, and `make help` lists the other commands."
    )
    return 0


def _package_name(folder: str) -> str:
    """Return a name that can be imported, is valid in a `_target_`, and is no other module's."""
    ascii_name = unicodedata.normalize("NFKD", folder).encode("ascii", "ignore").decode().lower()
    name = re.sub(r"[^a-z0-9]+", "_", ascii_name)[:LONGEST_NAME].strip("_")
    if not name:
        name = "project"
    if name[0].isdigit():
        name = f"project_{name}"
    reserved = {*keyword.kwlist, *sys.stdlib_module_names, *TOOLS, *_NAMES_IN_A_PROJECT}
    if name in reserved or importlib.util.find_spec(name):
        name += "_project"
    return name
