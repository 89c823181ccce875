"""What steps gather on the module survives a resume, and holds nothing of the sanity check."""

from collections import Counter, deque

import pytest
import pytorch_lightning as pl
import torch
from fitting import EveryBoundary
from harness import assert_same, on, stock_trainer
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


class Remembers(Net):
    first_of_the_class = None

    def __init__(self):
        super().__init__()
        self.first, self.best, self.stage, self.is_new = None, None, "none", True
        self.recent, self.lengths, self.nested = deque(maxlen=99), set(), {"rows": [], "first": None}
        self.register_buffer("rows", torch.zeros(0))

    def validation_step(self, batch, batch_idx):
        for name in ("first", "first_of_the_class", "first_without_a_default"):
            if getattr(self, name, None) is None:
                setattr(self, name, [self.current_epoch, self.trainer.sanity_checking])
        self.best = max(self.best or 0.0, float(self.trainer.sanity_checking))
        self.stage += str(self.is_new)
        self.is_new = False
        self.recent.append(batch_idx)
        self.lengths.add(self.trainer.sanity_checking)
        self.nested["rows"].append(len(batch[0]))
        self.nested["first"] = self.nested["first"] or self.trainer.global_step + 1
        self.rows = torch.cat([self.rows, batch[1][:, 0]])

    def remembered(self):
        names = "first first_of_the_class first_without_a_default best stage recent lengths nested"
        return [getattr(self, name) for name in names.split()], self.rows.tolist()


@pytest.mark.parametrize("layout", ["dp1", "dp2"])
def test_after_the_sanity_check_every_attribute_is_as_if_there_had_been_none(layout):
    stock_trainer(num_sanity_val_steps=0).fit(wanted := Remembers(), batches(), batches())
    found = Remembers()
    on(layout, lambda make: make(num_sanity_val_steps=2).fit(found, batches(), batches()))
    assert found.remembered() == wanted.remembered()
