"""A project's requirements: the versions that Lockstep was tested with, and where Lockstep itself comes from."""

import importlib.metadata
import json
from pathlib import Path
from typing import TypedDict
from urllib.parse import SplitResult, urlsplit
from urllib.request import url2pathname

from lockstep import UsageError, notice
from lockstep.run.scaffold.sources import Files, filled, shipped

DISTRIBUTION = "lockstep-lightning"
TOOLS = ("mypy", "pytest", "pytest-xdist", "ruff")  # what a project's Makefile runs
EXTRAS_HEADING = "# The extras of pyproject.toml\n"  # in requirements-dev.txt


class _Origin(TypedDict, total=False):
    """What pip has recorded in direct_url.json (PEP 610)."""

    url: str
    vcs_info: dict[str, str]
    subdirectory: str


def requirement_files() -> Files:
    development = shipped("requirements-dev.txt")
    pins = [line for line in shipped("requirements.txt").splitlines() if not line.startswith(("#", "-e "))]
    extras = [f"# {pin}" for pin in development.partition(EXTRAS_HEADING)[2].split()]
    tools = [line for line in development.splitlines() if line.partition("==")[0] in TOOLS]
    return {
        "requirements.txt": filled(
            "requirements.txt", pins="\n".join(pins), extras="\n".join(extras), lockstep=_lockstep_requirement()
        ),
        "requirements-dev.txt": filled("requirements-dev.txt", tools="\n".join(tools)),
    }


def _lockstep_requirement() -> str:
    """Return where this copy was installed from. Never the bare name, which anyone could take on PyPI."""
    origin = _origin()
    if "url" not in origin:
        raise UsageError(
            "This Lockstep does not record where it was installed from, so a project could not depend on it. "
            "Install it with `pip install SOURCE`, where SOURCE is the path of a clone or a wheel, or a git URL."
        )
    parts = urlsplit(origin["url"])
    url = _without_credentials(parts)
    if parts.scheme == "file" and not Path(url2pathname(parts.path)).exists():
        notice(f"Lockstep was installed from {url}, which is gone. Correct the last line of requirements.txt.")
    checkout = origin.get("vcs_info")
    if checkout:
        url = url.replace("file:///", "file://localhost/")  # pip 23 refuses `NAME @ git+file:///PATH`, with no host
        url = f"{checkout['vcs']}+{url}@{checkout['commit_id']}"
    if "subdirectory" in origin:
        url += f"#subdirectory={origin['subdirectory']}"
    return f"{DISTRIBUTION} @ {url}"


def _origin() -> _Origin:
    installed = next(iter(importlib.metadata.distributions(name=DISTRIBUTION)), None)
    if installed is None:
        return {}
    return json.loads(installed.read_text("direct_url.json") or "{}")


def _without_credentials(parts: SplitResult) -> str:
    """A token can pose as a password, a user name or a query. Only ssh needs the user's name."""
    host = parts.netloc.rpartition("@")[2]
    if parts.scheme == "ssh" and parts.username:
        host = f"{parts.username}@{host}"
    return f"{parts.scheme}://{host}{parts.path}"
