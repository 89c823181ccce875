"""The usual script under Lightning's own ddp, up to its first step. bench.py times it from outside."""

from importlib.resources import files

import numpy as np
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


class FirstStep(pl.Callback):
    def on_train_batch_end(self, *_):
        print("\nfirst step", flush=True)


if __name__ == "__main__":
    rows = torch.from_numpy(
        np.loadtxt(files("lockstep_data") / "sample_data/digits.csv.gz", delimiter=",", dtype=np.uint8)
    )
    loader = DataLoader(TensorDataset(rows[:, :-1] / 255, rows[:, -1].long()), 64, shuffle=True)
    pl.Trainer(strategy="ddp", devices=2, max_steps=1, callbacks=[FirstStep()]).fit(Classifier(), loader)
