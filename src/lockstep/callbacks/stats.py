"""How fast a run goes, how long it waits for data, and its learning rate and gradient norm."""

import math
import time

import torch
from torch import Tensor
from torch.optim import Optimizer

from lockstep.lightning_api import pl
from lockstep.messages import notice
from lockstep.trainer.installed import runner_of
from lockstep.trainer.internals import logger_step

# The logged keys, with their names in the progress line.
SHORT_NAMES = {
    "perf/samples_per_second": "samples/s",
    "perf/data_wait": "data_wait",
    "train/lr": "lr",
    "train/grad_norm": "grad_norm",
}
SHORTEST_WAIT = 0.01  # seconds. The loop itself takes a moment between batches, so a shorter wait is not the loader's.
SLOW_LOADER = 2  # seconds by which the waiting must exceed the work before the user is told


class Stats(pl.Callback):
    """Logs four values every `log_every_n_steps` and at the last step. Other steps read nothing from the GPU.

    They go straight to the loggers, so that no checkpoint and no decision ever depends on a timing.
    """

    # Its hooks never look at the batch, so the ranks need not synchronise after them. A subclass does not inherit this.
    reads_batches = False

    def __init__(self) -> None:
        self.latest: dict[str, float] = {}  # for the progress line

        # Of the batch under way
        self._logs_this_batch = False
        self._began_at = 0.0
        self._waited = 0.0  # seconds since the batch before
        self._rate = 0.0  # of the first optimizer that steps
        self._norms: dict[int, Tensor] = {}  # by the optimizer's id, if this batch logs

        # Since the last batch that logged
        self._rows = 0
        self._seconds_waited = 0.0
        self._seconds_worked = 0.0

        self._idle_since: float | None = None  # None if something other than loading has happened since the last batch
        self._excess_wait = 0.0  # seconds by which the whole run's waiting exceeds its work

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: object, batch_idx: int
    ) -> None:
        self._began_at = time.perf_counter()
        self._waited = 0.0
        if self._idle_since is not None:
            self._waited = self._began_at - self._idle_since
        self._seconds_waited += self._waited
        self._rows += runner_of(trainer).batch.rows
        self._logs_this_batch = _is_logging_step(trainer)
        self._norms = {}

    def on_before_optimizer_step(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, optimizer: Optimizer
    ) -> None:
        # The gradients are accumulated and unscaled by now, and not yet clipped.
        if not self._logs_this_batch:
            return
        if not self._norms:
            self._rate = float(optimizer.param_groups[0]["lr"])
        self._norms[id(optimizer)] = _gradient_norm(optimizer)

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, outputs: object, batch: object, batch_idx: int
    ) -> None:
        norms = [float(norm) for norm in self._norms.values()]  # before the clock is read, since it waits for the GPU
        worked = time.perf_counter() - self._began_at
        self._seconds_worked += worked
        self._notice_slow_loader(worked)
        if norms:
            self._log(trainer, math.hypot(*norms))
        self._idle_since = time.perf_counter()

    # After these three, the time until the next batch has gone to something other than loading it.

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._idle_since = None

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._idle_since = None

    def on_save_checkpoint(self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: object) -> None:
        self._idle_since = None

    def _log(self, trainer: pl.Trainer, gradient_norm: float) -> None:
        seconds = self._seconds_waited + self._seconds_worked
        self.latest = {
            "perf/samples_per_second": self._rows / seconds,
            "perf/data_wait": self._seconds_waited / seconds,
            "train/lr": self._rate,
            "train/grad_norm": gradient_norm,
        }
        for logger in trainer.loggers:
            logger.log_metrics(self.latest | {"epoch": trainer.current_epoch}, logger_step(trainer))
        self._rows = 0
        self._seconds_waited = 0.0
        self._seconds_worked = 0.0

    def _notice_slow_loader(self, worked: float) -> None:
        if self._waited > SHORTEST_WAIT:
            self._excess_wait += self._waited
        self._excess_wait -= worked
        if self._excess_wait > SLOW_LOADER:
            notice(
                "This run spends most of its time waiting for data. Raise data.num_workers, up to the number of cores "
                "for each device, or put the data on a faster disk.",
                once=True,
            )


def _is_logging_step(trainer: pl.Trainer) -> bool:
    """Whether the batch that is about to start is one at which Lightning logs, or is the run's last."""
    interval = trainer.log_every_n_steps  # type: ignore[attr-defined]
    if not interval:
        return False
    ends_last_epoch = trainer.is_last_batch and trainer.current_epoch + 1 == trainer.max_epochs
    reaches_max_steps = 0 < trainer.max_steps <= trainer.global_step + len(trainer.optimizers)
    return ends_last_epoch or reaches_max_steps or (logger_step(trainer) + 1) % interval == 0


def _gradient_norm(optimizer: Optimizer) -> Tensor:
    gradients = []
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            gradient = parameter.grad
            if gradient is None:
                continue
            if gradient.is_sparse:
                gradient = gradient.coalesce().values()
            gradients.append(gradient)
    norm = torch.nn.utils.get_total_norm(gradients)
    if hasattr(norm, "full_tensor"):  # a DTensor: under fsdp each rank holds a part
        return norm.full_tensor()
    return norm
