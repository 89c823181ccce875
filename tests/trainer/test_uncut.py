"""One device with one shard: Lightning's own step, with Lockstep's care for what is not finite."""

import pickle
import threading
from collections import Counter
from functools import wraps
from unittest import mock

import pytest
import pytorch_lightning as pl
import torch
from fitting import fitted, unbroken_and_resumed
from harness import assert_same, on, stock_trainer
from oracle import Net, batches
from pytorch_lightning.utilities import CombinedLoader
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanMetric

import lockstep


class Normed(Net):
    def __init__(self):
        super().__init__()
        self.net.insert(1, nn.BatchNorm1d(16))


class TakesIterator(Net):
    def training_step(self, dataloader_iter):
        return self.loss(*(part.double() for part in next(dataloader_iter)[0]))


class Tunable(Net):
    lr = 0.1


class Refilling:
    def __len__(self):
        return 3

    def __iter__(self):
        indices = []
        for start in (0, 10, 20):
            indices[:] = range(start, start + 10)
            yield indices


class Iterable:
    def __iter__(self):
        return iter(batches())


def averaging():
    return pl.callbacks.StochasticWeightAveraging(0.05, swa_epoch_start=2, annealing_epochs=1, device=None)


PROGRAMS = {
    "plain iterable": lambda: (Net(), Iterable(), []),
    "dataloader_iter": lambda: (TakesIterator(), batches(), []),
    "whole batches": lambda: (Net(), DataLoader(list(batches()), None), []),
    "weight averaging": lambda: (Normed(), batches(), [averaging()]),
    "refilled list": lambda: (Net(), DataLoader(batches().dataset, batch_sampler=Refilling()), []),
    "rate finder": lambda: (Tunable(), batches(), [pl.callbacks.LearningRateFinder(num_training_steps=20)]),
    "compiled": lambda: (torch.compile(Net(), backend="eager"), batches(), []),
}


@pytest.mark.parametrize(
    ("layout", "name"), [*(("dp1", name) for name in PROGRAMS), *(("dp2", name) for name in list(PROGRAMS)[-3:])]
)
def test_a_program_of_lightnings_trains_to_the_same_weights(layout, name, tmp_path):
    def run(make_trainer):
        model, data, callbacks = PROGRAMS[name]()
        trainer = make_trainer(max_epochs=3, limit_val_batches=0, callbacks=callbacks, default_root_dir=tmp_path)
        trainer.fit(model, data)
        return model.state_dict(), trainer.global_step

    assert_same(on(layout, run)[0], run(stock_trainer))


@pytest.mark.parametrize("layout", ["dp1", "dp2"])
def test_a_fitted_trainer_shows_the_users_loaders_pickles_and_leaves_no_thread(layout):
    loader, before = batches(), set(threading.enumerate())
    combined = CombinedLoader(loader)
    [trainer] = on(layout, lambda make: make(limit_val_batches=0))
    trainer.fit(Net(), combined)
    assert trainer.train_dataloader is combined.flattened[0] is loader
    assert pickle.loads(pickle.dumps(trainer)).global_step == 10
    assert not [thread for thread in set(threading.enumerate()) - before if thread.name == "watchdog"]


def test_mocks_wrapped_hooks_and_an_optimizers_own_zero_grad_are_called():
    calls = Counter()

    class Counting(torch.optim.SGD):
        def zero_grad(self, set_to_none=True):
            calls["zero_grad"] += 1
            super().zero_grad(set_to_none)

    class Model(Net):
        @wraps(pl.LightningModule.on_after_backward)
        def on_after_backward(self):
            calls["wrapped"] += 1

        def configure_optimizers(self):
            return Counting(self.parameters(), 0.1)

    model = Model()
    model.on_train_batch_end = mock.Mock()
    on("dp1", lambda make: make(limit_val_batches=0).fit(model, batches()))
    assert (calls, model.on_train_batch_end.call_count) == ({"zero_grad": 10, "wrapped": 10}, 10)


@pytest.mark.parametrize(
    ("options", "words"), [({"prog_bar": True}, "different arguments"), ({"reduce_fx": "median"}, "min,max,mean,sum")]
)
def test_self_log_has_lightnings_checks(options, words):
    class Model(Net):
        def evaluation_step(self, batch, stage):
            self.log("value", 1.0)
            self.log("value", 2.0, **options)

    with pytest.raises(MisconfigurationException, match=words):
        on("dp1", lambda make: make().validate(Model(), batches()))


