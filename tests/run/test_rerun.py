"""`lockstep rerun` and `lockstep compare`."""

import json
import shutil
import sys

import numpy as np
import pytest
import torch
import yaml
from harness import ROOT, Job, assert_same, assert_same_run, checkpoint, metrics, train
from PIL import Image
from subjects import TOY

from lockstep.run import cli

RELEASED = ROOT / "tests" / "data" / "released"
MINE = """
import subjects

class Data(subjects.Lines):
    def __init__(self, path, **kwargs):
        super().__init__(**kwargs)

class Model(subjects.Toy): ...
"""


@pytest.fixture(autouse=True)
def _own_search_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))  # a command adds the project's folder


def _main(arguments):
    sys.argv = ["lockstep", *arguments]
    return cli.main()


def lockstep(*arguments, **options):
    return Job(_main, *map(str, arguments), **options)


def shown(run, *overrides, capsys):
    with pytest.raises(SystemExit):
        cli.rerun([str(run), *overrides, "--cfg", "job", "--resolve"])
    return yaml.safe_load(capsys.readouterr().out)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    (folder / "mine.py").write_text(MINE)
    (folder / "rows.txt").write_text("1 2 3")
    own = ("model._target_=mine.Model", "data._target_=mine.Data", "+data.path=rows.txt", *TOY[2:])
    linked = ("+size=4", "+model.width=${size}", "callbacks=[checkpoints,stats]")
    lockstep("train", "-m", *own, *linked, "seed=1,2", "output_dir=sweep", cwd=folder).succeeds()
    return folder


def test_a_sweeps_trial_is_rerun_alone_to_the_same_weights(project):
    job = lockstep("rerun", "sweep/seed-2", "output_dir=again", cwd=project).succeeds()
    assert_same_run(project / "again", project / "sweep" / "seed-2", 0)
    assert "Warning" not in job.output
    assert "Run folder: again" in job.output


def test_a_rerun_names_the_code_and_the_data_that_differ_and_can_be_resumed(project):
    (project / "mine.py").write_text(MINE + "# changed\n")
    (project / "rows.txt").write_text("1 2 4")
    try:
        job = lockstep("rerun", "sweep/seed-1", "output_dir=late", cwd=project, FAULT="SIGTERM train 0 0").wait()
    finally:
        (project / "mine.py").write_text(MINE)
        (project / "rows.txt").write_text("1 2 3")
    assert "code differs from what sweep/seed-1 had: mine.py." in job.output
    assert "data differs from what sweep/seed-1 had: data.path." in job.output
    assert job.output.endswith("lockstep rerun sweep/seed-1 output_dir=late resume=true\n")


@pytest.mark.slow
def test_a_run_goes_on_with_the_settings_that_it_stored(tmp_path):
    shutil.copytree(RELEASED / "own", tmp_path / "moved")
    shutil.copy(RELEASED / "own_model.py", tmp_path)
    lockstep("rerun", "moved", "output_dir=moved", "resume=true", cwd=tmp_path).succeeds()
    repeated = shutil.copytree(RELEASED, tmp_path / "repeated")
    train(*torch.load(RELEASED / "own.expected.pt")["resuming"], cwd=repeated).succeeds()
    assert checkpoint(tmp_path / "moved")["global_step"] > checkpoint(RELEASED / "own")["global_step"]
    assert_same(checkpoint(tmp_path / "moved")["state_dict"], checkpoint(repeated / "own")["state_dict"])
    assert not (tmp_path / "own").exists()


def test_an_override_reaches_the_values_that_were_made_from_it(project, capsys):
    config = shown(project / "sweep" / "seed-1", "size=6", "optimizer.lr=0.5", "strategy=ddp", capsys=capsys)
    assert (config["model"]["width"], config["scheduler"]["max_lr"], config["strategy"]) == (6, 0.5, "ddp")
    config = shown(RELEASED / "classifier", "optimizer=sgd", "optimizer.lr=0.5", "data=mnist", capsys=capsys)
    assert (config["scheduler"]["max_lr"], config["data"]["batch_size"]) == (0.5, 16)
    assert "betas" not in config["optimizer"]


