"""Packages that only some jobs need. pyproject.toml lists them as extras."""

import shlex
import sys
import tomllib
from importlib.util import find_spec

from lockstep.messages import UsageError
from lockstep.search_paths import SHIPPED


def require(extra: str, *modules: str, purpose: str) -> None:
    """Refuse, with the command that installs `extra`, unless these top-level modules are installed."""
    if missing := [name for name in modules if find_spec(name) is None]:
        project = tomllib.loads((SHIPPED / "pyproject.toml").read_text(encoding="utf-8"))["project"]
        # The packages by name: Lockstep is not on PyPI, so `pip install lockstep-lightning[...]` would not find it.
        command = shlex.join([sys.executable, "-m", "pip", "install", *project["optional-dependencies"][extra]])
        raise UsageError(f"{purpose} needs {' and '.join(missing)}. Install with:\n  {command}")
