"""A run folder can be moved, and no run writes into another's."""

import shutil

import pytest
import yaml
from harness import ROOT, assert_same_run, checkpoint, evaluate, metrics, train
from subjects import TOY

from lockstep.config import command_line, settings
from lockstep.run_folder import folder

RELEASED = ROOT / "tests" / "data" / "released"
WRITER = """
from pathlib import Path
import subjects

class Model(subjects.Toy):
    def __init__(self, out):
        super().__init__()
        self.out = Path(out)

    def on_test_end(self):
        self.out.write_text(self.trainer.default_root_dir)
"""
WRITING = (*TOY[1:], "model._target_=writer.Model", "+model.out=${hydra:runtime.output_dir}/note")


def contents(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}


def as_experiment(run, project, **changes):
    config = yaml.safe_load((run / "config.yaml").read_text()) | changes
    (project / "configs" / "experiment").mkdir(parents=True)
    defaults = [{"override /model": None}, {"override /data": None}, {"override /callbacks": "none"}]
    text = yaml.safe_dump({"defaults": defaults} | config)
    (project / "configs" / "experiment" / "again.yaml").write_text(f"# @package _global_\n{text}")


@pytest.mark.slow
def test_a_moved_run_resumes_and_is_evaluated_and_copied_without_a_write_to_its_folder(tmp_path):
    (tmp_path / "writer.py").write_text(WRITER)
    train(*WRITING, "output_dir=first", cwd=tmp_path, FAULT="SIGTERM train 5 0").wait()
    moved = (tmp_path / "first").rename(tmp_path / "moved")
    train(*WRITING, f"output_dir={moved}", "resume=true", cwd=tmp_path).succeeds()
    assert not (tmp_path / "first").exists()
    assert str(tmp_path) not in str(checkpoint(moved)["lockstep"]["config"])

    before = contents(moved)
    as_experiment(moved, tmp_path)
    train("experiment=again", "output_dir=copy", cwd=tmp_path).succeeds()
    evaluate("ckpt_path=moved/checkpoints/best.ckpt", "trust=[subjects]", "output_dir=eval", cwd=tmp_path).succeeds()
    assert contents(moved) == before
    assert [(tmp_path / name / "note").read_text() for name in ("copy", "eval")] == ["copy", "eval"]
    assert_same_run(moved, tmp_path / "copy")


def test_a_released_config_serves_as_an_experiment_without_a_write_to_its_run(tmp_path):
    old = shutil.copytree(RELEASED / "classifier", tmp_path / "classifier")
    before = contents(old)
    as_experiment(old, tmp_path, search={"study": "study.log", "trial": 0, "pruner": None})
    train("experiment=again", "output_dir=new", cwd=tmp_path).succeeds()
    assert contents(old) == before
    assert {"metrics.csv", "curves.png", "val_samples.png"} <= {file.name for file in (tmp_path / "new").iterdir()}
    assert {key: metrics(tmp_path / "new")[key] for key in metrics(old)} == pytest.approx(metrics(old))


def test_a_path_into_another_run_is_refused(tmp_path):
    old = shutil.copytree(RELEASED / "classifier", tmp_path / "classifier")
    before = contents(old)
    as_experiment(old, tmp_path, output_dir="edited")
    train("experiment=again", cwd=tmp_path).refuses("=classifier would write into", "${output_dir}")
    assert contents(old) == before


def test_a_released_config_is_read_without_its_folder_and_a_name_that_equals_it_stays():
    config = folder.read_config(RELEASED / "classifier")
    assert config["logger"]["csv"]["save_dir"] == config["callbacks"]["pictures"]["dirpath"] == "${output_dir}"
    assert config["name"] == "classifier"


def test_only_values_that_are_made_from_the_folder_are_stored_as_such():
    given = ["experiment=language_model", "output_dir=once", "callbacks.sample.prompt=once"]
    sample = settings.stored_form(settings.resolve(command_line.parse("train", given).compose()))["callbacks"]["sample"]
    assert (sample["dirpath"], sample["prompt"]) == ("${output_dir}", "once")


def test_a_default_folder_is_not_made_inside_a_run_of_the_same_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "outputs/vae").mkdir(parents=True)
    assert str(folder.new("vae").parent) == "outputs/vae"
    (tmp_path / "outputs/vae/config.yaml").touch()
    assert str(folder.new("vae").parent) == "outputs/vae-runs"
