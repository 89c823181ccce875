"""Which batch hooks may read the batch. The ranks must meet after those, and save that time after the others."""

import inspect
import os
from typing import Any

from lockstep.lightning_api import pl

_LIGHTNING = os.path.dirname(inspect.getfile(pl)) + os.sep


class Readers(dict[str, bool]):
    """By hook, whether code on any rank might read the batch or draw random numbers in it. All ranks ask together."""

    def __init__(self, trainer: Any) -> None:
        super().__init__()
        self._trainer = trainer

    def __missing__(self, hook: str) -> bool:
        trainer = self._trainer
        own = not all(_is_harmless(each, hook) for each in (*trainer.callbacks, trainer.lightning_module))
        return self.setdefault(hook, any(trainer.strategy.group.exchange(f"the listeners to {hook}", own)))


def _is_harmless(owner: Any, hook: str) -> bool:
    if isinstance(owner, pl.callbacks.ProgressBar) or vars(type(owner)).get("reads_batches") is False:
        return True
    return is_lightnings(owner, hook) and not isinstance(owner, pl.callbacks.BasePredictionWriter)


def is_lightnings(owner: Any, name: str) -> bool:
    """By file and not by `__module__`, which `functools.wraps` copies to a wrapper."""
    method = getattr(owner, name, None)
    if inspect.ismethod(method) and inspect.isfunction(method.__func__):
        return method.__code__.co_filename.startswith(_LIGHTNING)
    return not callable(method)
