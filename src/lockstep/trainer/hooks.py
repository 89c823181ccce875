"""Finds out which hooks have code, so that those that do nothing cost no time and no exchange between the ranks."""

import inspect
import os
from contextlib import ExitStack, nullcontext
from typing import NamedTuple

from lockstep.lightning_api import callbacks_of, pl, profiler_of
from lockstep.patches import patch
from lockstep.trainer.installed import strategy_of

_LIGHTNING_FOLDER = os.path.dirname(inspect.getfile(pl)) + os.sep
_FILES_OF_EMPTY_HOOKS = (inspect.getfile(pl.Callback), inspect.getfile(pl.core.hooks.ModelHooks))
_HOOKS_OF_EACH_STEP = """
    on_train_batch_start on_before_zero_grad on_before_backward on_after_backward on_before_optimizer_step
    on_train_batch_end
""".split()


def skip_empty_hooks(trainer: pl.Trainer, undo: ExitStack) -> None:
    """Save the time that Lightning spends on each step's empty hooks, unless the run is profiled.

    Lightning skips a callback's hook that is None, and otherwise calls it inside the profiler's context.
    """
    profiler = profiler_of(trainer)
    if type(profiler) is not pl.profilers.PassThroughProfiler:
        return
    patch(profiler, "profile", nullcontext, undo)
    for callback in callbacks_of(trainer):
        if not type(callback).__module__.startswith("lockstep."):  # a user's callback might call such a hook itself
            continue
        for hook in _HOOKS_OF_EACH_STEP:
            if _file_of(callback, hook) == inspect.getfile(pl.Callback):
                patch(callback, hook, None, undo)


class Use(NamedTuple):
    """What a hook's code might do on some rank."""

    reads: bool  # the batch. Lightning's own callbacks may, through a function that the user gave them.
    writes: bool  # to the module or a generator


class Uses(dict[str, Use]):
    """The `Use` of each hook, by its name. The first look-up of a name is an exchange, so all ranks ask together."""

    def __init__(self, trainer: pl.Trainer) -> None:
        super().__init__()
        self._trainer = trainer

    def __missing__(self, hook: str) -> Use:
        trainer = self._trainer
        owners = [owner for owner in (*callbacks_of(trainer), trainer.lightning_module) if _has_code(owner, hook)]
        own = Use(reads=bool(owners), writes=not all(is_lightnings(owner, hook) for owner in owners))
        everyones = strategy_of(trainer).group.all_gather_object(f"the uses of {hook}", own)
        self[hook] = Use(reads=any(use.reads for use in everyones), writes=any(use.writes for use in everyones))
        return self[hook]


def is_lightnings(owner: object, hook: str) -> bool:
    """Whether the owner's hook runs no code but Lightning's."""
    if not callable(getattr(owner, hook, None)):
        return True
    return _file_of(owner, hook).startswith(_LIGHTNING_FOLDER)


def _has_code(owner: object, hook: str) -> bool:
    if vars(type(owner)).get("reads_batches") is False:  # the class itself must say so, since a subclass may read them
        return False
    return callable(getattr(owner, hook, None)) and _file_of(owner, hook) not in _FILES_OF_EMPTY_HOOKS


def _file_of(owner: object, name: str) -> str:
    """Return the file of a method's code, or "" for another callable. `functools.wraps` would fake `__module__`."""
    method = getattr(owner, name)
    if inspect.ismethod(method) and inspect.isfunction(method.__func__):
        return method.__func__.__code__.co_filename
    return ""
