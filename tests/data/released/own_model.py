"""A user's program, written against release 0.1.0. The stored run `own` names it, so it must stay as it is."""

import torch
from torch import nn
from torchmetrics import MeanAbsoluteError, MeanSquaredError

import lockstep


class Points(torch.utils.data.Dataset):
    def __init__(self, numbers, jitter):
        self.x = (numbers[:, None] * torch.tensor([0.7, 1.3, 2.9], dtype=torch.float64)).sin()
        self.jitter = jitter

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        x = self.x[index]
        return x + (torch.rand(3, dtype=torch.float64) / 10 if self.jitter else 0), x.sum().cos()


class Waves(lockstep.DataModule):
    def load(self):
        parts = zip(("train", "val", "test"), self.split(40, 0.2, 0.2), strict=True)
        return {name: Points(numbers, name == "train") for name, numbers in parts}

    def model_args(self):
        return {"inputs": self.splits["train"].x.shape[1]}


class Net(lockstep.Module):
    """Has all that an epoch can carry: BatchNorm, dropout, a metric, a list and a logged mean."""

    def __init__(self, inputs, dropout=0.2):
        super().__init__()
        self.net = nn.Sequential(
            *(nn.Linear(inputs, 8), nn.Unflatten(1, (2, 4)), nn.BatchNorm1d(2), nn.Flatten()),
            *(nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 1), nn.Flatten(0)),
        )
        self.mae, self.rmse = MeanAbsoluteError(), MeanSquaredError(squared=False)
        self.losses = []

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        prediction = self(batch[0])
        loss = (prediction - batch[1]).square().mean()
        self.mae.update(prediction, batch[1])
        self.losses.append(loss.detach())
        self.log("train/loss", loss, on_epoch=True)
        self.log("train/mae", self.mae, on_step=False, on_epoch=True)
        return loss

    def on_train_epoch_end(self):
        self.log("train/worst", torch.stack(self.losses).max())
        self.losses.clear()

    def evaluation_step(self, batch, stage):
        self.rmse.update(self(batch[0]), batch[1])
        self.log(f"{stage}/rmse", self.rmse)

    def predict_step(self, batch, batch_idx):
        return self(batch[0])
