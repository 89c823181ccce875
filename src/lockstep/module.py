"""The base class of a model."""

import inspect
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from lockstep.messages import UsageError
from lockstep.trainer.checkpointing.partial_checkpoints import Pretrained

# A scheduler that takes one of these arguments spans the whole run.
LENGTH_ARGUMENTS = ("total_steps", "T_max", "num_training_steps")


class Module(Pretrained):
    """A LightningModule whose optimizer and scheduler come from the config.

    Write `training_step`, `evaluation_step` and `predict_step` as for one device, and load any starting weights
    in `load_pretrained`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.make_optimizer: Callable[..., Optimizer] = partial(torch.optim.AdamW, lr=1e-3)
        self.make_optimizer_for: dict[str, Callable[..., Optimizer]] = {}  # the parts with settings of their own
        self.make_scheduler: Callable[..., LRScheduler] | None = None
        self.scheduler_interval: Literal["step", "epoch"] | None = None  # None goes by the scheduler's arguments
        self.plateau_monitor = "val/loss"
        self.optimized_parts: tuple[str, ...] = ()  # the names that `optimizers_for` was given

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
        return optimizer if self.make_scheduler is None else self._with_scheduler(optimizer)

    def optimizers_for(self, **parts: nn.Module | Iterable[Tensor]) -> list[dict[str, Any]]:
        """What `configure_optimizers` returns for manual optimisation: an optimizer for each part, in this order.

        Each has the config's `optimizer` settings, changed by `optimizer.parts.NAME`, and a scheduler of its own.
        """
        self.optimized_parts = tuple(parts)
        optimizers = []
        for name, part in parts.items():
            make = self.make_optimizer_for.get(name, self.make_optimizer)
            optimizers.append(self._with_scheduler(make(part.parameters() if isinstance(part, nn.Module) else part)))
        return optimizers

    def _with_scheduler(self, optimizer: Optimizer) -> dict[str, Any]:
        if self.make_scheduler is None:
            return {"optimizer": optimizer}
        accepted = inspect.signature(self.make_scheduler).parameters
        given = getattr(self.make_scheduler, "keywords", {})
        counts_steps = any(name in LENGTH_ARGUMENTS or "steps" in name.split("_") for name in accepted)
        interval = self.scheduler_interval or ("step" if counts_steps else "epoch")

        filled: dict[str, Any] = {
            name: self._length(interval) for name in LENGTH_ARGUMENTS if name in accepted and given.get(name) is None
        }
        if self.make_optimizer_for and given.get("max_lr", 0) == getattr(self.make_optimizer, "keywords", {}).get("lr"):
            filled["max_lr"] = optimizer.defaults["lr"]  # `max_lr: ${optimizer.lr}` means each part's own rate
        if "optimizer" in list(accepted)[1:]:  # as in Hugging Face's get_scheduler(name, optimizer)
            scheduler = self.make_scheduler(optimizer=optimizer, **filled)
        else:
            scheduler = self.make_scheduler(optimizer, **filled)

        config: dict[str, Any] = {"scheduler": scheduler, "interval": interval}
        if isinstance(scheduler, ReduceLROnPlateau) and self.automatic_optimization:
            frequency = self.trainer.check_val_every_n_epoch if interval == "epoch" else 1
            config |= {"monitor": self.plateau_monitor, "frequency": frequency or 1}
        return {"optimizer": optimizer, "lr_scheduler": config}

    def _length(self, interval: str) -> int:
        """How often the scheduler steps in the whole run."""
        length = self.trainer.estimated_stepping_batches if interval == "step" else self.trainer.max_epochs or -1
        if not 0 < length < float("inf"):
            limit = "trainer.max_steps, or trainer.max_epochs unless the data is a stream"
            raise UsageError(
                "This scheduler spans the whole run, and the run has no fixed length. "
                f"Set {limit if interval == 'step' else 'trainer.max_epochs'}, or choose scheduler=none."
            )
        return int(length)
