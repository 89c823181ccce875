"""What a project's files are made from: the repository's own files, and the templates.

A template is the whole file, with `@@{name}` where a value goes. Those that resemble a file of the repository are
compared with it in tests/run/test_scaffold.py, so that a change to one is not forgotten in the other.
"""

from pathlib import Path
from string import Template

from lockstep.search_paths import SHIPPED

Files = dict[str, str]  # contents, by their path in the project

TEMPLATES = Path(__file__).with_name("templates")


class _Template(Template):
    delimiter = "@@"  # make, Docker, the shell and Hydra all have their own use for $


def shipped(name: str) -> str:
    """Return a file from the top of the repository. pyproject.toml lists those that a wheel carries."""
    return (SHIPPED / name).read_text(encoding="utf-8")


def filled(name: str, **values: str) -> str:
    """Return templates/`name`.in with the values filled in."""
    text = (TEMPLATES / f"{name}.in").read_text(encoding="utf-8")
    return _Template(text).substitute(values)
