"""One model on 1, 2 and 3 CPU devices, under stock Lightning's ddp and under Lockstep's. It is the README's table.

python benchmarks/same_answer.py
"""

import pytorch_lightning as pl
import torch
from sides import QUIET
from timing import run
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lockstep
from lockstep.tables import table
from lockstep_examples.data.digits import Digits

BATCH = 60


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        hidden = nn.Linear(784, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.2)
        self.net = nn.Sequential(nn.Flatten(), *hidden, nn.Linear(64, 10))

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("loss", nn.functional.cross_entropy(self.net(batch[0]), batch[1]), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def validation_loss(spec, stock):
    """Both get the same seed, weights and global batch."""
    pl.seed_everything(0)
    splits, size = Digits().load(), BATCH // spec.size if stock else BATCH
    train, val = (DataLoader(TensorDataset(*splits[name].tensors), size, name == "train") for name in ("train", "val"))
    options = {"accelerator": "cpu", "devices": spec.size, "max_epochs": 2, "precision": "64-true", **QUIET}
    trainer = pl.Trainer(strategy="ddp" if stock else lockstep.DDPStrategy(), **options)
    trainer.fit(Classifier(), train, val)
    return {"loss": trainer.callback_metrics["loss"].item()}


if __name__ == "__main__":
    rows = [["validation loss", "1 device", "2 devices", "3 devices"]]
    for name, stock in (("stock ddp", True), ("Lockstep", False)):
        results = (run(validation_loss, stock, strategy="ddp", devices=count, gpu=False) for count in (1, 2, 3))
        rows.append([name, *(f"{each['loss']:.9f}" for each in results)])
    print(table(rows))
