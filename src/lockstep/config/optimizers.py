"""Gives a `lockstep.Module` the config's optimizer and scheduler."""

from collections.abc import Callable

import torch
from torch import nn
from torch.optim import Optimizer

from lockstep import Module, UsageError
from lockstep.config.objects import arguments_of, instantiate, locate
from lockstep.run_folder.plain import Config


def configure(model: Module, config: Config) -> None:
    _set_optimizers(model, config["optimizer"])
    _set_scheduler(model, config.get("scheduler") or {})
    model.plateau_monitor = config["monitor"]["key"]


def _set_optimizers(model: Module, section: Config) -> None:
    shared = {key: value for key, value in section.items() if key != "parts"}
    model.make_optimizer = _optimizer_maker("optimizer", shared)
    for name, own in (section.get("parts") or {}).items():
        if not isinstance(own, dict):
            raise UsageError(f"optimizer.parts.{name} holds settings. Write optimizer.parts.{name}.lr=VALUE.")
        # A part with a class of its own takes none of the shared settings, which that class may not have.
        inherited = {"_partial_": True} if "_target_" in own else shared
        model.make_optimizer_for[name] = _optimizer_maker(f"optimizer.parts.{name}", inherited | own)


def _optimizer_maker(key: str, section: Config) -> Callable[..., Optimizer]:
    """Return the function that makes the optimizer. It is tried once, so that a wrong setting shows now."""
    make = instantiate(key, section)
    try:
        make([nn.Parameter(torch.zeros(1, 1))])
    except (ValueError, TypeError, RuntimeError) as error:
        raise UsageError(f"The settings of {key} are not valid: {error}") from error
    return make


def _set_scheduler(model: Module, section: Config) -> None:
    if "_target_" not in section:
        return
    section = dict(section)
    if "interval" not in arguments_of(locate("scheduler", section["_target_"])).named:  # else it is the class's own
        model.scheduler_interval = section.pop("interval", None)
        if model.scheduler_interval not in (None, "step", "epoch"):
            raise UsageError(f"scheduler.interval={model.scheduler_interval} is not valid. It must be step or epoch.")
    model.make_scheduler = instantiate("scheduler", section)
