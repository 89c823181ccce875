"""Learning-rate schedules that span a run, when a resume changes its length."""

import warnings
from copy import deepcopy
from typing import Any

from lockstep.lightning_api import pl
from lockstep.messages import notice
from lockstep.module import LENGTH_ARGUMENTS


class RebuildSchedules(pl.Callback):
    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """The schedulers are new here. The checkpoint's states come next."""
        schedulers = [each.scheduler for each in trainer.lr_scheduler_configs]
        self._fresh = [
            (deepcopy(each.state_dict()), [*map(_options, each.optimizer.param_groups)]) for each in schedulers
        ]

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        for each, (state, groups) in zip(trainer.lr_scheduler_configs, self._fresh, strict=True):
            if any(state.get(key) != getattr(each.scheduler, key, None) for key in LENGTH_ARGUMENTS):
                _rebuild(each.scheduler, state, groups)


def _options(group: dict) -> dict:
    return deepcopy({key: value for key, value in group.items() if key != "params"})


def _rebuild(scheduler: Any, fresh_state: dict, fresh_groups: list[dict]) -> None:
    steps = scheduler.last_epoch
    scheduler.load_state_dict(fresh_state)
    for group, fresh in zip(scheduler.optimizer.param_groups, fresh_groups, strict=True):
        group.update(fresh)
    with warnings.catch_warnings(action="ignore"):  # about stepping before the optimizer has
        for _ in range(steps):
            scheduler.step()
    notice(f"The run has a new length, so its {type(scheduler).__name__} schedule is rebuilt from step {steps} on.")
