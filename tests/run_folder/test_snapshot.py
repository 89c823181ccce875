"""A run's uncommitted code goes into the user's repository, and none of it into the run folder."""

import hashlib
import json
import subprocess
import sys

import pytest
from harness import Job
from subjects import TOY

from lockstep.run import cli

FILES = {
    "src/mine.py": """
import os, helper, private, subjects
os.environ["WANDB_API_KEY"] = "plum-1"

class Model(subjects.Toy):
    def on_train_epoch_end(self):
        import late
""",
    "helper.py": "login = print; login('hf_plum-2')\n",
    "private.py": "KEY = 'plum-3'\n",
    "late.py": "# plum-4\n",
    "unused.py": "# plum-5\n",
    "configs/experiment/Häuser [1].yaml": "# plum-6\n",
    ".gitignore": "private.py\n__pycache__\nrun*\n",
}
KEPT = ["src/mine.py", "helper.py", "late.py", "configs/experiment/Häuser [1].yaml"]


def git(folder, *arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.org", "-c", "core.quotePath=false"]
    return subprocess.check_output(["git", "-C", folder, *identity, *arguments], text=True).strip()


def _main(arguments):
    sys.argv = ["lockstep", *arguments]
    return cli.main()


def run(project, name="run"):
    for path, text in FILES.items():
        (project / path).parent.mkdir(parents=True, exist_ok=True)
        (project / path).write_text(text)
    options = *TOY, "model._target_=mine.Model", "trainer.max_epochs=1", f"output_dir={name}"
    Job(_main, "train", *options, cwd=project).succeeds()
    assert not [file for file in (project / name).rglob("*") if file.is_file() and b"plum-" in file.read_bytes()]
    (start,) = json.loads((project / name / "run.json").read_text())
    return start


@pytest.mark.parametrize("inside", ["", pytest.param("study/", marks=pytest.mark.slow)])
def test_the_imported_modules_and_the_configs_become_a_commit_that_nothing_else_sees(tmp_path, inside):
    (project := tmp_path / inside).mkdir(exist_ok=True)
    (project / "helper.py").write_text("# as committed\n")
    (project / "notes.txt").write_text("staged\n")
    git(tmp_path, "init", "-q")
    git(project, "add", "helper.py")
    git(tmp_path, "commit", "-qm", "Start")
    git(project, "add", "notes.txt")
    before = [git(tmp_path, *command) for command in (["ls-files", "--stage"], ["log", "--branches", "--oneline"])]

    start = run(project)
    assert [
        git(tmp_path, *command) for command in (["ls-files", "--stage"], ["log", "--branches", "--oneline"])
    ] == before
    git(tmp_path, "gc", "-q", "--prune=now")
    changed = git(tmp_path, "diff", "--name-only", start["git_commit"], start["git_snapshot"]).splitlines()
    assert sorted(changed) == sorted(inside + path for path in KEPT)
    for path in KEPT:
        assert git(tmp_path, "show", f"{start['git_snapshot']}:{inside}{path}") == FILES[path].strip()


@pytest.mark.slow
def test_it_works_before_the_first_commit_and_committed_code_needs_none(tmp_path):
    git(tmp_path, "init", "-q")
    first = run(tmp_path)
    assert first["git_commit"] is None
    assert sorted(git(tmp_path, "ls-tree", "-r", "--name-only", first["git_snapshot"]).splitlines()) == sorted(KEPT)
    assert run(tmp_path, "run2")["git_snapshot"] == first["git_snapshot"]
    git(tmp_path, "add", ".")
    git(tmp_path, "commit", "-qm", "Start")
    last = run(tmp_path, "run3")
    assert (last["git_commit"], last["git_snapshot"]) == (git(tmp_path, "rev-parse", "HEAD"), None)


@pytest.mark.slow
def test_outside_git_only_digests_are_stored(tmp_path):
    start = run(tmp_path)
    stored = start["code"] | start["configs"]
    for path in [*KEPT, "private.py"]:
        assert stored[path.removeprefix("src/")] == hashlib.sha256(FILES[path].encode()).hexdigest()[:12]
    assert start["git_snapshot"] is None
