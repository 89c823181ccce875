"""The check must be able to fail, and to tell the causes apart."""

import signal
import sys

import cloudpickle
import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from harness import until, verify
from programs import sentences
from subjects import Points
from torch import nn
from torch.utils.data import DataLoader

import lockstep

FLAWED = """
import pathlib, time, numpy as np, pytorch_lightning as pl, torch
from torch import nn

class Flawed(pl.LightningModule):
    def __init__(self, flaw):
        super().__init__()
        self.net, self.flaw = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2)), flaw
        self.seen = []

    def factor(self, flaw):
        return self.trainer.num_devices if self.flaw == flaw else 1

    def training_step(self, batch, batch_idx):
        errors = (self.net(batch[0]) - batch[1][:, None]).square()
        if self.factor("raises") == 3:
            raise ValueError("three devices")
        if self.factor("waits") > 1:
            with open("layouts", "a") as file:
                print(self.trainer.num_devices, file=file)
            while not pathlib.Path("signalled").exists():
                time.sleep(0.02)
        if self.flaw == "unseeded":
            return errors.mean() * np.random.default_rng().random()
        self.log("rmse", errors.mean().sqrt() * self.factor("log"), on_epoch=True)
        self.log("seconds", time.time() % 1)
        return errors.float().mean() if self.flaw == "float32" else errors.mean() * self.factor("loss")

    def validation_step(self, batch, batch_idx):
        self.seen.append(batch[1].std() * self.factor("list"))
        return batch[1] * self.factor("output")

    def on_validation_epoch_end(self):
        self.seen.clear()

    def predict_step(self, batch, batch_idx):
        return batch[1] * self.factor("prediction")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)
"""
# What differs first, and the cause.
FLAWS = {
    "loss": ("the tensor net.0.weight", "the number of devices"),
    "norm": ("the tensor net.0.weight", "sync_batchnorm=false"),
    "unseeded": ("step ", "a generator without a seed"),
    "raises": ("the run fails", "an error under this layout"),
    "list": ("self.seen", "the number of devices"),
    "log": ("the logged value rmse", "the number of devices"),
    "output": ("the outputs of validation_step", "the number of devices"),
    "prediction": ("the outputs of predict_step", "the number of devices"),
}


def start_check(flaw, folder, *options):
    (folder / "flawed.py").write_text(FLAWED)
    model = ("model._target_=flawed.Flawed", f"+model.flaw={flaw}")
    return verify(*model, "data._target_=subjects.Lines", "+data.train=60", "data.batch_size=16", *options, cwd=folder)


def check(flaw, folder, *options):
    return start_check(flaw, folder, *options).wait()


@pytest.mark.parametrize(
    "flaw", [pytest.param(flaw, marks=[pytest.mark.slow] * (at % 4 > 0)) for at, flaw in enumerate(FLAWS)]
)
def test_a_flaw_is_caught_and_its_cause_named(flaw, tmp_path):
    job = check(flaw, tmp_path, f"trainer.sync_batchnorm={flaw != 'norm'}")
    assert job.status == 1, job.output
    first, cause = job.output.partition("MISMATCH")[2].split("Likely cause")
    assert FLAWS[flaw][0] in first
    assert FLAWS[flaw][1] in cause


@pytest.mark.parametrize(
    ("flaw", "option"),
    [
        ("float32", "seed=0"),
        pytest.param("none", "data.shards=3", marks=pytest.mark.slow),
    ],
)
def test_what_is_right_passes_though_it_logs_the_time(flaw, option, tmp_path):
    job = check(flaw, tmp_path, option)
    assert job.status == 0, job.output


@pytest.mark.parametrize("number", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.slow)])
def test_a_stop_signal_ends_the_check_and_not_only_one_layout(number, tmp_path):
    job = start_check("waits", tmp_path)
    until((tmp_path / "layouts").exists)
    job.signal_all(number)
    (tmp_path / "signalled").touch()
    assert job.wait().leaves_nothing().status == 128 + number, job.output
    assert len(set((tmp_path / "layouts").read_text().splitlines())) == 1
    assert "MISMATCH" not in job.output and "Traceback" not in job.output


@pytest.mark.slow
def test_a_resnet_on_tiny_pictures_and_a_hugging_face_model_pass():
    class ResNet(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torchvision.models.resnet.ResNet(torchvision.models.resnet.BasicBlock, [1] * 4, 3)

        def training_step(self, batch, batch_idx):
            return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.001)

    class Gpt(ResNet):
        def __init__(self):
            pl.LightningModule.__init__(self)
            rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
            self.net = transformers.GPT2LMHeadModel(
                transformers.GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=2, **rates)
            )

        def training_step(self, tokens, batch_idx):
            return self.net(tokens, labels=tokens.masked_fill(tokens == 0, -100)).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.001)

    import torchvision
    import transformers

    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    pictures = DataLoader([(torch.rand(3, 32, 32), at % 3) for at in range(24)], 8)
    assert lockstep.verify(ResNet, pictures, max_epochs=1, accelerator="mps").ok
    assert lockstep.verify(Gpt, sentences()).coarse


@pytest.mark.slow
def test_the_function_returns_a_report_or_raises_it():
    class Summing(pl.LightningModule):
        def __init__(self, by_devices):
            super().__init__()
            self.layer, self.by_devices = nn.Linear(4, 1), by_devices

        def training_step(self, batch, batch_idx):
            return self.layer(batch[0]).square().sum() / (self.trainer.num_devices if self.by_devices else 1)

        def validation_step(self, batch, batch_idx):
            self.log("mean", self.layer(batch[0]).mean())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    loader = DataLoader(Points(50, 0), 16, shuffle=True)
    torch.ones(500, 500).mm(torch.ones(500, 500))  # a process that has used its threads
    report = lockstep.verify(Summing(False), loader, loader)
    assert np.max([found["weights"] for found in report.differences.values()]) < 1e-12
    assert "mean" in report.differences["ddp on 3"]
    with pytest.raises(AssertionError, match="the number of devices"):
        lockstep.verify(lambda: Summing(True), loader, callbacks=[pl.Callback()], logger=False)


@pytest.mark.slow
def test_a_bias_before_batch_norm_is_no_difference_and_a_tiny_real_one_in_its_layer_is():
    class Normed(pl.LightningModule):
        def __init__(self, flaw):
            super().__init__()
            self.net = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 1, 1))
            self.flaw = flaw

        def training_step(self, pictures, batch_idx):
            bias = self.net[0].bias.sum()
            only_in_the_gradient = self.flaw * self.trainer.num_devices * (bias - bias.detach())
            return 100 * (self.net(pictures) - pictures.flip(2)).square().mean() + only_in_the_gradient

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    loader = DataLoader(list(torch.rand(24, 1, 32, 32)), 8)
    assert lockstep.verify(Normed(0), loader, max_epochs=1).ok
    with pytest.raises(AssertionError, match=r"the tensor net\.0\.bias"):
        lockstep.verify(Normed(1e-8), loader, max_epochs=1)
