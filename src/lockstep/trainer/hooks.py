"""Who listens to which hook. Calling one that nobody has overridden costs more than a small model's layer."""

import inspect
import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from lockstep.lightning_api import pl

# By file and not by `__module__`, which `functools.wraps` copies to a wrapper.
_DEFAULTS = {inspect.getfile(kind) for kind in (pl.Callback, pl.core.hooks.ModelHooks, pl.LightningModule)}
_LIGHTNING = os.path.dirname(inspect.getfile(pl)) + os.sep


class Listener(NamedTuple):
    """One object's method for a hook."""

    label: str  # as Lightning's profilers show it
    function: Callable
    owner: Any = None


class Listeners(dict[str, list[Listener]]):
    """By hook, the callbacks that override it, and then the module if it does. The loops clear it for each epoch."""

    def __init__(self, trainer: Any) -> None:
        super().__init__()
        self._trainer = trainer

    def __missing__(self, hook: str) -> list[Listener]:
        trainer, module = self._trainer, self._trainer.lightning_module
        found = [
            Listener(
                f"[Callback]{callback.state_key}.{hook}", partial(getattr(callback, hook), trainer, module), callback
            )
            for callback in trainer.callbacks
            if hasattr(pl.Callback, hook) and overrides(callback, hook)
        ]
        if overrides(module, hook):
            found.append(Listener(f"[LightningModule]{type(module).__name__}.{hook}", getattr(module, hook), module))
        return self.setdefault(hook, found)


def readers(trainer: Any, stage: str) -> list[Any]:
    """Those whose hooks may look at a batch or its outputs, which then have to be joined. Lightning's own do not."""
    hooks = (f"on_{stage}_batch_start", f"on_{stage}_batch_end")
    return [
        owner
        for owner in (trainer.lightning_module, *trainer.callbacks)
        if not isinstance(owner, pl.callbacks.ProgressBar)
        if not all(is_lightnings(owner, hook) for hook in hooks) or (stage == "predict" and owner in writers(trainer))
    ]


def writers(trainer: Any) -> list[Any]:
    return [each for each in trainer.callbacks if isinstance(each, pl.callbacks.BasePredictionWriter)]


def transfers_plainly(trainer: Any) -> bool:
    """Whether moving a batch to its device runs no code but Lightning's."""
    names = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
    owners = (trainer.lightning_module, trainer.datamodule)
    stock = is_lightnings(trainer.strategy, "batch_to_device") and is_unprofiled(trainer)
    return stock and not any(overrides(owner, name) for owner in owners for name in names)


def is_unprofiled(trainer: Any) -> bool:
    return type(trainer.profiler) is pl.profilers.PassThroughProfiler


def overrides(owner: Any, hook: str) -> bool:
    return callable(getattr(owner, hook, None)) and _file(owner, hook) not in _DEFAULTS


def is_lightnings(owner: Any, method: str) -> bool:
    return not callable(getattr(owner, method, None)) or _file(owner, method).startswith(_LIGHTNING)


def _file(owner: Any, name: str) -> str:
    method = getattr(owner, name)
    return method.__code__.co_filename if inspect.ismethod(method) and inspect.isfunction(method.__func__) else ""
