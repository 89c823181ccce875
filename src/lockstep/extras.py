"""Packages that only some jobs need. pyproject.toml lists them as extras."""

import shlex
import sys
import tomllib
from importlib.util import find_spec

from lockstep.messages import UsageError
from lockstep.search_paths import SHIPPED

__all__ = ["require"]


def require(extra: str, *modules: str, purpose: str) -> None:
    """Raise a `UsageError` with the command that installs `extra`, unless these top-level modules are installed.

    `purpose` begins the message, as in "Exporting to ONNX needs onnx."
    """
    missing = [name for name in modules if find_spec(name) is None]
    if not missing:
        return
    project = tomllib.loads((SHIPPED / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    # The packages by name: Lockstep is not on PyPI, so `pip install lockstep-lightning[...]` would not find it.
    packages = project["optional-dependencies"][extra]
    command = shlex.join([sys.executable, "-m", "pip", "install", *packages])
    raise UsageError(f"{purpose} needs {' and '.join(missing)}. Install with:\n  {command}")
