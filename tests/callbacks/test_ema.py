"""`callbacks=ema`, against an average that is worked out by hand."""

import pytest
import pytorch_lightning as pl
import torch
from harness import assert_same, checkpoint, evaluate, metrics, on, train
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
