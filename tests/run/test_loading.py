"""lockstep.load gives the model that eval.py runs, from the checkpoint alone."""

import shutil
import sys
from pathlib import Path

import pytest
import torch
from harness import ROOT, Job, assert_same, checkpoint, train

import lockstep
from lockstep.run.loading import load, load_data

RELEASED = ROOT / "tests" / "data" / "released"
PROJECTED = """
import torch, lockstep

class Data(lockstep.DataModule):
    def __init__(self, path, **kwargs):
        super().__init__(**kwargs)
        self.path, self.scale = path, 1.0

    def load(self):
        self.scale = float(open(self.path).read())
        return {name: lockstep.TensorRows(torch.eye(3)) for name in ("train", "val")}

    def model_args(self):
        return {"scale": self.scale, "classes": ["${not.a.key}"]}

class Model(lockstep.Module):
    def __init__(self, scale, classes):
        super().__init__()
        self.classes, self.layer = classes, torch.nn.Linear(3, 1)
        self.register_buffer("projection", scale * torch.rand(3, 3), persistent=False)

    def forward(self, x):
        return self.layer(x @ self.projection)

    def training_step(self, batch, batch_idx):
        return self(batch[0]).square().mean()

    def evaluation_step(self, batch, stage):
        self.log("val/psnr", self(batch[0]).mean())
"""
UNIFIED = """
import lightning as L, torch

class Data(L.LightningDataModule): ...

class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.tensor(0.0))
"""


@pytest.fixture(autouse=True)
def _own_search_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))  # `load` adds the project's folder


def released(run):
    return RELEASED / run / "checkpoints" / "last.ckpt"


@pytest.mark.parametrize("run", ["classifier", "cars", "table", "own"])
def test_a_released_checkpoint_gives_the_released_predictions(run, monkeypatch):
    monkeypatch.chdir(RELEASED)
    model, data = load(released(run)), load_data(released(run))
    data.setup("predict")
    assert not any(part.training for part in model.modules())
    expected = torch.load(RELEASED / f"{run}.expected.pt")["predictions"]
    batches = ([each.double() if each.is_floating_point() else each for each in b] for b in data.predict_dataloader())
    predictions = torch.cat([model.predict_step(batch, 0) for batch in batches])
    assert predictions[: len(expected)].tolist() == pytest.approx(expected, rel=1e-9)


def test_a_released_table_model_loads_once_its_file_is_gone(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    model, content = load(released("table")), checkpoint(RELEASED / "table")
    assert_same(model.state_dict(), content["state_dict"], 0)
    assert model.target_mean == content["Table"]["target"]["mean"]
    assert "cannot be read" in capfd.readouterr().err


def test_a_model_needs_no_data_gets_its_random_constants_and_leaves_the_callers_generator(tmp_path, monkeypatch):
    (tmp_path / "projected.py").write_text(PROJECTED)
    (tmp_path / "scale").write_text("7")
    options = ("model._target_=projected.Model", "data._target_=projected.Data", "+data.path=scale", "seed=5")
    train(*options, "trainer.max_epochs=1", "callbacks=none", "output_dir=run", cwd=tmp_path).succeeds()
    (tmp_path / "scale").unlink()
    monkeypatch.chdir(tmp_path)
    before = torch.get_rng_state()
    model = load("run/checkpoints/best.ckpt")
    assert torch.equal(torch.get_rng_state(), before)
    assert model.classes == ["${not.a.key}"]
    logged = checkpoint(tmp_path / "run")["callbacks"]["Checkpoints"]["last"]["val/psnr"]
    assert model(torch.eye(3)).mean().item() == pytest.approx(logged, abs=1e-6)

    content = checkpoint(tmp_path / "run")
    del content["lockstep"]["model_args"]  # as in release 0.1.0, where a guess would be scale=1
    torch.save(content, "old.ckpt")
    with pytest.raises(lockstep.UsageError, match="takes arguments from its data"):
        load("old.ckpt")


def load_unified(arguments):
    Path("unified.py").write_text(UNIFIED)
    content = checkpoint(RELEASED / "classifier") | {"state_dict": {"scale": torch.tensor(3.0)}}
    content["lockstep"]["config"]["model"] = {"_target_": "unified.Model"}
    content["lockstep"]["config"]["data"] = {"_target_": "unified.Data"}
    content["lockstep"]["model_args"] = {}
    torch.save(content, "unified.ckpt")
    return int(load("unified.ckpt").scale)


def test_a_model_in_the_other_spelling_of_lightning_loads_too():
    job = Job(load_unified).wait()
    assert job.status == 3, job.output


def test_a_class_from_elsewhere_needs_trust(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(RELEASED)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(lockstep.UsageError, match=r"own_model\.Net.*trust"):
        load(released("own"))
    assert type(load(released("own"), trust=["own_model"])).__name__ == "Net"


@pytest.mark.parametrize(
    ("part", "words"), [("model", "os.mkdir"), ("data", "os.mkdir"), ("model_args", "os.mkdir"), ("seed", "damaged")]
)
def test_a_strangers_checkpoint_calls_no_other_code(part, words, tmp_path):
    content, call = checkpoint(RELEASED / "classifier"), {"_target_": "os.mkdir", "_args_": [str(tmp_path / "harm")]}
    (content["lockstep"] if part == "model_args" else content["lockstep"]["config"])[part] = call
    torch.save(content, tmp_path / "stranger.ckpt")
    with pytest.raises(lockstep.UsageError, match=words):
        load(tmp_path / "stranger.ckpt")
    assert not (tmp_path / "harm").exists()


def test_a_file_that_is_missing_or_cut_short_is_named(tmp_path):
    path = shutil.copy(released("classifier"), tmp_path / "model.ckpt")
    path.write_bytes(path.read_bytes()[:9000])
    for each, words in ((path, "cut short"), (tmp_path / "none", "no checkpoint file"), (tmp_path, "Cannot read")):
        with pytest.raises(lockstep.UsageError, match=words):
            load(each)