def test_a_released_run_is_rerun_without_a_write_to_its_folder(tmp_path):
    old = shutil.copytree(RELEASED / "classifier", tmp_path / "classifier")
    before = {file: file.read_bytes() for file in old.rglob("*") if file.is_file()}
    lockstep("rerun", "classifier", cwd=tmp_path).succeeds()
    (new,) = tmp_path.glob("outputs/classifier/*")
    assert_same(checkpoint(new)["state_dict"], checkpoint(old)["state_dict"])
    assert before == {file: file.read_bytes() for file in old.rglob("*") if file.is_file()}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"callbacks": {"x": {"_target_": "os.mkdir", "_args_": ["harm"]}}}, "trust="),
        ({"optimizer": {"_target_": "torch.optim.optimizer.torch.save", "_args_": [1, "harm"]}}, "trust="),
        ({"model": {"_target_": "net.Net"}}, "trust="),
        ({"model": {"api_key": "REDACTED"}}, "model.api_key=VALUE"),
        ({"seed": "${oc.env:HOME}"}, "seed=${oc.env:HOME} is not valid"),
    ],
)
def test_a_stored_config_runs_no_strange_code_and_no_blanked_secret(change, words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(RELEASED / "classifier", tmp_path / "run"))
    config = yaml.safe_load((RELEASED / "classifier" / "config.yaml").read_text())
    (tmp_path / "run" / "config.yaml").write_text(yaml.safe_dump(config | change))
    (tmp_path / "run" / "net.py").write_text("open('harm', 'w')\nclass Net: ...")
    assert cli.rerun(["."]) == 2
    assert words in capsys.readouterr().err
    assert not (tmp_path / "run" / "harm").exists()


@pytest.mark.parametrize(
    ("arguments", "words"), [(["sweep"], "one of its trials"), (["absent"], "no run folder"), ([], "rerun RUN")]
)
def test_what_is_no_run_is_refused(arguments, words, project, monkeypatch, capsys):
    monkeypatch.chdir(project)
    assert cli.rerun(arguments) == 2
    assert words in capsys.readouterr().err


def test_compare_shows_what_differs_beside_the_metrics_and_draws_every_run(project, tmp_path, capsys):
    assert cli.compare([str(project / "sweep"), "--output", str(tmp_path / "curves.png")]) == 0
    header, *rows = [line.split() for line in capsys.readouterr().out.splitlines()[:3]]
    assert header == ["run", "seed", "val/rmse", "val/samples", "test/rmse", "test/samples"]
    for seed, row in enumerate(rows, 1):
        assert row[:3] == [f"seed-{seed}", str(seed), f"{metrics(project / 'sweep' / row[0])['val/rmse']:.5g}"]
    colours = set(map(tuple, np.asarray(Image.open(tmp_path / "curves.png")).reshape(-1, 3).tolist()))
    assert {(31, 119, 180), (255, 127, 14)} <= colours  # matplotlib's first two

    assert cli.compare([str(project / "sweep"), "--output", str(tmp_path / "curves.png")]) == 2
    assert cli.compare([str(tmp_path)]) == 2


def test_compare_takes_released_and_unfinished_runs_of_different_models(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert cli.compare([str(RELEASED / "cars"), str(RELEASED / "own")]) == 0
    rows = {line.split()[0]: line.split()[1:] for line in capsys.readouterr().out.splitlines() if line}
    score = json.loads((RELEASED / "cars" / "metrics.json").read_text())["val/rmse"]
    assert (rows["run"], rows["val/rmse"]) == (["cars", "own", "(unfinished)"], [f"{score:.5g}", "-"])
    assert rows["data.batch_size"] == ["128", "7"]
    assert not rows.keys() & {"seed", "logger.csv.save_dir"}
