"""Lockstep against a plain PyTorch loop and NumPy."""

import numpy as np
import pytest
import torch
from harness import assert_same, on
from oracle import Net, batches, fit, plain_loop
from pytorch_lightning.plugins import MixedPrecision
from subjects import Lines, Toy
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanSquaredError

import lockstep


@pytest.mark.parametrize("precision", ["32-true", "64-true", "bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_one_device_is_a_plain_loop(precision, accumulate):
    assert_same(on("dp1", fit(precision, accumulate))[0], plain_loop(precision, accumulate), 0)


@pytest.mark.parametrize("layout", ["dp2", "dp3", "ddp2", "ddp3"])
def test_accumulation_and_clipping_match_a_plain_loop_on_every_layout(layout):
    for weights in on(layout, fit("64-true", 3)):
        assert_same(weights, plain_loop("64-true", 3), 1e-12)


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("layout", ["dp2", "ddp2"])
def test_mixed_precision_matches_a_plain_loop_over_the_same_shards(layout, precision):
    assert_same(on(layout, fit(precision, 2))[0], plain_loop(precision, 2, shards=2), 1e-6)


def test_fp16_overflows_are_skipped_by_the_scaler_and_do_not_stop_the_run():
    def run(make_trainer):
        model, scaler = Net(), torch.amp.GradScaler("cpu", init_scale=2.0**20)
        start = model.net[0].weight.clone()
        plugin = MixedPrecision("16-mixed", "cpu", scaler)
        make_trainer(precision=None, plugins=[plugin], max_epochs=4).fit(model, batches())
        return scaler.get_scale(), (model.net[0].weight - start).abs().max().item()

    (scale, moved), other = on("ddp2", run)
    assert (scale, moved) == other
    assert scale < 2.0**20
    assert 0 < moved < 10


class Branching(Net):
    """Only the samples with a large first value use `extra`, and nothing uses `idle`."""

    def __init__(self):
        super().__init__()
        self.extra, self.idle = torch.nn.Linear(4, 1), torch.nn.Linear(4, 1)

    def loss(self, x, y):
        rare = x[:, 0] > 1
        return super().loss(x, y) + (self.extra(x[rare]).square().sum() / len(x) if rare.any() else 0)


@pytest.mark.parametrize("layout", ["dp3", "ddp3"])
def test_a_parameter_unused_on_some_ranks_or_steps_needs_no_flag(layout):
    expected = plain_loop("64-true", 2, make=Branching)
    assert_same(on(layout, fit("64-true", 2, make=Branching))[-1], expected, 1e-12)
    assert_same(expected["idle.weight"], Branching().idle.weight.detach().double(), 0)


class Identity(lockstep.Module):
    def __init__(self):
        super().__init__()
        self.rmse = MeanSquaredError(squared=False)

    def evaluation_step(self, batch, stage):
        self.rmse.update(*batch)
        self.log_dict({"rmse": self.rmse, "mae": (batch[0] - batch[1]).abs().mean()})
        self.log("positive", (batch[0] > 0).sum(), reduce_fx="sum")
        self.log("largest", batch[0].max(), reduce_fx="max")


@pytest.mark.parametrize("layout", ["dp1", "dp3", "ddp2", "ddp3"])
def test_metrics_match_numpy_over_101_rows_with_an_outlier_first(layout):
    x, y = np.random.default_rng(0).normal(size=(2, 101))
    x[0] = 30
    loader = DataLoader(TensorDataset(torch.tensor(x), torch.tensor(y)), 11)
    expected = {"rmse": np.sqrt(np.mean((x - y) ** 2)), "mae": np.abs(x - y).mean()}
    for (values,) in on(layout, lambda make: make().validate(Identity(), loader, verbose=False)):
        assert values == pytest.approx(expected | {"positive": (x > 0).sum(), "largest": 30}, abs=1e-12)


def toy(**options):
    def run(make_trainer):
        torch.manual_seed(0)
        model, trainer = Toy(width=64), make_trainer(shards=4, **options)
        trainer.fit(model, Lines(batch_size=10))
        return model.state_dict(), dict(trainer.callback_metrics)

    return run


@pytest.mark.parametrize("layout", ["dp2", "dp3", "ddp2", "ddp3"])
def test_dropout_and_batch_norm_agree_with_pinned_shards(layout):
    for result in on(layout, toy()):
        assert_same(result, on("dp1", toy())[0], 1e-9)


@pytest.mark.parametrize("layout", ["dp2", "dp3", "ddp2", "ddp3"])
def test_deterministic_float32_is_equal_bit_for_bit(layout):
    run = toy(precision="32-true", deterministic=True, accumulate_grad_batches=2, gradient_clip_val=0.3)
    for result in on(layout, run):
        assert_same(result, on("dp1", run)[0], 0)


def test_batch_norm_keeps_the_whole_batchs_statistics_and_never_those_of_validation():
    class Careless(lockstep.Module):
        def __init__(self):
            super().__init__()
            self.norm = torch.nn.BatchNorm1d(1, momentum=1.0)

        def training_step(self, batch, batch_idx):
            return self.norm(batch[0]).mean()

        def evaluation_step(self, batch, stage):
            self.train().norm(batch[0] + 100)

    def run(make_trainer):
        model, loader = Careless(), DataLoader(TensorDataset(torch.arange(9.0)[:, None]), 9)
        make_trainer(shards=3, max_epochs=1).fit(model, loader, loader)
        return model.norm.running_mean.item(), model.norm.num_batches_tracked.item()

    assert on("dp1", run) + on("dp2", run) + on("ddp2", run) == [(pytest.approx(4, abs=1e-12), 1)] * 4


def test_a_replicas_first_product_is_rounded_as_on_one_device():
    """A new thread would use all cores for it, and split the sum if there are few rows."""

    class Wide(Net):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Sequential(torch.nn.Linear(784, 128), torch.nn.Linear(128, 1))

    x = torch.rand(96, 784, generator=torch.Generator().manual_seed(0))

    def run(make_trainer):
        model, options = Wide(), {"precision": "32-true", "deterministic": True, "limit_val_batches": 0}
        make_trainer(shards=3, max_epochs=1, **options).fit(model, DataLoader(TensorDataset(x, x[:, :1]), 32))
        return model.state_dict()

    assert_same(on("dp3", run), on("dp1", run), 0)
