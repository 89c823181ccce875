"""The commands with `import lightning as L`. Each needs a process that has not yet chosen a spelling."""

import subprocess
import sys

import pytest
from harness import ROOT, metrics

pytestmark = pytest.mark.slow

MODEL = """
from lockstep import DataModule  # first, so that the order of imports would choose the other spelling
import lightning as L
import torch

class Line(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch, batch_idx):
        return (self.layer(batch) - 2 * batch).square().mean()

    def validation_step(self, batch, batch_idx):
        self.log("val/psnr", -self.training_step(batch, batch_idx))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)

class Rows(DataModule):
    def load(self):
        return dict.fromkeys(("train", "val"), torch.linspace(-1, 1, 9)[:, None])
"""


def test_training_and_evaluation_follow_the_spelling_of_the_models_class(tmp_path):
    pytest.importorskip("lightning")
    (tmp_path / "mine.py").write_text(MODEL)

    def run(script, *arguments):
        done = subprocess.run([sys.executable, ROOT / script, *arguments], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    shipped = ("callbacks=[default,early_stopping]", "logger=tensorboard")  # whose targets name pytorch_lightning
    mine = ("model._target_=mine.Line", "data._target_=mine.Rows", "trainer.max_epochs=10")
    run("train.py", *mine, *shipped, "trainer.gpus=2", "output_dir=a")
    run("eval.py", "ckpt_path=a/checkpoints/best.ckpt", "output_dir=b")
    assert metrics(tmp_path / "b") == pytest.approx(metrics(tmp_path / "a"), abs=1e-6)
    assert metrics(tmp_path / "a")["val/psnr"] > -1e-3
