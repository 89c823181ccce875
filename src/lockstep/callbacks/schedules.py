"""Learning-rate schedules: saying how they step, and rebuilding one when a resume changes the run's length."""

import warnings
from copy import deepcopy
from typing import Any

from lockstep.lightning_api import pl
from lockstep.messages import UsageError, notice
from lockstep.module import LENGTH_ARGUMENTS, Module

IDLE_STEPS = 3  # a warm-up may begin with one step at a rate of 0


class CheckSchedules(pl.Callback):
    """Says when each scheduler steps, and speaks up about settings that leave the model untrained or go unused."""

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if isinstance(pl_module, Module):
            parts = pl_module.optimized_parts
            for name in pl_module.make_optimizer_for.keys() - set(parts):
                known = f"Its parts are {', '.join(parts)}" if parts else "It does not call optimizers_for"
                raise UsageError(f"optimizer.parts.{name} is no part of {type(pl_module).__name__}. {known}.")
        else:
            notice(f"{type(pl_module).__name__} makes its own optimizer, so only the options under model reach it.")
        for each in trainer.lr_scheduler_configs:
            when = f"after each {each.interval}" if pl_module.automatic_optimization else "when the model steps it"
            notice(f"{type(each.scheduler).__name__} sets the learning rate {when}.", once=True)

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._first_step = trainer.global_step
        self._hooks = []
        for each in trainer.lr_scheduler_configs:
            self._hooks.append(each.scheduler.optimizer.register_step_pre_hook(_IdleRate(each.interval)))

    def on_train_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._check_stepped(trainer, pl_module)

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._check_stepped(trainer, pl_module)
        while self._hooks:
            self._hooks.pop().remove()

    def _check_stepped(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        unmoved = any(getattr(each.scheduler, "last_epoch", None) == 0 for each in trainer.lr_scheduler_configs)
        if unmoved and not module.automatic_optimization and trainer.global_step > self._first_step:
            notice(
                f"Warning: {type(module).__name__} optimises manually and has not stepped its scheduler, so the rate "
                "stays at its first value. Call step() on each of self.lr_schedulers(), or choose scheduler=none.",
                once=True,
            )


class _IdleRate:
    """An optimizer's hook that warns of several steps in a row at a rate of 0."""

    def __init__(self, interval: str) -> None:
        self.interval, self.idle = interval, 0

    def __call__(self, optimizer: Any, *_arguments: Any) -> None:
        self.idle = 0 if any(group["lr"] for group in optimizer.param_groups) else self.idle + 1
        if self.idle == IDLE_STEPS:
            fix = "If it counts steps, set scheduler.interval=step" if self.interval == "epoch" else "Check its length"
            notice(
                f"Warning: the learning rate has been 0 for {IDLE_STEPS} steps, so nothing is being learned. "
                f"The scheduler moves after each {self.interval}. {fix}.",
                once=True,
            )


class RebuildSchedules(pl.Callback):
    """A checkpoint's scheduler has the old length. This replays a new one up to the same step."""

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
