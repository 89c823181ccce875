"""Loaders that are cut by index."""

import os

import pytest
import pytorch_lightning as pl
import torch
from fitting import EveryBoundary, Recorder, plain_loop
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


def test_once_the_shards_have_grown_the_loader_and_a_resumed_run_use_their_number(tmp_path):
    failures = []

    class Hungry(Recorder):
        def loss(self, batch):
            if len(batch) > 2:
                failures.append((self.global_step, len(batch)))
                raise torch.OutOfMemoryError
            return super().loss(batch)

    def loader():
        return DataLoader(torch.arange(15), 4, shuffle=True, generator=torch.Generator().manual_seed(0))

    def run(make_trainer):
        saver, options = EveryBoundary(tmp_path), {"shards": "auto", "limit_val_batches": 0}
        make_trainer(callbacks=[saver], enable_checkpointing=True, **options).fit(unbroken := Hungry(), loader())
        make_trainer(**options).fit(resumed := Hungry(), loader(), ckpt_path=saver.paths[1])
        return unbroken.result(), resumed.result()

    shared = loader()
    assert_same(on("dp1", run)[0], (plain_loop(lambda: shared),) * 2)
    assert {step for step, rows in failures if rows == 4} == {0}  # a rehearsal tries three rows
