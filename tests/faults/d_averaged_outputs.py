"""Fault D: under dp, on_validation_batch_end gets the mean of the predictions instead of all 256."""

import sys

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, TensorDataset

import lockstep


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 3)

    def validation_step(self, batch, batch_idx):
        logits = self.layer(batch[0])
        return {"loss": torch.nn.functional.cross_entropy(logits, batch[1]), "predictions": logits.argmax(1)}


class Accuracy(pl.Callback):
    def on_validation_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        predictions = outputs["predictions"]
        assert predictions.shape == (256,)
        assert predictions.dtype == torch.int64
        assert outputs["loss"].shape == ()
        assert torch.equal(predictions, pl_module.layer(batch[0]).argmax(1))
        self.log("accuracy", (predictions == batch[1]).double().mean())


def main(**options):
    pl.seed_everything(0)
    loader = DataLoader(TensorDataset(torch.randn(512, 4), torch.randint(3, (512,))), batch_size=256)
    trainer = pl.Trainer(precision="64-true", accelerator="cpu", callbacks=[Accuracy()], **options)
    return trainer.validate(Classifier(), loader)[0]["accuracy"]


if __name__ == "__main__":
    strategy = {"dp": lockstep.DPStrategy, "ddp": lockstep.DDPStrategy}[sys.argv[1]]
    print(f"\nresult {main(strategy=strategy(), devices=2)}\n")
