"""What steps gather on the module survives a resume, and holds nothing of the sanity check."""

from collections import Counter

import pytest
import pytorch_lightning as pl
import torch
from fitting import EveryBoundary
from harness import assert_same, on
from oracle import Net, batches
from torchmetrics import MeanSquaredError


class Totals(Net):
    validated = 0

    def __init__(self, scale=1.0):
        super().__init__()
        self.scale, self.loss_sum, self.signs, self.mse = scale, torch.zeros(()).double(), Counter(), MeanSquaredError()

    def training_step(self, batch, batch_idx):
        loss = self.loss(*batch)
        self.loss_sum += loss.detach() * len(batch[0])
        self.signs["positive"] += int((batch[1] > 0).sum())
        return loss

    def validation_step(self, batch, batch_idx):
        self.validated += len(batch[0])
        self.mse.update(self.net(batch[0]), batch[1])
        self.log("mse", self.mse)


@pytest.mark.parametrize("layout", ["dp1", "dp2"])
def test_running_totals_resume_but_settings_do_not_and_the_sanity_check_is_not_counted(layout, tmp_path):
    saver, unbroken, resumed = EveryBoundary(tmp_path), Totals(), Totals(scale=2.0)
    on(layout, lambda make: make(callbacks=[saver], enable_checkpointing=True).fit(unbroken, batches(), batches()))
    on(layout, lambda make: make().fit(resumed, batches(), batches(), ckpt_path=saver.paths[7], weights_only=True))
    positive = 2 * int((batches().dataset.tensors[1] > 0).sum())
    for model in (unbroken, resumed):
        assert (model.validated, model.signs, type(model.signs)) == (60, {"positive": positive}, Counter)
    assert_same(resumed.loss_sum, unbroken.loss_sum, 0)
    assert resumed.scale == 2


def test_a_checkpoint_from_the_end_of_a_validation_does_not_add_that_validation_to_the_next(tmp_path):
    def run(make_trainer):
        saver = pl.callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1, save_on_train_epoch_end=False)
        unbroken, resumed = make_trainer(callbacks=[saver], enable_checkpointing=True), make_trainer()
        unbroken.fit(Totals(), batches(), batches())
        resumed.fit(Totals(), batches(), batches(), ckpt_path=tmp_path / "epoch=0.ckpt")
        return unbroken.callback_metrics["mse"], resumed.callback_metrics["mse"]

    assert_same(*on("dp1", run)[0], 0)
