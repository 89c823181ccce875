"""Keeps a run's uncommitted code in the user's own git repository.

Source can hold a secret in any form, and run folders get shared. So they hold no source, only the id of a commit.
That commit is under refs/lockstep/, which git neither pushes, clones nor cleans up by default.
"""

import os
import subprocess
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from lockstep import notice, search_paths

REFS = "refs/lockstep"
# With a fixed author and date, the same code gives the same commit, as for all trials of a sweep.
_SIGNATURE = {
    f"GIT_{role}_{field}": value
    for role in ("AUTHOR", "COMMITTER")
    for field, value in (("NAME", "Lockstep"), ("EMAIL", ""), ("DATE", "2000-01-01T00:00:00Z"))
}


def head() -> str | None:
    """The project's current commit."""
    return _ask("rev-parse", "--verify", "--quiet", "HEAD")


def is_repository() -> bool:
    return _ask("rev-parse", "--is-inside-work-tree") == "true"


def commit(modules: Iterable[Path], parent: str | None, with_configs: bool = True) -> str | None:
    """A commit of `parent` with these modules and the project's configs as they are now. None if that changes nothing.

    Files that git ignores stay out. The user's index, branches and files are not touched.
    """
    top = _ask("rev-parse", "--show-toplevel")
    if not top:
        return None
    files = [file.resolve() for file in modules]
    paths = [f":(literal){file}" for file in files if file.is_relative_to(top)]
    if with_configs:
        paths.append("configs/*.yaml")
    try:
        return _commit(paths, parent) if paths else None
    except (OSError, subprocess.SubprocessError) as error:
        cause = os.fsdecode(getattr(error, "stderr", None) or str(error)).strip().partition("\n")[0]
        notice(f"Warning: git could not keep the run's uncommitted code ({cause}). Commit it yourself.", once=True)
        return None


def _commit(paths: list[str], parent: str | None) -> str | None:
    with tempfile.TemporaryDirectory(prefix="lockstep-") as scratch:
        own_index = {"GIT_INDEX_FILE": os.path.join(scratch, "index")}
        _git("read-tree", parent or "--empty", variables=own_index)
        changed = _git(
            "ls-files", "-z", "--modified", "--others", "--exclude-standard", "--", *paths, variables=own_index
        )
        if not changed:
            return None
        _git("update-index", "--add", "--remove", "-z", "--stdin", text=changed, variables=own_index)
        tree = _git("write-tree", variables=own_index)
    parents = ["-p", parent] if parent else []
    made = _git("commit-tree", "--no-gpg-sign", *parents, "-m", "The code of a run", tree, variables=_SIGNATURE)
    _git("-c", "core.filesRefLockTimeout=10000", "update-ref", f"{REFS}/{made}", made)  # trials start side by side
    return made


def _ask(*arguments: str) -> str | None:
    """None if the project is no repository, or git is not installed."""
    try:
        return _git(*arguments)
    except (OSError, subprocess.SubprocessError):
        return None


def _git(*arguments: str, text: str = "", variables: Mapping[str, str] = {}) -> str:
    done = subprocess.run(
        ["git", *arguments],
        input=os.fsencode(text),
        cwd=search_paths.project(),
        env={**os.environ, **variables},
        capture_output=True,
        timeout=60,
        check=True,
    )
    return os.fsdecode(done.stdout).removesuffix("\n")
