"""Lockstep installed outside the checkout. Each environment borrows the packages of this one, torch among them."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import yaml

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]


def run(*command, cwd=None):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("GIT_", "PYTHONPATH"))}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def install(requirement, folder):
    venv.create(folder, symlinks=True)
    python = folder / "bin" / "python"
    site = Path(run(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"))
    # Python does not read the .pth files of a folder added this way, so the checkout stays off the path.
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    run(python, "-m", "pip", "install", "--no-deps", "--ignore-installed", requirement)
    shipped = run(python, "-c", "from lockstep.search_paths import SHIPPED; print(SHIPPED)", cwd=folder)
    assert Path(shipped) == site.resolve() / "lockstep" / "shipped"
    return folder / "bin"


@pytest.fixture
def source(tmp_path):
    """A copy of the working tree, so that uncommitted changes are tested too."""
    folder = tmp_path / "source"
    for name in ("src", "configs", "scripts"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for path in filter(Path.is_file, ROOT.iterdir()):
        if path.name != ".git":  # a file, in a git worktree
            shutil.copy(path, folder)
    return folder


def check_eval_repeats_the_training(bin, command, folder):
    run(bin / command[0], command[1], "ckpt_path=run/checkpoints/best.ckpt", "output_dir=again", cwd=folder)
    trained, again = (json.loads((folder / name / "metrics.json").read_text()) for name in ("run", "again"))
    assert again["test/accuracy"] == trained["test/accuracy"] > 0.7
    assert (folder / "again" / "predictions.csv").is_file()
    assert (folder / "again" / "test_samples.png").is_file()
    return yaml.safe_load((folder / "run" / "config.yaml").read_text())


def test_from_a_wheel_the_commands_work_in_any_folder_and_use_its_configs(source, tmp_path):
    run(sys.executable, "-m", "build", "--outdir", tmp_path, source)  # by way of the source archive
    shutil.rmtree(source)
    (wheel,) = tmp_path.glob("*.whl")
    bin = install(wheel, tmp_path / "venv")

    folder = tmp_path / "elsewhere"
    (folder / "configs" / "model").mkdir(parents=True)
    model = {"_target_": "lockstep_examples.models.classifier.Classifier", "hidden": 33}
    (folder / "configs" / "model" / "classifier.yaml").write_text(yaml.safe_dump(model))
    run(bin / "lockstep", "train", "experiment=classifier", "trainer.max_epochs=1", "output_dir=run", cwd=folder)
    assert check_eval_repeats_the_training(bin, ["lockstep", "eval"], folder)["model"] == model

    run(bin / "lockstep", "new", "acorn", cwd=tmp_path)
    assert (tmp_path / "acorn" / "requirements.txt").read_text().endswith(f"lockstep-lightning @ {wheel.as_uri()}\n")


def test_from_a_git_url_a_new_project_trains_evaluates_and_passes_its_tests(source, tmp_path):
    git = ["git", "-C", source, "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--no-verify", "--message=Test"]):
        run(*git, *arguments)
    bin = install(f"git+{source.as_uri()}", tmp_path / "venv")

    project = tmp_path / "acorn"
    run(bin / "lockstep", "new", project)
    requirement = (project / "requirements.txt").read_text().splitlines()[-1]
    assert requirement.endswith(f"/source@{run(*git, 'rev-parse', 'HEAD')}")
    run(bin / "python", "-m", "pip", "install", "--no-deps", "--force-reinstall", requirement)  # as `make upgrade` does

    run(bin / "python", "train.py", "trainer.max_epochs=1", "output_dir=run", cwd=project)
    config = check_eval_repeats_the_training(bin, ["python", "eval.py"], project)
    assert config["model"]["_target_"] == "acorn.models.classifier.Classifier"
    assert "1 passed" in run(bin / "python", "-m", "pytest", cwd=project)

    (project / "configs" / "experiment" / "broken.yaml").write_text("# @package _global_\nseed: -1\n")
    with pytest.raises(AssertionError, match="seed=-1 is not valid"):
        run(bin / "python", "-m", "pytest", "-k", "broken", cwd=project)
