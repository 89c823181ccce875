"""Finds a data module that was written for a batch size per device."""

from lockstep.lightning_api import pl
from lockstep.messages import notice


class CheckBatchSize(pl.Callback):
    """Dividing by the world size is right under Lightning's ddp. Here it makes the result depend on the devices."""

    def __init__(self, batch_size: int) -> None:
        self.batch_size = batch_size

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        found = getattr(trainer.train_dataloader, "batch_size", None)
        if trainer.world_size > 1 and found == self.batch_size // trainer.world_size:
            notice(
                f"Warning: data.batch_size={self.batch_size}, but the training loader's batches have {found} samples. "
                "A loader's batch size is the global one here, so do not divide it by the world size."
            )
