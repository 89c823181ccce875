"""The optimizers and schedulers that a config gives a lockstep.Module."""

import math

import pytest
import torch
from harness import stock_trainer
from torch import nn
from torch.utils.data import DataLoader

import lockstep
from lockstep.callbacks.schedules import CheckSchedules
from lockstep.config import build, command_line, settings

BATCHES, EPOCHS, PEAK = 5, 4, 0.1
HUGGING_FACE = ("+scheduler._target_=transformers.get_cosine_schedule_with_warmup", "+scheduler._partial_=true")


class One(lockstep.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.rates = nn.Linear(1, 1), nn.Linear(1, 1), []

    def train_dataloader(self):
        return DataLoader(torch.ones(BATCHES, 1).double())

    def training_step(self, batch, batch_idx):
        self.rates.append(self.trainer.optimizers[0].param_groups[0]["lr"])
        return self.first(batch).sum()


class Two(One):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def configure_optimizers(self):
        return self.optimizers_for(first=self.first, second=self.second.parameters())

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            optimizer.step()


@pytest.fixture
def fit(monkeypatch):
    monkeypatch.setattr("lockstep.messages._said", set())

    def run(kind, *overrides):
        monkeypatch.setattr(lockstep, "_subject", kind, raising=False)
        given = ["model._target_=lockstep._subject", "scheduler=none", f"optimizer.lr={PEAK}", *overrides]
        model = build.model(settings.resolve(command_line.parse("train", given).compose()), {})
        stock_trainer(max_epochs=EPOCHS, callbacks=[CheckSchedules()]).fit(model)
        return model

    return run


def cosine(length):
    return [PEAK * (1 + math.cos(math.pi * at / length)) / 2 for at in range(length)]


def each_epoch(rates):
    return [rate for rate in rates for _ in range(BATCHES)]


LINEAR = (
    "+scheduler._target_=torch.optim.lr_scheduler.LinearLR",
    "+scheduler._partial_=true",
    "+scheduler.start_factor=0.5",
    "+scheduler.total_iters=2",
)


@pytest.mark.parametrize(
    ("overrides", "interval", "rates"),
    [
        (["scheduler=warmup_cosine", "scheduler.warmup=4"], "step", [0.025, 0.05, 0.075, 0.1, *cosine(16)]),
        (["scheduler=warmup_cosine", "scheduler.warmup=0.1"], "step", [0.05, 0.1, *cosine(18)]),
        (["scheduler=cosine"], "step", cosine(20)),
        (["scheduler=cosine", "scheduler.interval=epoch"], "epoch", each_epoch(cosine(4))),
        (LINEAR, "epoch", each_epoch([0.05, 0.075, 0.1, 0.1])),
        ([*LINEAR, "scheduler.interval=step"], "step", [0.05, 0.075, *[0.1] * 18]),
        ([*HUGGING_FACE, "+scheduler.num_warmup_steps=2"], "step", [0, 0.05, *cosine(18)]),
    ],
)
def test_a_scheduler_steps_at_the_interval_that_is_printed(overrides, interval, rates, fit, capsys):
    assert fit(One, *overrides).rates == pytest.approx(rates)
    said = capsys.readouterr().err
    assert f"sets the learning rate after each {interval}" in said
    assert "Warning" not in said


def test_a_rate_that_stays_at_zero_gets_a_warning(fit, capsys):
    fit(One, *HUGGING_FACE, "+scheduler.num_warmup_steps=2", "scheduler.interval=epoch")
    assert "learning rate has been 0" in capsys.readouterr().err


def test_each_part_has_its_own_settings_on_top_of_the_shared_ones(fit):
    model = fit(Two, "optimizer.weight_decay=0.3", "optimizer.parts.second.lr=0.5")
    groups = [optimizer.param_groups[0] for optimizer in model.trainer.optimizers]
    assert [(group["lr"], group["weight_decay"]) for group in groups] == [(PEAK, 0.3), (0.5, 0.3)]
    assert groups[0]["params"][0] is model.first.weight
    assert groups[1]["params"][0] is model.second.weight


def test_a_part_may_have_another_optimizer_and_peaks_at_its_own_rate(fit, capsys):
    model = fit(Two, "+optimizer@optimizer.parts.second=sgd", "scheduler=onecycle")
    found = [(type(each).__name__, each.param_groups[0]["max_lr"]) for each in model.trainer.optimizers]
    assert found == [("AdamW", PEAK), ("SGD", 0.01)]
    assert "has not stepped its scheduler" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("kind", "overrides", "message"),
    [
        (Two, ["optimizer.parts.third.lr=1"], "Its parts are first, second"),
        (One, ["optimizer.parts.first.lr=1"], "does not call optimizers_for"),
        (Two, ["optimizer.parts.first.lr=-1"], "optimizer.parts.first are not valid"),
        (One, ["scheduler=cosine", "scheduler.interval=batch"], "step or epoch"),
    ],
)
def test_settings_that_cannot_take_effect_are_refused(kind, overrides, message, fit):
    with pytest.raises(lockstep.UsageError, match=message):
        fit(kind, *overrides)
