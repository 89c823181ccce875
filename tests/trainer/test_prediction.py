"""A prediction writer writes each row once under ddp."""

import pytest
import pytorch_lightning as pl
import torch
from harness import on
from torch.utils.data import DataLoader, TensorDataset


class Doubling(pl.LightningModule):
    def predict_step(self, batch):
        return {"double": 2 * batch[0], "name": [f"row {int(row)}" for row in batch[0]]}


class Writer(pl.callbacks.BasePredictionWriter):
    def __init__(self):
        super().__init__("batch_and_epoch")
        self.by_batch, self.by_epoch = [], []

    def write_on_batch_end(self, trainer, module, prediction, indices, batch, batch_idx, dataloader_idx):
        trainer.strategy.barrier()
        self.by_batch += zip(indices, batch[0].tolist(), prediction["double"].tolist(), prediction["name"], strict=True)

    def write_on_epoch_end(self, trainer, module, predictions, indices):
        doubles = torch.cat([each["double"] for each in predictions]).tolist()
        self.by_epoch += zip([index for batch in indices[0] for index in batch], doubles, strict=True)


@pytest.mark.parametrize(("layout", "returned", "workers"), [("dp2", True, 0), ("ddp2", True, 0), ("ddp3", False, 1)])
def test_rank_zero_gets_all_rows_and_the_other_ranks_none(layout, returned, workers):
    def run(make_trainer):
        writer, loader = Writer(), DataLoader(TensorDataset(torch.arange(9)), 4, num_workers=workers)
        predictions = make_trainer(callbacks=[writer]).predict(Doubling(), loader, return_predictions=returned)
        return writer.by_batch, writer.by_epoch, predictions and [each["double"].tolist() for each in predictions]

    whole = [[0, 2, 4, 6], [8, 10, 12, 14], [16]] if returned else None
    first, *others = on(layout, run)
    assert first == ([(n, n, 2 * n, f"row {n}") for n in range(9)], [(n, 2 * n) for n in range(9)], whole)
    assert others == [([], [], whole)] * len(others)
