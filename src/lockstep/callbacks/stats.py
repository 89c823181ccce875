"""How fast a run goes, how long it waits for data, and its learning rate and gradient norm."""

import math
import time
from typing import Any

import torch
from torch import Tensor

from lockstep.lightning_api import pl
from lockstep.messages import notice
from lockstep.trainer.internals import logger_step

# The names in the progress line.
SHORT_NAMES = {
    "perf/samples_per_second": "samples/s",
    "perf/data_wait": "data_wait",
    "train/lr": "lr",
    "train/grad_norm": "grad_norm",
}
# The loop itself takes a moment between two batches. A shorter wait, in seconds, is not the loader's.
SLOW_BATCH, SLOW_RUN = 0.01, 2


class Stats(pl.Callback):
    """Logs four values every `log_every_n_steps` and at the last step. Other steps read nothing from the GPU.

    They go straight to the loggers, so that no checkpoint and no decision ever depends on a timing.
    """

    reads_batches = False  # so the ranks need not meet after its hooks. A subclass does not inherit this.

    def __init__(self) -> None:
        self.latest: dict[str, float] = {}  # for the progress line
        self._norms: dict[int, Tensor] = {}  # by optimizer, in a batch that logs
        self._rate = 0.0
        self._logs = False
        self._idle_since: float | None = None
        self._began = self._waited = self._worked = 0.0
        self._rows = 0
        self._behind = 0.0  # by how many seconds the waiting exceeds the work

    def on_train_batch_start(self, trainer: Any, *_: Any, **__: Any) -> None:
        self._began = time.perf_counter()
        self._waited += self._began - (self._idle_since or self._began)
        self._rows += trainer.strategy.runner.batch.rows
        every = trainer.log_every_n_steps
        is_last = trainer.is_last_batch and trainer.current_epoch + 1 == trainer.max_epochs
        is_last |= 0 < trainer.max_steps <= trainer.global_step + len(trainer.optimizers)
        self._logs = bool(every) and (is_last or (logger_step(trainer) + 1) % every == 0)
        self._norms = {}

    def on_before_optimizer_step(self, trainer: pl.Trainer, pl_module: pl.LightningModule, optimizer: Any) -> None:
        """The gradients are accumulated and unscaled by now, and not yet clipped."""
        if self._logs:
            if not self._norms:
                self._rate = float(optimizer.param_groups[0]["lr"])
            self._norms[id(optimizer)] = _gradient_norm(optimizer)

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any, **__: Any) -> None:
        norms = [float(norm) for norm in self._norms.values()]  # before the clock is read, since it waits for the GPU
        worked = time.perf_counter() - self._began
        self._worked += worked
        self._notice_slow_loader(self._began - (self._idle_since or self._began), worked)
        if norms:
            seconds = self._waited + self._worked
            values = (self._rows / seconds, self._waited / seconds, self._rate, math.hypot(*norms))
            self.latest = dict(zip(SHORT_NAMES, values, strict=True))
            for logger in trainer.loggers:
                logger.log_metrics(self.latest | {"epoch": trainer.current_epoch}, logger_step(trainer))
            self._rows, self._waited, self._worked = 0, 0.0, 0.0
        self._idle_since = time.perf_counter()

    def _skip_this_gap(self, *_: Any) -> None:
        """The time until the next batch goes to something other than loading it."""
        self._idle_since = None

    on_validation_end = on_train_epoch_end = on_save_checkpoint = _skip_this_gap  # type: ignore[assignment]

    def _notice_slow_loader(self, waited: float, worked: float) -> None:
        self._behind += (waited if waited > SLOW_BATCH else 0) - worked
        if self._behind > SLOW_RUN:
            notice(
                "This run spends most of its time waiting for data. Raise data.num_workers, up to the number of cores "
                "for each device, or put the data on a faster disk.",
                once=True,
            )


def _gradient_norm(optimizer: torch.optim.Optimizer) -> Tensor:
    found = [each.grad for group in optimizer.param_groups for each in group["params"] if each.grad is not None]
    norm: Any = torch.nn.utils.get_total_norm([each.coalesce().values() if each.is_sparse else each for each in found])
    return norm.full_tensor() if hasattr(norm, "full_tensor") else norm  # under fsdp each rank holds a part
