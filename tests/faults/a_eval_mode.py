"""Fault A: a detector that arrives in eval mode returns boxes where the training step expects losses."""

import sys

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lockstep


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten()).requires_grad_(False)
        self.head = nn.Linear(16, 4)

    def forward(self, images, boxes=None):
        assert not self.backbone.training, "the backbone is frozen on purpose"
        found = self.head(self.backbone(images))
        return {"loss_box": (found - boxes).square().mean()} if self.training else [{"boxes": box} for box in found]


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.detector = Detector().eval()

    def training_step(self, batch, batch_idx):
        return sum(self.detector(*batch).values())

    def validation_step(self, batch, batch_idx):
        boxes = torch.stack([found["boxes"] for found in self.detector(batch[0])])
        self.log("val_error", (boxes - batch[1]).abs().mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.detector.head.parameters(), lr=0.1)


def main(**options):
    pl.seed_everything(0)
    loader = DataLoader(TensorDataset(torch.rand(23, 3, 4, 4), torch.rand(23, 4)), batch_size=7)
    trainer = pl.Trainer(max_epochs=2, precision="64-true", accelerator="cpu", **options)
    trainer.fit(Model(), loader, loader)
    return trainer.callback_metrics["val_error"].item()


if __name__ == "__main__":
    strategy = {"dp": lockstep.DPStrategy, "ddp": lockstep.DDPStrategy}[sys.argv[1]]
    print(f"\nresult {main(strategy=strategy(), devices=2)}\n")
