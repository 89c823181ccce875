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
        self._read: dict[str, bool] = {}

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

    def clear(self) -> None:
        super().clear()
        self._read.clear()

    def may_read(self, hook: str) -> bool:
        """Whether a listener on any rank might read the batch or draw random numbers. All ranks ask together."""
        if hook not in self._read:
            own = not all(_is_harmless(each.owner, hook) for each in self[hook])
            self._read[hook] = any(self._trainer.strategy.group.exchange(f"the listeners to {hook}", own))
        return self._read[hook]


def _is_harmless(owner: Any, hook: str) -> bool:
    if isinstance(owner, pl.callbacks.ProgressBar) or vars(type(owner)).get("reads_batches") is False:
        return True
    return is_lightnings(owner, hook) and not isinstance(owner, pl.callbacks.BasePredictionWriter)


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
