"""An exponential moving average of the weights."""

import torch
from torch import Tensor

from lockstep.lightning_api import pl
from lockstep.messages import UsageError


class EMA(pl.callbacks.WeightAveraging):
    """Validation, the test and a checkpoint's `state_dict` have the averaged weights. Training goes on with its own.

    After n steps the decay is at most (1 + n) / (10 + n), or a short run would keep its random first weights.
    """

    def __init__(self, decay: float = 0.999) -> None:
        if not 0 <= decay < 1:
            raise UsageError(f"callbacks.ema.decay={decay} is not valid. It must be at least 0, and below 1.")
        super().__init__(multi_avg_fn=self._average)
        self.decay = decay

    @torch.no_grad()
    def _average(self, averages: list[Tensor], currents: list[Tensor], count: Tensor) -> None:
        """Update the `averages` in place. torch calls this once for each device and dtype, with the steps so far."""
        if not averages[0].is_floating_point():  # such as BatchNorm's count of batches
            for average, current in zip(averages, currents, strict=True):
                average.copy_(current)
            return
        steps = int(count)
        decay = min(self.decay, (1 + steps) / (10 + steps))
        update = torch.optim.swa_utils.get_ema_multi_avg_fn(decay)
        update(averages, currents, count)
        # An infinite value, as in an attention mask, has no average. The norm finds one in few operations.
        if not torch.nn.utils.get_total_norm(averages).isfinite():
            for average, current in zip(averages, currents, strict=True):
                torch.where(average.isfinite(), average, current, out=average)

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if stage == "fit":  # the copy is made before Lightning gives the model its precision and its device
            trainer.precision_plugin.convert_module(pl_module)
            self._device = trainer.strategy.root_device
        super().setup(trainer, pl_module, stage)

    # Lightning swaps the averages in and out around a validation. Before the first step there is no average, and the
    # copy may lack the starting weights.

    def on_validation_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.global_step:
            super().on_validation_epoch_start(trainer, pl_module)

    def on_validation_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.global_step:
            super().on_validation_epoch_end(trainer, pl_module)
