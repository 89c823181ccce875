"""Ranks that disagree take one decision and go on, and what cannot be made right is refused."""

from unittest import mock

import pytest
import pytorch_lightning as pl
import torch
from harness import QUIET, assert_same, on, start_ranks
from oracle import Net, batches
from pytorch_lightning.callbacks import EarlyStopping, Timer
from subjects import Lines, Points, Toy
from torch.utils.data import DataLoader, TensorDataset, random_split
from torchmetrics import MeanAbsoluteError

import lockstep
from lockstep.distributed import group


def test_a_key_logged_on_one_rank_or_in_another_order_reaches_all():
    class Uneven(Net):
        def evaluation_step(self, batch, stage):
            for name in sorted("ab", reverse=self.global_rank == 1):
                self.log(name, float(ord(name)))
            if self.global_rank == 1:
                self.log("in a step", 1.0)

        def on_validation_epoch_end(self):
            if self.global_rank == 2:
                self.log("in a hook", 2.0)

    def run(make_trainer):
        trainer = make_trainer(callbacks=[EarlyStopping("in a hook", patience=1)], max_epochs=9)
        trainer.fit(Uneven(), batches(), batches())
        return trainer.current_epoch, {key: round(value.item(), 9) for key, value in trainer.callback_metrics.items()}

    assert on("ddp3", run) == [(2, {"a": 97, "b": 98, "in a step": 1, "in a hook": 2})] * 3


def test_a_monitored_value_that_differs_is_named_and_steers_all_ranks_alike(tmp_path):
    class Disagreeing(Net):
        def on_train_epoch_end(self):
            self.log("score", 5.0 if self.global_rank == 0 else -float(self.current_epoch))

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
            return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "score"}

    def run(make_trainer):
        trainer = make_trainer(max_epochs=3, limit_val_batches=0)
        trainer.fit(Disagreeing(), batches())
        assert trainer.optimizers[0].param_groups[0]["lr"] == 0.025

    output = start_ranks(2, run, tmp_path).succeeds().output
    assert output.count("monitored value score differs between ranks: 5 on rank 0, 0 on rank 1") == 1


