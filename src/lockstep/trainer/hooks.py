"""Lightning calls the hooks. This keeps the ranks together around them, and saves time on those that do nothing."""

import inspect
import os
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any, NamedTuple

from lockstep.lightning_api import pl
from lockstep.trainer.internals import replace_method

_LIGHTNING = os.path.dirname(inspect.getfile(pl)) + os.sep
_EMPTY_HOOKS = (inspect.getfile(pl.Callback), inspect.getfile(pl.core.hooks.ModelHooks))
_OF_EACH_STEP = """
    on_train_batch_start on_before_zero_grad on_before_backward on_after_backward on_before_optimizer_step
    on_train_batch_end
""".split()


def pass_over_empty(trainer: Any, undo: ExitStack) -> None:
    """Lightning passes over a callback's hook that is None, and otherwise calls it inside a profiler's context."""
    if type(trainer.profiler) is not pl.profilers.PassThroughProfiler:
        return
    replace_method(trainer.profiler, "profile", nullcontext, undo)
    # Only in our own callbacks, since a user's might call such a hook itself.
    for callback in (each for each in trainer.callbacks if type(each).__module__.startswith("lockstep.")):
        for hook in _OF_EACH_STEP:
            if _file(callback, hook) == inspect.getfile(pl.Callback):
                replace_method(callback, hook, None, undo)


class SkipTogether:
    """Takes the place of a module's `on_train_batch_start`. If that returns -1 on any rank, all end the epoch."""

    def __init__(self, module: pl.LightningModule, on_any_rank: Callable[[bool], bool]) -> None:
        self._hook = module.on_train_batch_start
        self._on_any_rank = on_any_rank

    def __call__(self, *arguments: Any) -> int | None:
        return -1 if self._on_any_rank(self._hook(*arguments) == -1) else None

    def __reduce__(self) -> Any:
        """A callback may copy the module meanwhile. The copy gets the module's own hook."""
        return self._hook.__reduce__()


class Use(NamedTuple):
    """What a hook's code might do on some rank."""

    reads: bool  # the batch. Lightning's own callbacks may, through a function that the user gave them.
    writes: bool  # to the module or a generator


class Uses(dict[str, Use]):
    """By hook. All ranks ask together."""

    def __init__(self, trainer: Any) -> None:
        super().__init__()
        self._trainer = trainer

    def __missing__(self, hook: str) -> Use:
        trainer = self._trainer
        owners = [each for each in (*trainer.callbacks, trainer.lightning_module) if _has_code(each, hook)]
        own = Use(bool(owners), not all(is_lightnings(each, hook) for each in owners))
        reads, writes = zip(*trainer.strategy.group.all_gather_object(f"the uses of {hook}", own), strict=True)
        return self.setdefault(hook, Use(any(reads), any(writes)))


def _has_code(owner: Any, hook: str) -> bool:
    if vars(type(owner)).get("reads_batches") is False or not callable(getattr(owner, hook, None)):
        return False
    return _file(owner, hook) not in _EMPTY_HOOKS


def is_lightnings(owner: Any, name: str) -> bool:
    return not callable(getattr(owner, name, None)) or _file(owner, name).startswith(_LIGHTNING)


def _file(owner: Any, name: str) -> str:
    """Not `__module__`, which `functools.wraps` copies to a wrapper."""
    method = getattr(owner, name)
    return method.__code__.co_filename if inspect.ismethod(method) and inspect.isfunction(method.__func__) else ""
