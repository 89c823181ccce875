"""The check must be able to fail, and to tell the causes apart."""

import sys

import cloudpickle
import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from harness import verify
from subjects import Points
from torch import nn
from torch.utils.data import DataLoader

import lockstep

FLAWED = """
import numpy as np, pytorch_lightning as pl, torch
from torch import nn

class Flawed(pl.LightningModule):
    def __init__(self, flaw):
        super().__init__()
        middle = {"dropout": nn.Dropout(), "norm": nn.BatchNorm1d(8)}.get(flaw.split("+")[0], nn.Tanh())
        self.net, self.flaw = nn.Sequential(nn.Linear(4, 8), middle, nn.Linear(8, 2)), flaw
        self.average, self.calls, self.rng = 0.0, 0, np.random.default_rng(0 if flaw == "seeded" else None)

    def training_step(self, batch, batch_idx):
        output = self.net(batch[0])
        errors = (output - batch[1][:, None]).square()
        if self.flaw.endswith("sum"):
            return errors.sum()
        if self.flaw == "mask":
            return (errors * (batch[0][:, :2] > -0.5)).sum() / (batch[0][:, :2] > -0.5).sum().clamp(min=1)
        if self.flaw == "contrastive":
            return nn.functional.cross_entropy(output @ output.T, torch.arange(len(output)))
        if self.flaw == "average":
            self.average = 0.5 * self.average + errors.mean().item()
            return errors.mean() / (1 + self.average)
        if self.flaw == "counter":
            self.calls += 1
            return errors.mean() / self.calls
        if self.flaw in ("unseeded", "seeded"):
            return errors.mean() * self.rng.random()
        if self.flaw == "hidden":
            return errors.mean() * np.random.default_rng().random()
        if self.flaw == "noise":
            return (errors * torch.rand_like(errors)).mean()
        if self.flaw == "rmse":
            self.log("rmse", errors.mean().sqrt(), on_epoch=True)
        return errors.mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)
"""
CAUSES = {
    "sum": "lockstep.summed(loss)",
    "dropout+sum": "lockstep.summed(loss)",
    "mask": "lockstep.mean_over(loss, count)",
    "contrastive": "couples samples",
    "average": "plain attribute between steps (self.average)",
    "counter": "plain attribute between steps (self.calls)",
    "unseeded": "private random generator (self.rng)",
    "seeded": "private random generator (self.rng)",
    "hidden": "private random generator, since",
    "dropout": "dropout with unpinned shards",
    "norm": "BatchNorm with unpinned shards",
    "noise": "random numbers drawn in the step",
    "rmse": "a logged value that is not a mean",
}


def check(flaw, folder, *options):
    (folder / "flawed.py").write_text(FLAWED)
    model = ("model._target_=flawed.Flawed", f"+model.flaw={flaw}")
    return verify(
        *model, "data._target_=subjects.Lines", "+data.train=60", "data.batch_size=16", *options, cwd=folder
    ).wait()


@pytest.mark.parametrize("flaw", CAUSES)
def test_a_flaw_is_caught_and_its_cause_named(flaw, tmp_path):
    job = check(flaw, tmp_path)
    assert job.status == 1, job.output
    first, cause = job.output.splitlines()[-2:]
    assert CAUSES[flaw] in cause
    assert ("the logged value rmse" if flaw == "rmse" else "step ") in first
    assert flaw in ("rmse", "counter", "average") or "the tensor net.0.weight" in first


@pytest.mark.parametrize("flaw", ["dropout", "norm", "noise", "contrastive"])
def test_pinned_shards_mend_what_depends_on_the_cut(flaw, tmp_path):
    job = check(flaw, tmp_path, "data.shards=3")
    assert job.status == 0, job.output


@pytest.mark.slow
def test_the_function_returns_a_report_or_raises_it():
    class Summing(pl.LightningModule):
        def __init__(self, declare):
            super().__init__()
            self.layer, self.declare = nn.Linear(4, 1), declare

        def training_step(self, batch, batch_idx):
            return self.declare(self.layer(batch[0]).square().sum())

        def validation_step(self, batch, batch_idx):
            self.log("mean", self.layer(batch[0]).mean())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    loader = DataLoader(Points(50, 0), 16, shuffle=True)
    torch.ones(500, 500).mm(torch.ones(500, 500))  # a process that has used its threads
    report = lockstep.verify(Summing(lockstep.summed), loader, loader)
    assert np.max([found["weights"] for found in report.differences.values()]) < 1e-12
    assert "mean" in report.differences["ddp on 3"]
    with pytest.raises(AssertionError, match="sum over the batch"):
        lockstep.verify(lambda: Summing(lambda loss: loss), loader, callbacks=[pl.Callback()], logger=False)
