"""Who listens to which hook. Calling one that nobody has overridden costs more than a small model's layer."""

from typing import Any

from pytorch_lightning.callbacks import BasePredictionWriter, ProgressBar

_EMPTY = ("pytorch_lightning.callbacks.callback", "pytorch_lightning.core.hooks", "pytorch_lightning.core.module")


def _home(owner: Any, hook: str) -> str:
    return str(getattr(getattr(owner, hook), "__module__", "")) if hasattr(owner, hook) else _EMPTY[0]


class Heard(dict):
    """Whether the module or any callback overrides a hook."""

    def __init__(self, trainer: Any) -> None:
        super().__init__()
        self._owners = [trainer.lightning_module, *trainer.callbacks]

    def __missing__(self, hook: str) -> bool:
        return self.setdefault(hook, any(_home(owner, hook) not in _EMPTY for owner in self._owners))


def reads_batches(trainer: Any, stage: str) -> bool:
    """Whether a hook may look at the batch or the outputs, which then have to be joined. Lightning's own do not."""
    owners = [trainer.lightning_module, *(each for each in trainer.callbacks if not isinstance(each, ProgressBar))]
    if stage == "predict" and any(isinstance(owner, BasePredictionWriter) for owner in owners):
        return True
    homes = [_home(owner, f"on_{stage}_batch_{edge}") for owner in owners for edge in ("start", "end")]
    return any(not home.startswith("pytorch_lightning.") for home in homes)
