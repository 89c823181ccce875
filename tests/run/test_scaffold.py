import difflib
import json
import re
import runpy
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml

from lockstep.run import cli

ROOT = Path(__file__).parents[2]
EXAMPLES = sorted(path.stem for path in ROOT.glob("configs/experiment/*.yaml"))


def contents(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def python(*arguments, cwd):
    done = subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def installed_from(tmp_path, monkeypatch):
    def pretend(record):
        info = tmp_path / "site" / "lockstep_lightning-0.1.0.dist-info"
        info.mkdir(parents=True)
        if record:
            (info / "direct_url.json").write_text(json.dumps(record))
        monkeypatch.syspath_prepend(info.parent)

    return pretend


@pytest.mark.parametrize("example", EXAMPLES)
def test_the_example_becomes_the_projects_own_code_and_its_default_experiment(example, tmp_path):
    assert cli.new([str(tmp_path / "acorn"), "--example", example]) == 0
    files = contents(tmp_path / "acorn")
    assert not [name for name, text in files.items() if "lockstep_examples" in text]
    assert [name for name in files if name.startswith("configs/experiment/")] == [f"configs/experiment/{example}.yaml"]
    assert len([name for name in files if re.match(r"src/acorn/models/[a-z]", name)]) == 1

    named = re.findall(r"from (acorn[\w.]*) import|_target_: (acorn[\w.]*)\.\w+", "\n".join(files.values()))
    assert len(named) >= 3
    present = {name.removesuffix(".py").removesuffix("/__init__") for name in files}
    assert {f"src/{''.join(module).replace('.', '/')}" for module in named} <= present

    config = yaml.safe_load(python("acorn/train.py", "--cfg", "job", cwd=tmp_path))
    assert config["name"] == example
    assert {config[group]["_target_"].split(".")[0] for group in ("model", "data")} == {"acorn"}


@pytest.mark.parametrize("name", ["acorn", "the_longest_name_that_a_package_can_be_given"])
@pytest.mark.parametrize("example", EXAMPLES)
def test_a_new_project_passes_its_own_style_checks(example, name, tmp_path):
    cli.new([str(tmp_path / name), "--example", example])
    python("-m", "ruff", "check", ".", cwd=tmp_path / name)
    python("-m", "ruff", "format", "--check", ".", cwd=tmp_path / name)


@pytest.mark.parametrize(
    ("folder", "package"),
    [
        ("My Häuser-2.0", "my_hauser_2_0"),
        ("3d", "project_3d"),
        ("模型", "project"),
        ("class", "class_project"),
        ("random", "random_project"),
        ("torch", "torch_project"),
        ("lockstep", "lockstep_project"),
        ("train", "train_project"),
    ],
)
def test_any_folder_name_gives_a_package_that_can_be_imported_and_hides_nothing(folder, package, tmp_path):
    cli.new([str(tmp_path / folder)])
    assert [path.name for path in (tmp_path / folder / "src").iterdir()] == [package]


def test_the_current_folder_will_do_if_it_is_empty(tmp_path, monkeypatch):
    (tmp_path / "acorn").mkdir()
    monkeypatch.chdir(tmp_path / "acorn")
    assert cli.new(["."]) == 0
    assert Path("src/acorn/models/classifier.py").is_file()


@pytest.mark.parametrize(
    ("target", "cause"),
    [(".", "not an empty folder"), ("train.py", "not an empty folder"), ("train.py/inside", "Cannot make a project")],
)
def test_an_occupied_place_is_refused_and_left_as_it_was(target, cause, tmp_path, capsys):
    (tmp_path / "train.py").write_text("mine")
    assert cli.new([str(tmp_path / target)]) == 2
    assert cause in capsys.readouterr().err
    assert contents(tmp_path) == {"train.py": "mine"}


GIT = {"vcs_info": {"vcs": "git", "commit_id": "abc123", "requested_revision": "main"}}


@pytest.mark.parametrize(
    ("record", "source"),
    [
        ({"url": "https://me:HUNTER2@example.com/a.git", **GIT}, "git+https://example.com/a.git@abc123"),
        ({"url": "https://HUNTER2@example.com:8443/a.git", **GIT}, "git+https://example.com:8443/a.git@abc123"),
        ({"url": "ssh://git:HUNTER2@example.com/a.git", **GIT}, "git+ssh://git@example.com/a.git@abc123"),
        ({"url": "file:///a", "subdirectory": "b", **GIT}, "git+file://localhost/a@abc123#subdirectory=b"),
        ({"url": "https://example.com/a.whl?token=HUNTER2", "archive_info": {}}, "https://example.com/a.whl"),
        ({"url": "file:///my%20clone", "dir_info": {"editable": True}}, "file:///my%20clone"),
    ],
)
def test_the_requirement_is_where_lockstep_came_from_without_credentials(record, source, installed_from, tmp_path):
    installed_from(record)
    cli.new([str(tmp_path / "acorn")])
    files = contents(tmp_path / "acorn")
    assert files["requirements.txt"].splitlines()[-1] == f"lockstep-lightning @ {source}"
    assert "-e ." not in files["requirements.txt"]
    assert "HUNTER2" not in "".join(files.values())


def test_a_source_that_is_gone_is_pointed_out(installed_from, tmp_path, capsys):
    installed_from({"url": (tmp_path / "deleted.whl").as_uri(), "archive_info": {}})
    assert cli.new([str(tmp_path / "acorn")]) == 0
    assert "deleted.whl, which is gone" in capsys.readouterr().err


def test_an_unknown_source_is_an_error_and_never_the_bare_name(installed_from, tmp_path, capsys):
    installed_from(None)
    assert cli.new([str(tmp_path / "acorn")]) == 2
    assert "pip install SOURCE" in capsys.readouterr().err
    assert not (tmp_path / "acorn").exists()


def test_the_makefile_has_the_projects_commands_and_hands_docker_a_wheel(installed_from, tmp_path):
    installed_from({"url": "file:///clone", "dir_info": {}})
    cli.new([str(tmp_path / "acorn")])

    def make(*arguments):
        return subprocess.check_output(["make", *arguments], cwd=tmp_path / "acorn", text=True)

    commands = set(re.findall(r"^  make (\S+)", make("help"), re.M))
    assert commands == {"help", "setup", "train", "test", "lint", "format", "upgrade", "docker"}
    assert '--wheel-dir wheels "lockstep-lightning @ file:///clone"' in make("--dry-run", "docker")
    assert "lint-imports" not in make("--dry-run", "lint")
    assert "pip install -r requirements.txt" in make("--dry-run", "train")
    assert (tmp_path / "acorn/scripts/train.sbatch").read_text() == (ROOT / "scripts/train.sbatch").read_text()
    assert "wheels/lockstep_lightning-" in (tmp_path / "acorn" / "Dockerfile").read_text()


def test_making_a_project_imports_neither_torch_nor_an_example(tmp_path):
    program = "import sys; from lockstep.run import cli; cli.new(['acorn']); print(*sys.modules)"
    modules = set(python("-c", program, cwd=tmp_path).split())
    assert "lockstep.run.scaffold" in modules
    assert not {"torch", "lockstep_examples"} & modules


def python_lines(folder):
    return sum(len(path.read_text().splitlines()) for path in folder.rglob("*.py"))


def test_a_regression_project_is_under_400_lines_of_python_and_imports_its_readers(tmp_path):
    cli.new([str(tmp_path / "acorn"), "--example", "regression"])
    assert python_lines(tmp_path / "acorn") < 400
    assert "from lockstep_data.tables import" in (tmp_path / "acorn/src/acorn/data/table.py").read_text()


@pytest.mark.parametrize("example", EXAMPLES)
def test_a_project_imports_no_name_from_its_empty_init_files(example, tmp_path):
    cli.new([str(tmp_path / "acorn"), "--example", example])
    source = tmp_path / "acorn" / "src"
    for package, names in re.findall(r"from (acorn[\w.]*) import (.*)", "\n".join(contents(source).values())):
        folder = source.joinpath(*package.split("."))
        if folder.is_dir():
            assert all((folder / f"{name}.py").is_file() for name in names.split(", "))


def test_a_project_gets_only_its_own_pictures(tmp_path):
    cli.new([str(tmp_path / "acorn"), "--example", "regression"])
    assert set(contents(tmp_path / "acorn/src/acorn/pictures")) == {"__init__.py", "scatter.py"}
    experiment = yaml.safe_load((tmp_path / "acorn/configs/experiment/regression.yaml").read_text())
    assert experiment["callbacks"]["pictures"]["draw"]["_target_"] == "acorn.pictures.scatter.predicted_against_true"


def test_the_options_for_a_projects_test_are_of_examples_that_exist_and_reach_the_project(tmp_path):
    options = yaml.safe_load((ROOT / "src/lockstep_examples/small_enough.yaml").read_text())
    assert set(options) <= set(EXAMPLES)
    cli.new([str(tmp_path / "acorn"), "--example", "lora"])
    overrides = runpy.run_path(tmp_path / "acorn/tests/test_experiments.py")["OVERRIDES"]
    assert overrides["lora"].split() == " ".join(options["lora"]).split()


class TestTheTemplatesFollowTheRepository:
    """If one of these fails, make the same change in src/lockstep/run/scaffold/templates/."""

    @pytest.fixture
    def texts(self, tmp_path):
        """A file of the repository, and that of a project with the same default experiment."""
        cli.new([str(tmp_path / "acorn"), "--example", "denoiser"])
        return lambda name: ((ROOT / name).read_text(), (tmp_path / "acorn" / name).read_text())

    def test_train_yaml_is_the_same(self, texts):
        ours, theirs = texts("configs/train.yaml")
        assert theirs == ours

    def test_the_dockerfile_differs_only_in_how_it_installs_lockstep(self, texts):
        ours, theirs = (text.splitlines() for text in texts("Dockerfile"))
        changes = [line for line in difflib.ndiff(ours, theirs) if line[0] in "+-"]
        assert [line for line in changes if line[0] == "-"] == ["- RUN pip install -r requirements.txt"]
        assert len(changes) == 3 and "wheels/lockstep_lightning-" in "".join(changes)

    def test_the_tools_have_the_same_settings(self, texts):
        ours, theirs = (tomllib.loads(text)["tool"] for text in texts("pyproject.toml"))
        del theirs["ruff"]["lint"]["isort"]  # Lockstep is no part of a project's own code
        assert (theirs["ruff"], theirs["mypy"]) == (ours["ruff"], ours["mypy"])

    @pytest.mark.parametrize("target", ["help", "setup", "train", "test", "lint", "format"])
    def test_make_runs_the_same_commands_but_for_the_check_of_imports(self, target, texts, tmp_path):
        command = ["make", "--dry-run", "--always-make", "--no-print-directory", target]
        ours, theirs = (subprocess.check_output(command, cwd=each, text=True) for each in (ROOT, tmp_path / "acorn"))
        assert theirs.splitlines() == [
            line for line in ours.splitlines() if not re.search("lint-imports|check_names", line)
        ]

    def test_the_requirements_have_every_tool_and_the_extras(self, texts):
        _, development = texts("requirements-dev.txt")
        assert re.findall(r"^(\S+)==", development, re.M) == ["mypy", "pytest-xdist", "pytest", "ruff"]
        ours, theirs = texts("requirements.txt")
        assert re.findall(r"^\S+==.*", theirs, re.M) == re.findall(r"^\S+==.*", ours, re.M)
        assert re.search(r"^# optuna==", theirs, re.M)


def test_the_docker_build_is_given_every_file_that_the_package_ships():
    wheel = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]["targets"]["wheel"]
    patterns = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.M)
    assert set(wheel["force-include"]) <= {path.name for pattern in patterns for path in ROOT.glob(pattern)}


@pytest.mark.slow
def test_a_detector_project_passes_its_own_tests(tmp_path):
    cli.new([str(tmp_path / "acorn"), "--example", "faster_rcnn_small"])
    assert "1 passed" in python("-m", "pytest", cwd=tmp_path / "acorn")
