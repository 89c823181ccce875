"""Fault C: under ddp each rank computes its own val_rmse, the checkpoint callback disagrees, and the job hangs."""

import sys

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from torch.utils.data import DataLoader, TensorDataset

import lockstep


class Regressor(pl.LightningModule):
    def __init__(self, lr=0.3):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(4, 1)
        self.errors = []

    def training_step(self, batch, batch_idx):
        return (self.layer(batch[0])[:, 0] - batch[1]).square().mean()

    def validation_step(self, batch, batch_idx):
        self.errors.append(self.layer(batch[0])[:, 0] - batch[1])

    def on_validation_epoch_end(self):
        self.log("val_rmse", torch.cat(self.errors).square().mean().sqrt())
        self.errors.clear()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.hparams.lr)


def main(**options):
    pl.seed_everything(0)
    train, val = (DataLoader(TensorDataset(torch.randn(n, 4), torch.randn(n)), batch_size=7) for n in (23, 15))
    best = ModelCheckpoint(monitor="val_rmse")
    callbacks = [best, EarlyStopping("val_rmse", patience=2)]
    trainer = pl.Trainer(max_epochs=20, precision="64-true", accelerator="cpu", callbacks=callbacks, **options)
    trainer.fit(Regressor(), train, val)
    return best.best_model_score.item()


if __name__ == "__main__":
    strategy = {"dp": lockstep.DPStrategy, "ddp": lockstep.DDPStrategy}[sys.argv[1]]
    print(f"\nresult {main(strategy=strategy(), devices=2)}\n")