@pytest.mark.parametrize("how", ["request", "time limit"])
def test_a_stop_on_one_rank_stops_all_at_that_step(how):
    class Stop(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop |= trainer.global_rank == 1 and trainer.global_step == 3

    class FastClock(Timer):
        def time_elapsed(self, stage="train"):
            return self.trainer.global_step * (1 if self.trainer.is_global_zero else 100)

    def run(make_trainer):
        callback = Stop() if how == "request" else FastClock({"seconds": 3})
        callback.trainer = trainer = make_trainer(callbacks=[callback])
        trainer.fit(Toy(), Lines(batch_size=4))
        return trainer.global_step, "val/rmse" in trainer.callback_metrics

    assert on("ddp2", run) == [(3, True)] * 2


def test_a_metric_needs_no_update_on_a_rank_and_may_be_read_on_one_alone():
    class Sparse(Net):
        def __init__(self):
            super().__init__()
            self.mae = MeanAbsoluteError()

        def evaluation_step(self, batch, stage):
            self.mae.update(batch[0], batch[0] + 2)

    def run(make_trainer):
        model, trainer = Sparse(), make_trainer()
        trainer.validate(model, DataLoader(TensorDataset(torch.zeros(1))), verbose=False)
        return model.mae.compute().item() if trainer.global_rank == 2 else None

    assert on("ddp3", run) == [None, None, 2]


def test_a_collective_on_one_rank_alone_is_an_error_and_not_a_hang(tmp_path):
    class Saving(Net):
        def on_train_epoch_end(self):
            if self.trainer.is_global_zero:
                self.trainer.save_checkpoint(tmp_path / "alone.ckpt")

    job = start_ranks(2, lambda make: make(limit_val_batches=0).fit(Saving(), batches()), tmp_path)
    job.refuses("rank 0 is at a barrier (Trainer.save_checkpoint)", "rank 1 is at on_train_epoch_end")


def poisoned(kind):
    data = Points(23, 0)
    data.y[11] = torch.nan if kind == "loss" else 77

    class Poisoned(Toy):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            return loss + (loss - loss.detach()).sqrt() if (batch[1] == 77).any() else loss  # an infinite slope

    torch.manual_seed(0)
    return Poisoned(dropout=0.0), data


@pytest.mark.parametrize("kind", ["loss", "gradient"])
@pytest.mark.parametrize("layout", ["dp3", "ddp3"])
def test_a_shard_that_is_not_finite_stops_all_before_the_weights_are_harmed(layout, kind):
    def run(make_trainer):
        model, data = poisoned(kind)
        with pytest.raises(
            lockstep.UsageError, match=rf"{kind} is not finite at step 1 .* samples 7, 8, 9, 10, 11, 12, 13\."
        ):
            make_trainer(limit_val_batches=0).fit(model, DataLoader(data, 7))
        return all(value.isfinite().all() for value in model.state_dict().values())

    assert all(on(layout, run))


@pytest.mark.parametrize("kind", ["loss", "gradient"])
@pytest.mark.parametrize("layout", ["dp1", "ddp3"])
def test_by_option_all_skip_that_batch_as_if_it_were_not_there(layout, kind):
    def fit(make_trainer, rows):
        model, data = poisoned(kind)
        trainer = make_trainer(shards=3, strategy_options={"nonfinite": "skip"}, limit_val_batches=0)
        trainer.fit(model, DataLoader(torch.utils.data.Subset(data, rows), 7))
        return model.state_dict(), trainer.callback_metrics["train/loss_epoch"]

    without = on("dp1", lambda make: fit(make, [*range(7), *range(14, 23)]))[0]
    for result in on(layout, lambda make: fit(make, range(23))):
        assert_same(result, without)


def test_collectives_do_not_grow_with_logged_values_and_evaluation_sends_no_outputs():
    class Chatty(Net):
        def __init__(self, keys):
            super().__init__()
            self.keys, self.mae, self.marks, self.steps = keys, MeanAbsoluteError(), [], []

        def evaluation_step(self, batch, stage):
            pictures = torch.ones(len(batch[0]), 100_000)
            self.mae.update(pictures, pictures)
            return pictures

        def training_step(self, batch, batch_idx):
            self.log_dict({f"value {at}": 1.0 for at in range(self.keys)})
            self.steps.append(group.current.traffic["collectives"])
            return super().training_step(batch, batch_idx)

        def on_train_epoch_start(self):
            self.marks.append(group.current.traffic.copy())

    def run(make_trainer):
        models = [Chatty(1), Chatty(200)]
        for model in models:
            make_trainer(max_epochs=3).fit(model, batches(), batches())
        return [(model.steps[2] - model.steps[1], model.marks[2] - model.marks[1]) for model in models]

    few, many = on("ddp2", run)[0]
    assert few[0] == many[0] <= 6
    assert few[1]["bytes"] < 200_000  # one sample's output has four times as many


def with_attributes(**attributes):
    model = Net()
    for name, value in attributes.items():
        setattr(model, name, value)
    return model


@pytest.mark.parametrize(
    ("model", "data", "options", "words"),
    [
        (with_attributes(training_step_end=print), batches(), {}, "def training_step"),
        (with_attributes(validation_step_end=print), batches(), {}, "on_validation_batch_end"),
        (Net(), batches(), {"deterministic": True, "strategy": lockstep.DPStrategy(shards=1)}, "pinned at 1"),
    ],
)
def test_what_cannot_be_made_right_is_refused_before_any_step(model, data, options, words):
    trainer = pl.Trainer(
        **{"strategy": lockstep.DPStrategy()} | options,
        accelerator="cpu",
        devices=2,
        max_epochs=1,
        limit_val_batches=0,
        **QUIET,
    )
    with pytest.raises(lockstep.UsageError, match=words):
        trainer.fit(model, data)
    assert trainer.global_step == 0


def test_a_split_that_each_rank_draws_for_itself_is_refused(tmp_path):
    def run(make_trainer):
        trainer = make_trainer(limit_val_batches=0)
        part, _ = random_split(batches().dataset, [20, 10], torch.Generator().manual_seed(trainer.global_rank))
        trainer.fit(Net(), DataLoader(part, 5))

    start_ranks(2, run, tmp_path).refuses("different data", "manual_seed")


@pytest.mark.parametrize("layout", ["dp1", "dp3", "ddp2"])
def test_reduce_in_a_step_gives_the_whole_batchs_value(layout):
    class Reducing(Net):
        def predict_step(self, batch):
            reduce = self.trainer.strategy.reduce
            both = torch.stack([reduce(batch[1].mean()), reduce(batch[1].sum(), reduce_op="sum")])
            return both.expand(len(batch[1]), 2)

    expected = [torch.stack([y.double().mean(), y.double().sum()]).expand(len(y), 2) for _, y in batches()]
    for predictions in on(layout, lambda make: make().predict(Reducing(), batches())):
        assert_same(predictions, expected)


def test_adding_up_a_total_that_is_already_whole_leaves_it_so():
    class Counting(Net):
        total = 0

        def evaluation_step(self, batch, stage):
            self.total += len(batch[0])

        def on_validation_epoch_end(self):
            self.reduced = int(self.trainer.strategy.reduce(torch.tensor(self.total), reduce_op="sum"))

    def run(make_trainer):
        make_trainer().validate(model := Counting(), batches(), verbose=False)
        return model.reduced

    assert on("ddp2", run) == [30, 30]


def test_each_predict_draws_new_numbers_and_ddp_works_in_inference_mode():
    class Sampling(Toy):
        def predict_step(self, batch, batch_idx):
            assert torch.is_inference_mode_enabled()
            return torch.rand(len(batch[0]))

    def run(make_trainer):
        torch.manual_seed(0)
        model, data = Sampling(), Lines(batch_size=5, shards=2)
        # Lightning uses inference mode under NCCL, but not under gloo.
        with mock.patch("torch.distributed.get_backend", return_value="nccl"):
            tested = make_trainer().test(model, data, verbose=False)
            return tested, [torch.cat(make_trainer().predict(model, data)) for _ in range(2)]

    expected = on("dp1", run)[0]
    assert_same(on("ddp2", run), [expected] * 2)
    assert len(torch.cat(expected[1]).unique()) == 18
