"""Who listens to which hook. Calling one that nobody has overridden costs more than a small model's layer."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from pytorch_lightning.callbacks import BasePredictionWriter, ProgressBar

_EMPTY = ("pytorch_lightning.callbacks.callback", "pytorch_lightning.core.hooks", "pytorch_lightning.core.module")


class Listener(NamedTuple):
    label: str  # as Lightning's profilers show it
    function: Callable


class Listeners(dict[str, list[Listener]]):
    """By hook, the callbacks that override it, and then the module if it does."""

    def __init__(self, trainer: Any) -> None:
        super().__init__()
        self._trainer = trainer

    def __missing__(self, hook: str) -> list[Listener]:
        trainer, module = self._trainer, self._trainer.lightning_module
        found = [
            Listener(f"[Callback]{callback.state_key}.{hook}", partial(getattr(callback, hook), trainer, module))
            for callback in trainer.callbacks
            if _home(callback, hook) not in _EMPTY
        ]
        if _home(module, hook) not in _EMPTY:
            found.append(Listener(f"[LightningModule]{type(module).__name__}.{hook}", getattr(module, hook)))
        return self.setdefault(hook, found)


def readers(trainer: Any, stage: str) -> list[Any]:
    """Those whose hooks may look at a batch or its outputs, which then have to be joined. Lightning's own do not."""
    hooks = (f"on_{stage}_batch_start", f"on_{stage}_batch_end")
    return [
        owner
        for owner in (trainer.lightning_module, *trainer.callbacks)
        if not isinstance(owner, ProgressBar)
        if any(not _home(owner, hook).startswith("pytorch_lightning.") for hook in hooks)
        or (stage == "predict" and isinstance(owner, BasePredictionWriter))
    ]


def _home(owner: Any, hook: str) -> str:
    function = getattr(owner, hook, None)
    return str(getattr(function, "__module__", "")) if callable(function) else _EMPTY[0]
