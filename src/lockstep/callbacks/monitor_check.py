"""Finds a monitored key that nothing logs before the first epoch is spent, not after."""

from typing import Any

from lockstep.lightning_api import pl
from lockstep.messages import UsageError, notice
from lockstep.trainer.loops.common import ResumableCheckpoint


class MonitorCheck(pl.Callback):
    """The sanity check shows what validation logs. Keys that start with "train" can only be checked after an epoch."""

    def on_sanity_check_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._check(trainer, trained=False)

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if not trainer.enable_validation:
            self._check(trainer, trained=False)
            notice("There is no validation, so best.ckpt holds the last weights unless a training value is monitored.")

    def on_train_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.current_epoch == (trainer.check_val_every_n_epoch or 0) and trainer.current_epoch:
            self._check(trainer, trained=True)

    def _check(self, trainer: Any, trained: bool) -> None:
        ranks = trainer.strategy.group.all_gather_object("the check of monitored keys", list(trainer.callback_metrics))
        logged = sorted({key for keys in ranks for key in keys})
        for watcher in (*trainer.callbacks, *trainer.lr_scheduler_configs):
            key = getattr(watcher, "monitor", None)
            excused = isinstance(watcher, ResumableCheckpoint) and not trainer.enable_validation
            if key and key not in logged and not excused and (trained or not key.startswith("train")):
                raise UsageError(
                    f"Nothing logs the monitored key {key!r}. The model logs: {', '.join(logged) or 'nothing'}. "
                    "Set monitor.key and monitor.mode, or log this key."
                )
