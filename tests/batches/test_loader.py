"""Loaders that are cut by index."""

import os

import pytest
import pytorch_lightning as pl
import torch
from harness import assert_same, on
from torch.utils.data import DataLoader, Dataset

import lockstep
from lockstep.batches.randomness import host_state


class Noisy(Dataset):
    def __init__(self, workers):
        self.forbidden = os.getpid() if workers else None

    def __len__(self):
        return 7

    def __getitem__(self, index):
        assert os.getpid() != self.forbidden
        return (index + torch.rand(2) / 2,)


class Echo(pl.LightningModule):
    def predict_step(self, batch):
        return batch[0]


@pytest.mark.parametrize(("layout", "kind"), [("dp2", "tensors"), ("dp2", "workers"), ("ddp2", "random")])
def test_any_rank_can_load_any_rows_of_the_batch_again(layout, kind):
    def run(make_trainer):
        again = []

        trainer, workers = make_trainer(), 2 * (kind == "workers")
        data = lockstep.TensorRows(torch.arange(7.0)[:, None]) if kind == "tensors" else Noisy(workers)
        step = trainer.strategy.predict_step

        def reloading(*arguments):
            batch, before = trainer.strategy.executor.batch, host_state()
            whole, last = batch.load([range(batch.rows), range(batch.rows - 1, batch.rows)])
            assert host_state() == before
            assert whole.data[0][:, 0].long().tolist() == whole.indices
            assert (last.number, last.indices) == (1, whole.indices[-1:])
            again.append(whole.data[0].double())
            return step(*arguments)

        trainer.strategy.predict_step = reloading
        return trainer.predict(Echo(), DataLoader(data, 3, num_workers=workers)), again

    for predicted, again in on(layout, run):
        assert_same(again, predicted, 0)
