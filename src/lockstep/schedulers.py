"""Learning-rate schedules that torch lacks."""

import math

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lockstep.messages import UsageError


class WarmupCosine(LRScheduler):
    """Rises in a line to the optimizer's rate, then falls along half a cosine to `eta_min`.

    `warmup` is a share of `total_steps` if it is below 1, and else a number of steps. The first rate is above 0.
    """

    def __init__(self, optimizer: Optimizer, total_steps: int, warmup: float = 0.05, eta_min: float = 0.0) -> None:
        if warmup < 0 or (warmup >= 1 and not isinstance(warmup, int)):
            raise UsageError(f"scheduler.warmup={warmup} is not valid. Give a share below 1, or a whole number.")
        self.total_steps = total_steps
        self.eta_min = eta_min
        self.warmup_steps = warmup
        if warmup < 1:
            self.warmup_steps = math.ceil(warmup * total_steps)
        super().__init__(optimizer)

    def get_lr(self) -> list[float | Tensor]:
        step = self.last_epoch  # torch's name for the number of calls of `step`
        if step < self.warmup_steps:
            return [peak * (step + 1) / self.warmup_steps for peak in self.base_lrs]
        falling_steps = max(1, self.total_steps - self.warmup_steps)
        progress = min(1, (step - self.warmup_steps) / falling_steps)
        cosine = math.cos(math.pi * progress)
        return [self.eta_min + (peak - self.eta_min) * (1 + cosine) / 2 for peak in self.base_lrs]
