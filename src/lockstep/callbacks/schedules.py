"""Learning-rate schedules: saying how they step, and rebuilding one when a resume changes the run's length."""

import warnings
from copy import deepcopy
from typing import NamedTuple

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.hooks import RemovableHandle

from lockstep.lightning_api import pl
from lockstep.messages import UsageError, notice
from lockstep.module import LENGTH_ARGUMENTS, Module

IDLE_STEPS = 3  # at a rate of 0, before a warning. A warm-up may begin with one such step.


class CheckSchedules(pl.Callback):
    """Says when each scheduler steps, and warns of settings that leave the model untrained or go unused."""

    def __init__(self) -> None:
        self._first_step = 0  # of this run, which may be a resumed one
        self._hooks: list[RemovableHandle] = []

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if isinstance(pl_module, Module):
            _refuse_unknown_parts(pl_module)
        else:
            notice(f"{type(pl_module).__name__} makes its own optimizer, so only the options under model reach it.")
        for config in trainer.lr_scheduler_configs:
            when = f"after each {config.interval}" if pl_module.automatic_optimization else "when the model steps it"
            notice(f"{type(config.scheduler).__name__} sets the learning rate {when}.", once=True)

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._first_step = trainer.global_step
        self._hooks = [
            config.scheduler.optimizer.register_step_pre_hook(_ZeroRateWarning(config.interval))
            for config in trainer.lr_scheduler_configs
        ]

    def on_train_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._warn_if_never_stepped(trainer, pl_module)

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._warn_if_never_stepped(trainer, pl_module)
        while self._hooks:
            self._hooks.pop().remove()

    def _warn_if_never_stepped(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        if module.automatic_optimization or trainer.global_step <= self._first_step:
            return
        if any(getattr(config.scheduler, "last_epoch", None) == 0 for config in trainer.lr_scheduler_configs):
            notice(
                f"Warning: {type(module).__name__} optimises manually and has not stepped its scheduler, so the rate "
                "stays at its first value. Call step() on each of self.lr_schedulers(), or choose scheduler=none.",
                once=True,
            )


def _refuse_unknown_parts(module: Module) -> None:
    """Refuse optimizer settings for a part that the module has not passed to `optimizers_for`."""
    parts = module.optimized_parts
    for name in module.make_optimizer_for:
        if name not in parts:
            known = f"Its parts are {', '.join(parts)}" if parts else "It does not call optimizers_for"
            raise UsageError(f"optimizer.parts.{name} is no part of {type(module).__name__}. {known}.")


class _ZeroRateWarning:
    """An optimizer's hook that warns of several steps in a row at a rate of 0. `interval` is its scheduler's."""

    def __init__(self, interval: str) -> None:
        self._interval = interval
        self._idle_steps = 0

    def __call__(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        if any(group["lr"] for group in optimizer.param_groups):
            self._idle_steps = 0
            return
        self._idle_steps += 1
        if self._idle_steps == IDLE_STEPS:
            fix = "If it counts steps, set scheduler.interval=step" if self._interval == "epoch" else "Check its length"
            notice(
                f"Warning: the learning rate has been 0 for {IDLE_STEPS} steps, so nothing is being learned. "
                f"The scheduler moves after each {self._interval}. {fix}.",
                once=True,
            )


class _Start(NamedTuple):
    """A scheduler before its first step."""

    state: dict[str, object]
    group_options: list[dict[str, object]]  # of its optimizer's parameter groups, such as their rates

    @classmethod
    def of(cls, scheduler: LRScheduler) -> "_Start":
        options = []
        for group in scheduler.optimizer.param_groups:
            options.append(deepcopy({key: value for key, value in group.items() if key != "params"}))
        return cls(deepcopy(scheduler.state_dict()), options)


class RebuildSchedules(pl.Callback):
    """Fits the schedulers of a resumed run to its new length.

    A checkpoint's scheduler has the old length. This replays a new one up to the same step.
    """

    def __init__(self) -> None:
        self._starts: list[_Start] = []

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        # The schedulers are new here. Lightning loads the checkpoint's states next.
        self._starts = [_Start.of(config.scheduler) for config in trainer.lr_scheduler_configs]

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        for config, start in zip(trainer.lr_scheduler_configs, self._starts, strict=True):
            if any(start.state.get(key) != getattr(config.scheduler, key, None) for key in LENGTH_ARGUMENTS):
                _replay(config.scheduler, start)


def _replay(scheduler: LRScheduler, start: _Start) -> None:
    steps = scheduler.last_epoch
    scheduler.load_state_dict(start.state)
    for group, options in zip(scheduler.optimizer.param_groups, start.group_options, strict=True):
        group.update(options)
    with warnings.catch_warnings(action="ignore"):  # about stepping before the optimizer has
        for _ in range(steps):
            scheduler.step()
    notice(f"The run has a new length, so its {type(scheduler).__name__} schedule is rebuilt from step {steps} on.")
