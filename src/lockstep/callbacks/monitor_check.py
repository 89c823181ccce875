"""Finds a monitored key that nothing logs before the first epoch is spent, not after."""

from lockstep.lightning_api import callbacks_of, pl
from lockstep.messages import UsageError, notice
from lockstep.trainer.installed import runner_of
from lockstep.trainer.loops.stopping import ResumableCheckpoint


class MonitorCheck(pl.Callback):
    """Stops the run if a callback or a scheduler monitors a key that is not logged.

    The sanity check shows what validation logs. Keys that start with "train" can only be checked after an epoch.
    """

    def on_sanity_check_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        _check(trainer, has_trained=False)

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if not trainer.enable_validation:
            _check(trainer, has_trained=False)
            notice("There is no validation, so best.ckpt holds the last weights unless a training value is monitored.")

    def on_train_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        follows_first_validation = trainer.current_epoch == trainer.check_val_every_n_epoch
        if follows_first_validation and trainer.current_epoch > 0:
            _check(trainer, has_trained=True)


def _check(trainer: pl.Trainer, has_trained: bool) -> None:
    """All ranks call this together. A key counts if any of them has logged it."""
    group = runner_of(trainer).group
    keys_by_rank = group.all_gather_object("the check of monitored keys", list(trainer.callback_metrics))
    logged = sorted(set().union(*keys_by_rank))
    for key in _monitored_keys(trainer):
        may_come_later = key.startswith("train") and not has_trained
        if key not in logged and not may_come_later:
            raise UsageError(
                f"Nothing logs the monitored key {key!r}. The model logs: {', '.join(logged) or 'nothing'}. "
                "Set monitor.key and monitor.mode, or log this key."
            )


def _monitored_keys(trainer: pl.Trainer) -> list[str]:
    keys = []
    for watcher in (*callbacks_of(trainer), *trainer.lr_scheduler_configs):
        if isinstance(watcher, ResumableCheckpoint) and not trainer.enable_validation:
            continue  # best.ckpt then holds the last weights
        key = getattr(watcher, "monitor", None)
        if key:
            keys.append(key)
    return keys
