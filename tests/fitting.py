"""A model that records the samples it trains on, and a way to stop and resume it."""

import pytorch_lightning as pl
import torch
from torch import nn

from lockstep.trainer.loops.stopping import ResumableCheckpoint


class Recorder(pl.LightningModule):
    """A batch is a tensor of the samples' numbers, or a dict of such tensors."""

    def __init__(self):
        super().__init__()
        self.weight, self.seen = nn.Parameter(torch.ones((), dtype=torch.float64)), []

    def loss(self, batch):
        parts = [part for part in batch.values() if part is not None] if isinstance(batch, dict) else [batch]
        return sum((self.weight * part.double() / 9 - 1).square().mean() for part in parts)

    def training_step(self, batch):
        parts = batch.values() if isinstance(batch, dict) else [batch]
        self.seen.append([torch.zeros(0) if part is None else part for part in parts][-1].double())
        return self.loss(batch)

    def validation_step(self, batch):
        self.log("total", batch.sum().double(), reduce_fx="sum")

    def predict_step(self, batch):
        return batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.02, momentum=0.5)

    def result(self):
        return self.weight.item(), torch.cat(self.seen).tolist()


def plain_loop(epoch_of_batches, epochs=2):
    model = Recorder()
    optimizer = model.configure_optimizers()
    for batch in (batch for _ in range(epochs) for batch in epoch_of_batches()):
        optimizer.zero_grad()
        model.training_step(batch).backward()
        optimizer.step()
    return model.result()


def fitted(make_trainer, loader, path=None, **options):
    make_trainer(limit_val_batches=0, **options).fit(model := Recorder(), loader, ckpt_path=path, weights_only=True)
    return model.result()


class EveryBoundary(ResumableCheckpoint):
    def __init__(self, folder):
        self.folder, self.paths = folder, []

    def due(self):
        return True

    def save_last(self, trainer):
        self.paths.append(self.folder / f"{len(self.paths)}.ckpt")
        trainer.save_checkpoint(self.paths[-1])


def unbroken_and_resumed(make_trainer, make_loader, folder, **options):
    """The result of one run, and of a run resumed from each boundary of it."""
    saver = EveryBoundary(folder)
    unbroken = fitted(make_trainer, make_loader(), callbacks=[saver], enable_checkpointing=True, **options)
    return unbroken, [fitted(make_trainer, make_loader(), path, **options) for path in saver.paths[:-1]]