def test_an_iterable_that_cannot_be_cut_resumes_by_skipping_and_says_so_once(tmp_path, capsys):
    class Shuffled:
        def __iter__(self):
            return iter((torch.randperm(9) + torch.rand(9)).split(3))

    [(unbroken, resumed)] = on("dp1", lambda make: unbroken_and_resumed(make, Shuffled, tmp_path))
    assert resumed == [unbroken] * 7
    assert capsys.readouterr().err.count("exact only if it gives the same batches") == 1


def test_a_stateful_iterable_without_a_length_loses_no_batch_to_prefetching(tmp_path):
    class Stateful:
        at = 0

        def __iter__(self):
            while self.at < 4:
                self.at += 1
                yield torch.tensor([self.at])
            self.at = 0

        def state_dict(self):
            return {"at": self.at}

        def load_state_dict(self, state):
            self.at = state["at"]

    [(unbroken, resumed)] = on("dp1", lambda make: unbroken_and_resumed(make, Stateful, tmp_path))
    assert resumed == [unbroken] * 9
    assert unbroken == fitted(stock_trainer, Stateful())


class Poisoned(pl.LightningModule):
    """A target of 77 makes the loss or only its gradient not finite."""

    def __init__(self, kind="loss", manual=False, fused=False):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Linear(3, 1))
        self.kind, self.fused, self.automatic_optimization = kind, fused, not manual
        self.mean, self.losses, self.rows = MeanMetric().set_dtype(torch.float64), [], 0

    def training_step(self, batch, batch_idx):
        loss = (self.net(batch[0]) - batch[1]).square().mean()
        clean = (batch[1] != 77).all().double()
        loss = loss / clean if self.kind == "loss" else loss + (loss - loss.detach() + clean).sqrt()
        self.log("loss", loss, on_epoch=True, prog_bar=True)
        self.losses.append(loss.detach())
        self.rows += len(batch[0])
        if not self.fused:
            self.mean.update(batch[1].mean())
        if not self.automatic_optimization:
            self.optimizers().zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()
        return loss

    def on_before_optimizer_step(self, optimizer):
        if self.trainer.accumulate_grad_batches > 1:
            self.log("slope", self.net[0].weight.grad.norm())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01, fused=self.fused)


def rows(*numbers):
    """Batches of four, of which number 2 is poisoned."""
    x = torch.randn(40, 4, generator=torch.Generator().manual_seed(0))
    y = x[:, :1].index_fill(0, torch.tensor([9]), 77)
    return DataLoader(TensorDataset(x, y), batch_sampler=[list(range(4 * at, 4 * at + 4)) for at in numbers])


@pytest.mark.parametrize("kind", ["loss", "gradient"])
@pytest.mark.parametrize("options", [{}, {"manual": True}, {"fused": True}])
def test_a_bad_batch_stops_the_run_with_the_weights_of_the_batch_before_and_no_checkpoint(kind, options, tmp_path):
    model, good = Poisoned(kind, **options), Poisoned(kind, **options)
    saver = pl.callbacks.ModelCheckpoint(tmp_path, every_n_train_steps=5)
    with pytest.raises(lockstep.UsageError, match=rf"{kind} is not finite at step 2 .* samples 8, 9, 10, 11\."):
        on("dp1", lambda make: make(callbacks=[saver], enable_checkpointing=True).fit(model, rows(*range(9))))
    stock_trainer(max_epochs=1).fit(good, rows(0, 1))
    assert_same(dict(model.named_parameters()), dict(good.named_parameters()), 0)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kind", ["loss", "gradient"])
@pytest.mark.parametrize(("manual", "accumulate"), [(False, 1), (True, 1), (False, 4)])
def test_a_skipped_batch_leaves_no_trace(kind, manual, accumulate):
    def fit(make_trainer, data):
        model = Poisoned(kind, manual)
        trainer = make_trainer(strategy_options={"nonfinite": "skip"}, accumulate_grad_batches=accumulate)
        trainer.fit(model, data)
        logged = trainer.callback_metrics["loss_epoch"], trainer.callback_metrics.get("slope")
        return model.state_dict(), logged, model.mean.compute(), model.losses, model.rows

    assert_same(on("dp1", lambda make: fit(make, rows(0, 1, 3, 2)))[0], fit(stock_trainer, rows(0, 1, 3)))


def test_the_rate_finder_works_when_a_rank_has_no_rows(tmp_path):
    def run(make_trainer):
        finder = pl.callbacks.LearningRateFinder(num_training_steps=20)
        trainer = make_trainer(max_epochs=4, limit_val_batches=0, callbacks=[finder], default_root_dir=tmp_path)
        trainer.fit(model := Tunable(), batches())
        return finder.optimal_lr.results["loss"], model.state_dict()

    assert_same(on("ddp3", run), [run(stock_trainer)] * 3)
