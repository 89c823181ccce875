"""Fault E: under dp, a metric with list states mixes devices or loses its updates."""

import sys

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.image import PeakSignalNoiseRatio

import lockstep


class Denoiser(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Conv2d(1, 1, 3, padding=1)
        self.psnr = PeakSignalNoiseRatio(data_range=1, dim=(-2, -1))

    def training_step(self, batch, batch_idx):
        return (self.net(batch[0]) - batch[1]).square().mean()

    def validation_step(self, batch, batch_idx):
        self.psnr(self.net(batch[0]), batch[1])
        self.log("psnr", self.psnr)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.05)


def main(**options):
    pl.seed_everything(0)
    clean = torch.rand(23, 1, 8, 8) * torch.rand(23, 1, 1, 1)
    loader = DataLoader(TensorDataset(clean + 0.2 * torch.randn_like(clean), clean), batch_size=7)
    trainer = pl.Trainer(max_epochs=2, precision="64-true", accelerator="cpu", **options)
    trainer.fit(Denoiser(), loader, loader)
    return trainer.callback_metrics["psnr"].item()


if __name__ == "__main__":
    strategy = {"dp": lockstep.DPStrategy, "ddp": lockstep.DDPStrategy}[sys.argv[1]]
    print(f"\nresult {main(strategy=strategy(), devices=2)}\n")
