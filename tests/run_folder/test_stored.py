"""A checkpoint from a stranger is data."""

import shutil
from pathlib import Path

import pytest
import torch
from harness import ROOT, checkpoint, evaluate, metrics, train

from lockstep.run_folder import checkpoint_format

ORIGINAL = ROOT / "tests" / "data" / "format1"


def tampered(tmp_path, change):
    content = checkpoint(ORIGINAL)
    change(content["lockstep"]["config"])
    torch.save(content, tmp_path / "stranger.ckpt")
    return f"ckpt_path={tmp_path}/stranger.ckpt"


@pytest.mark.parametrize(
    "target",
    [
        "os.mkdir",
        "pathlib.Path",
        "lockstep.run_folder.folder.os.mkdir",
        "lockstep_examples.data.mnist.Path",
        "torch.nn.modules.module.torch.save",
        "lockstep_examples.models.vae.VAE.__init__.__globals__.get",
        "script.main",
    ],
)
def test_its_config_cannot_call_other_code(target, tmp_path):
    (tmp_path / "script.py").write_text("import os\nos.mkdir('harm')\ndef main(): ...\n")
    call = {"_target_": target, "_args_": [str(tmp_path / "harm")]}
    path = tampered(tmp_path, lambda config: config["model"].update(hidden=[{"deep": call}]))
    evaluate(path, cwd=tmp_path).refuses(target, "trust=")
    assert not (tmp_path / "harm").exists()


def test_its_config_cannot_read_the_environment(tmp_path):
    job = evaluate(
        tampered(tmp_path, lambda config: config["model"].update(hidden="${oc.env:PRIVATE}")), PRIVATE="plum"
    )
    assert "plum" not in job.refuses("environment").output


def test_its_config_cannot_name_the_environment_as_a_data_file(tmp_path):
    table = {"_target_": "lockstep_examples.data.table.Table", "path": "/tmp/../proc/self/environ", "target": "x"}
    evaluate(tampered(tmp_path, lambda config: config["data"].update(table))).refuses("environment")


def test_its_callbacks_loggers_and_trainer_are_not_used(tmp_path):
    call = {"_target_": "os.mkdir", "_args_": [str(tmp_path / "harm")]}

    def change(config):
        config["callbacks"]["x"] = config["logger"]["x"] = config["trainer"]["plugins"] = config["optimizer"] = call
        config["callbacks"]["pictures"]["draw"] = call

    evaluate(tampered(tmp_path, change)).succeeds()
    assert not (tmp_path / "harm").exists()


class Bomb:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.mkdir, (self.path,)


def test_pickled_code_does_not_run(tmp_path):
    evaluate(tampered(tmp_path, lambda config: config.update(x=Bomb(tmp_path / "harm")))).refuses("Python objects")
    assert not (tmp_path / "harm").exists()


def test_a_later_format_asks_for_an_upgrade(tmp_path):
    content = checkpoint(ORIGINAL)
    content["lockstep"]["format"] = checkpoint_format.FORMAT + 1
    torch.save(content, tmp_path / "later.ckpt")
    evaluate(f"ckpt_path={tmp_path}/later.ckpt").refuses("Upgrade")


@pytest.mark.parametrize(
    ("place", "whole_folder", "inside"),
    [("checkpoints", True, "."), ("checkpoints", False, "."), (".", False, "."), ("checkpoints", True, "code")],
)
def test_the_folder_that_it_came_in_is_not_the_project(place, whole_folder, inside, tmp_path):
    if whole_folder:
        shutil.copytree(ROOT / "tests" / "data" / "released" / "classifier", tmp_path, dirs_exist_ok=True)
    here, file = tmp_path / inside, tmp_path / place / "stranger.ckpt"
    for each in (here / "configs", file.parent):
        each.mkdir(parents=True, exist_ok=True)
    source = "from lockstep_examples.models.classifier import Classifier\nopen('ran', 'w')\nclass Net(Classifier): ..."
    (here / "net.py").write_text(source)
    (here / "configs" / "eval.yaml").write_text((ROOT / "configs" / "eval.yaml").read_text().replace("[]", "[net]"))
    tampered(file.parent, lambda config: config["model"].update(_target_="net.Net"))
    evaluate(f"ckpt_path={file}", cwd=here).refuses("net.Net", "trust=")
    assert not (here / "ran").exists()
    if place == ".":
        evaluate(f"ckpt_path={file}", "trust=[net]", cwd=here).succeeds()


def test_a_forks_own_class_loads_without_fuss(tmp_path):
    source = "from lockstep_examples.models.classifier import Classifier\n\nclass Mine(Classifier): ...\n"
    (tmp_path / "mine.py").write_text(source)
    train(
        "experiment=classifier", "model._target_=mine.Mine", "trainer.max_steps=3", "output_dir=run", cwd=tmp_path
    ).succeeds()
    evaluate("ckpt_path=run/checkpoints/best.ckpt", "output_dir=eval", cwd=tmp_path).succeeds()
    assert metrics(tmp_path / "eval").items() >= metrics(tmp_path / "run").items()  # it adds validation by class
