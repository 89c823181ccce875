"""Every hook must run as under stock Lightning, and see what it sees there."""

import copy

import pytest
import pytorch_lightning as pl
from harness import assert_same, on, stock_trainer
from oracle import Net, batches
from pytorch_lightning.plugins import DoublePrecision

SHARED = ["on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step"]
SHARED += ["on_train_batch_start", "on_train_batch_end"]
OWN = ["optimizer_zero_grad", "optimizer_step", "configure_gradient_clipping"]


def listening(base, hook, calls):
    def listener(self, *args, **kwargs):
        calls.append(hook)
        return getattr(base, hook)(self, *args, **kwargs)

    return type("Listening", (base,), {hook: listener})()


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize(
    ("base", "hook"),
    [
        *((Net, hook) for hook in SHARED + OWN),
        *((pl.Callback, hook) for hook in SHARED),
        *((DoublePrecision, hook) for hook in ("pre_backward", "post_backward", "optimizer_step")),
    ],
)
def test_a_lone_hook_runs_as_often_as_under_stock_lightning(base, hook, accumulate):
    def run(make_trainer):
        calls = []
        owner = listening(base, hook, calls)
        options = {pl.Callback: {"callbacks": [owner]}, DoublePrecision: {"plugins": [owner], "precision": None}}
        model, trainer = owner if base is Net else Net(), make_trainer(**options.get(base, {}))
        trainer.accumulate_grad_batches, trainer.limit_val_batches = accumulate, 0
        trainer.fit(model, batches())
        assert calls
        return len(calls), trainer.global_step, model.state_dict()

    assert_same(on("dp2", run)[0], run(stock_trainer), 1e-12)


def test_a_profiler_sees_the_step_the_backward_and_the_optimizer():
    def run(make_trainer):
        trainer = make_trainer(profiler="simple", limit_val_batches=0)
        trainer.fit(Net(), batches())
        return {name.rpartition(".")[2] for name in trainer.profiler.recorded_durations}

    assert {"training_step", "backward", "optimizer_step"} <= on("dp1", run)[0]


def changes_the_batch_at_every_hook(make_trainer):
    seen = []

    class Model(Net):
        def on_before_batch_transfer(self, batch, _):
            return [batch[0] - batch[0].mean(0), batch[1]]

        def on_after_batch_transfer(self, batch, _):
            return {"x": batch[0] / batch[0].abs().max(), "y": batch[1]}

        def on_train_batch_start(self, batch, _):
            batch["x"] = batch["x"].flip(0)

        def training_step(self, batch, _):
            batch["output"] = self.net(batch["x"].mul_(2))
            return self.loss(batch["x"], batch["y"])

        def on_train_batch_end(self, outputs, batch, _):
            seen.append({name: value.detach().clone() for name, value in batch.items()})

    make_trainer(limit_val_batches=0).fit(model := Model(), batches())
    return model.state_dict(), seen


def ends_each_epoch_on_one_rank(make_trainer):
    class Model(Net):
        def on_train_batch_start(self, batch, index):
            return -1 if index == 2 and self.global_rank == self.trainer.world_size - 1 else None

    class Copies(pl.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            self.answer = copy.deepcopy(module).on_train_batch_start(batch, 0)
            self.on_after_backward(trainer, module)

    trainer = make_trainer(limit_val_batches=0, callbacks=[Copies()])
    trainer.fit(model := Model(), batches())
    assert "on_train_batch_start" not in vars(model)
    return model.state_dict(), trainer.global_step


@pytest.mark.parametrize("layout", ["dp3", "ddp2"])
@pytest.mark.parametrize("run", [changes_the_batch_at_every_hook, ends_each_epoch_on_one_rank])
def test_hooks_that_change_the_batch_or_end_the_epoch_act_as_on_one_device(run, layout):
    expected = run(stock_trainer)
    for rank in on(layout, run):
        assert_same(rank, expected, 1e-12)
