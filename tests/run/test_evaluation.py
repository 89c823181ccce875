"""What eval.py scores and predicts when the data is not the training's."""

import csv
import shutil

import numpy as np
import pytest
from harness import ROOT, evaluate, metrics, train
from subjects import TOY

pytestmark = pytest.mark.slow

PROGRAM = """
import numpy as np
import torch
import lockstep

class Numbers(lockstep.DataModule):
    def __init__(self, path, **kwargs):
        super().__init__(**kwargs)
        self.path = path

    def load(self):
        x = torch.tensor(np.load(self.path)).float()
        splits = zip(("train", "val", "test"), self.split(len(x), 0.1, 0.1))
        return {name: torch.utils.data.TensorDataset(x[rows, None], 2 * x[rows]) for name, rows in splits}

class Timed(lockstep.Module):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(1, 1)

    def forward(self, x, t):
        return self.net(x)[:, 0] * t

    def training_step(self, batch, batch_idx):
        return (self(batch[0], 1) - batch[1]).abs().mean()

    def evaluation_step(self, batch, stage):
        self.log(f"{stage}/loss", self.training_step(batch, 0))

class Predicting(Timed):
    def predict_step(self, batch, batch_idx):
        return self(batch[0], 1)
"""


def run(folder, model, values):
    (folder / "program.py").write_text(PROGRAM)
    np.save(folder / "x.npy", np.arange(100))
    options = f"model._target_=program.{model}", "data._target_=program.Numbers", "+data.path=x.npy", "output_dir=run"
    train(*options, "trainer.max_epochs=1", "monitor.key=val/loss", cwd=folder).succeeds()
    np.save(folder / "x.npy", values)
    evaluate("ckpt_path=run/checkpoints/best.ckpt", "output_dir=eval", cwd=folder).succeeds()
    return metrics(folder / "eval")


def test_a_users_own_data_is_predicted_whole_and_tested_on_what_was_not_trained_on(tmp_path):
    assert run(tmp_path, "Predicting", np.arange(103))["test/samples"] == 10 + 3
    rows = csv.DictReader((tmp_path / "eval/predictions.csv").read_text().splitlines())
    assert [float(row["target"]) for row in rows] == list(range(0, 206, 2))


def test_a_model_whose_forward_cannot_take_a_batch_still_gets_its_metrics(tmp_path):
    assert run(tmp_path, "Timed", np.arange(100)) == pytest.approx(metrics(tmp_path / "run"))


def test_a_checkpoint_that_does_not_list_its_samples_scores_none_of_its_edited_table(tmp_path):
    project = shutil.copytree(ROOT / "tests/data/released", tmp_path / "project")
    with (project / "houses.csv").open("a") as file:
        file.write("4;90 sqm;8,35;15 Mar 2021;50,0;B;171,4\n")
    evaluate("ckpt_path=table/checkpoints/last.ckpt", "output_dir=eval", cwd=project).succeeds()
    assert (metrics(project / "eval"), (project / "eval/predictions.csv").read_text().count("\n")) == ({}, 63)


def test_such_a_checkpoint_scores_an_edited_copy_on_the_rows_that_it_held_out_and_the_new_one(tmp_path):
    project = shutil.copytree(ROOT / "tests/data/released", tmp_path / "project")
    with shutil.copy(project / "houses.csv", project / "more.csv").open("a") as file:
        file.write("4;90 sqm;8,35;15 Mar 2021;50,0;B;171,4\n")
    command = "ckpt_path=table/checkpoints/last.ckpt"
    evaluate(command, "output_dir=same", cwd=project).succeeds()
    evaluate(command, "output_dir=more", "data.path=more.csv", cwd=project).succeeds()
    assert metrics(project / "more")["test/samples"] == metrics(project / "same")["test/samples"] + 1


LATE = """
import subjects, torch

class MakesLayers(subjects.Toy):
    def configure_model(self):
        if len(self.net) == 8:
            self.net.insert(6, torch.nn.Linear(16, 16))

class AsksTheTrainer(subjects.Toy):
    def configure_model(self):
        assert self.trainer.strategy
"""


@pytest.mark.parametrize("name", ["MakesLayers", "AsksTheTrainer"])
def test_a_model_with_configure_model_scores_as_it_did_after_training(name, tmp_path):
    (tmp_path / "late.py").write_text(LATE)
    train(*TOY, f"model._target_=late.{name}", "trainer.max_epochs=1", "output_dir=a", cwd=tmp_path).succeeds()
    evaluate("ckpt_path=a/checkpoints/best.ckpt", "trust=[subjects]", "output_dir=b", cwd=tmp_path).succeeds()
    assert metrics(tmp_path / "b") == pytest.approx(metrics(tmp_path / "a"), abs=1e-12)
