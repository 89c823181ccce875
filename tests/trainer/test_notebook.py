"""ddp where there is no script to run again."""

import pickle
import sys
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from harness import QUIET, Job, assert_same
from oracle import Net, batches

import lockstep


class Predicting(Net):
    def evaluation_step(self, batch, stage):
        self.log(f"{stage}/loss", self.loss(*batch))

    def predict_step(self, batch):
        return self.net(batch[0])


def session(strategy, devices):
    best, model = pl.callbacks.ModelCheckpoint(monitor="val/loss"), Predicting()
    options = QUIET | {"enable_checkpointing": True, "precision": "64-true", "accelerator": "cpu"}
    trainer = pl.Trainer(strategy=strategy, devices=devices, callbacks=best, max_epochs=1, **options)
    trainer.fit(model, batches(), batches())
    trainer.fit_loop.max_epochs = 2
    trainer.fit(model, batches(), batches())
    progress = trainer.global_step, trainer.current_epoch, best.best_model_score.item()
    tested = trainer.test(dataloaders=batches(), ckpt_path="best", verbose=False)
    return model.state_dict(), progress, tested, trainer.predict(model, batches())


def test_a_notebook_fits_twice_tests_and_predicts_as_one_device_does(tmp_path):
    def cells(_):
        sys.ps1 = ">>> "
        torch.set_num_threads(2)
        torch.ones(10**6).exp().sum()  # OpenMP has now been used in the notebook itself
        results = session(lockstep.DDPStrategy(), 2), session("auto", 1)
        Path("results").write_bytes(pickle.dumps(results))
        trainer = pl.Trainer(strategy=lockstep.DDPStrategy(), accelerator="cpu", devices=2, max_epochs=1, **QUIET)
        with pytest.raises(lockstep.UsageError, match="is from Lightning 1"):
            trainer.fit(type("Old", (Net,), {"training_step_end": print})(), batches())
        return 0

    Job(cells, cwd=tmp_path).succeeds().leaves_nothing()
    assert_same(*pickle.loads((tmp_path / "results").read_bytes()))
