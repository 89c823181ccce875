"""The base class of a model."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from lockstep.lightning_api import pl
from lockstep.messages import UsageError

# A scheduler that takes one of these arguments spans the whole run.
LENGTH_ARGUMENTS = ("total_steps", "T_max")


class Module(pl.LightningModule):
    """A LightningModule whose optimizer and scheduler come from the config.

    Write `training_step`, `evaluation_step` and `predict_step` as for one device.
    """

    def __init__(self) -> None:
        super().__init__()
        self.make_optimizer: Callable[..., Optimizer] = partial(torch.optim.AdamW, lr=1e-3)
        self.make_scheduler: Callable[..., LRScheduler] | None = None
        self.plateau_monitor = "val/loss"

    def load_pretrained(self) -> None:
        """Load starting weights. Called for a new run only, so that resuming and evaluating download nothing."""

    def evaluation_step(self, batch: Any, stage: str) -> Any:
        """Validate or test one batch. `stage` is "val" or "test", the prefix of the keys to log."""
        raise UsageError(f"{type(self).__name__} cannot be evaluated. Define evaluation_step(self, batch, stage).")

    def validation_step(self, batch: Any, batch_idx: int) -> Any:
        return self.evaluation_step(batch, "val")

    def test_step(self, batch: Any, batch_idx: int) -> Any:
        return self.evaluation_step(batch, "test")

    def configure_optimizers(self) -> Any:
        # Frozen parameters are included, so that they train once they are unfrozen.
        optimizer = self.make_optimizer(self.parameters())
        if self.make_scheduler is None:
            return optimizer
        accepted = inspect.signature(self.make_scheduler).parameters
        given = getattr(self.make_scheduler, "keywords", {})
        length = {name: self._total_steps() for name in LENGTH_ARGUMENTS if name in accepted and name not in given}
        scheduler = self.make_scheduler(optimizer, **length)
        per_step = any(name in accepted for name in LENGTH_ARGUMENTS)
        config: dict[str, Any] = {"scheduler": scheduler, "interval": "step" if per_step else "epoch"}
        if isinstance(scheduler, ReduceLROnPlateau):
            config |= {"monitor": self.plateau_monitor, "frequency": self.trainer.check_val_every_n_epoch or 1}
        return {"optimizer": optimizer, "lr_scheduler": config}

    def _total_steps(self) -> int:
        steps = self.trainer.estimated_stepping_batches
        if not 0 < steps < float("inf"):
            raise UsageError(
                "This scheduler spans the whole run, and the run has no fixed length. "
                "Set trainer.max_epochs or trainer.max_steps, or choose scheduler=none."
            )
        return int(steps)
