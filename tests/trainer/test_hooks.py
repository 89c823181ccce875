"""A callback's empty hooks are passed over for speed. Any one that is overridden must run as under stock Lightning."""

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
