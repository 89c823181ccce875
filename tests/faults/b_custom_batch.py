"""Fault B: under dp a VAE's custom batch stays on the CPU, and its loss comes back as a vector."""

import sys

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

import lockstep


class Digits:
    def __init__(self, samples):
        self.pixels, self.moved_to = torch.stack(samples), None


class VAE(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(16, 4), nn.Linear(2, 16)

    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        batch.pixels, batch.moved_to = batch.pixels.to(device, self.dtype), device
        return batch

    def training_step(self, batch, batch_idx):
        assert batch.moved_to == self.encoder.weight.device
        mean, log_variance = self.encoder(batch.pixels).chunk(2, dim=1)
        decoded = self.decoder(mean + (log_variance / 2).exp() * torch.randn_like(mean))
        kl = (mean.square() + log_variance.exp() - log_variance - 1).sum(1).mean() / 2
        loss = (decoded - batch.pixels).square().sum(1).mean() + kl
        self.log("loss", loss, on_epoch=True, batch_size=len(mean))
        return loss

    def on_train_batch_end(self, outputs, batch, batch_idx):
        assert outputs["loss"].shape == ()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


def main(**options):
    pl.seed_everything(0)
    loader = DataLoader(list(torch.rand(23, 16)), batch_size=7, shuffle=True, collate_fn=Digits)
    trainer = pl.Trainer(max_epochs=2, precision="64-true", accelerator="cpu", **options)
    trainer.fit(VAE(), loader)
    return trainer.callback_metrics["loss_epoch"].item()


if __name__ == "__main__":
    strategy = {"dp": lockstep.DPStrategy, "ddp": lockstep.DDPStrategy}[sys.argv[1]]
    print(f"\nresult {main(strategy=strategy(shards=2), devices=2)}\n")
