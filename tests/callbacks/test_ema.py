"""`callbacks=ema`, against an average that is worked out by hand."""

import pytest
import pytorch_lightning as pl
import torch
from harness import assert_same, assert_same_run, checkpoint, evaluate, metrics, on, train
from subjects import TOY, layout
from torch.utils.data import DataLoader, TensorDataset

from lockstep.callbacks import EMA
from lockstep_examples.models.image_classifier import ImageClassifier


class Spy(pl.Callback):
    def __init__(self):
        self.states = []

    def on_train_batch_end(self, trainer, model, *_):
        self.states.append({key: value.clone() for key, value in model.state_dict().items()})

    def on_validation_batch_end(self, trainer, model, *_):
        self.validated = {key: value.clone() for key, value in model.state_dict().items()}


def test_validation_has_the_average_and_training_does_not_notice_it():
    def fit(make_trainer, *callbacks):
        torch.manual_seed(0)
        loader = DataLoader(TensorDataset(torch.rand(12, 3, 32, 32), torch.arange(12) % 2), 4)
        make_trainer(callbacks=[spy := Spy(), *callbacks]).fit(ImageClassifier("ab", 32), loader, loader)
        return spy

    ((plain, averaged),) = on("dp1", lambda make_trainer: (fit(make_trainer), fit(make_trainer, EMA(0.3))))
    assert_same(averaged.states, plain.states, 0)
    expected = plain.states[0]
    for decay, state in zip((2 / 11, 3 / 12, 0.3, 0.3, 0.3), plain.states[1:], strict=True):
        expected = {
            key: decay * expected[key] + (1 - decay) * value if value.dim() else value for key, value in state.items()
        }
    assert_same(averaged.validated, expected, 1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("callbacks", ["ema", "[default,ema]"])
def test_a_resumed_run_has_the_unbroken_average_which_is_what_eval_scores(tmp_path, callbacks):
    options = "experiment=classifier", "scheduler=none", f"callbacks={callbacks}", "trainer.limit_train_batches=4"
    train(*options, "trainer.max_epochs=2", "output_dir=whole", cwd=tmp_path).succeeds()
    train(*options, "trainer.max_epochs=1", "output_dir=broken", cwd=tmp_path).succeeds()
    train(*options, "trainer.max_epochs=2", "output_dir=broken", "resume=true", cwd=tmp_path).succeeds()
    for key in ("state_dict", "current_model_state"):
        assert_same(checkpoint(tmp_path / "broken")[key], checkpoint(tmp_path / "whole")[key], 0)
    evaluate("ckpt_path=whole/checkpoints/best.ckpt", "output_dir=eval", cwd=tmp_path).succeeds()
    assert metrics(tmp_path / "eval")["val/loss"] == pytest.approx(metrics(tmp_path / "whole")["val/loss"])
    assert (tmp_path / "whole/curves.png").is_file()


def test_an_infinite_buffer_stays_so_and_one_that_becomes_finite_follows():
    class Masked(ImageClassifier):
        def on_train_batch_start(self, *_):
            self.lowest.fill_(3 if self.global_step > 1 else torch.inf)

    def fit(make_trainer):
        model = Masked("ab", 32)
        model.register_buffer("mask", mask.clone())
        model.register_buffer("lowest", torch.zeros(()))
        loader = DataLoader(TensorDataset(torch.rand(12, 3, 32, 32), torch.arange(12) % 2), 4)
        make_trainer(callbacks=[spy := Spy(), EMA()]).fit(model, loader, loader)
        return spy.validated

    mask = torch.nn.Transformer.generate_square_subsequent_mask(3).double()
    (validated,) = on("dp1", fit)
    assert_same((validated["mask"], validated["lowest"].item()), (mask, 3.0), 0)


SWAPPING = """
import pytorch_lightning as pl, torch

class Negated(pl.Callback):
    def on_validation_start(self, trainer, model):
        for weight in model.parameters():
            weight.data.neg_()

    on_validation_end = on_validation_start
"""


@pytest.mark.parametrize(
    ("target", "name"),
    [
        ("lockstep.callbacks.EMA", "single1"),
        pytest.param("lockstep.callbacks.EMA", "fsdp2", marks=pytest.mark.slow),
        pytest.param("pytorch_lightning.callbacks.WeightAveraging", "single1", marks=pytest.mark.slow),
        pytest.param("swapping.Negated", "ddp2", marks=pytest.mark.slow),
    ],
)
def test_a_stop_signal_during_validation_saves_the_trainings_weights(tmp_path, target, name):
    (tmp_path / "swapping.py").write_text(SWAPPING)
    options = *TOY, *layout(name), "data.shards=null", f"+callbacks.swap._target_={target}", "trainer.max_epochs=2"
    train(*options, "output_dir=whole", cwd=tmp_path).succeeds()
    stopped = train(*options, "output_dir=broken", cwd=tmp_path, FAULT="SIGTERM val 4 0").wait()
    assert stopped.status == 143, stopped.output
    assert checkpoint(tmp_path / "broken")["global_step"] == 4
    train(*options, "output_dir=broken", "resume=true", cwd=tmp_path).succeeds()
    assert_same_run(tmp_path / "broken", tmp_path / "whole")
