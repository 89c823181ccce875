"""best.ckpt and last.ckpt."""

import math
import time
from pathlib import Path
from typing import Any

from lockstep.lightning_api import pl
from lockstep.trainer.loops.common import ResumableCheckpoint


class Checkpoints(ResumableCheckpoint):
    """Writes last.ckpt after each epoch, every few minutes and on a stop signal, and best.ckpt when `monitor` improves.

    Until `monitor` has had a finite value, best.ckpt follows last.ckpt.
    """

    def __init__(self, dirpath: str | Path, monitor: str | None, mode: str = "min", every_seconds: float = 180) -> None:
        self.dirpath, self.monitor, self.mode, self.every_seconds = Path(dirpath), monitor, mode, every_seconds
        self.best_model_path = str(self.dirpath / "best.ckpt")
        self.last_model_path = str(self.dirpath / "last.ckpt")
        self.best_score: float | None = None
        self.best_values: dict[str, float] = {}  # of the validation that best.ckpt got
        self._values: dict[str, float] = {}
        self._stopped = False
        self._saved_at = time.monotonic()

    def due(self) -> bool:
        return time.monotonic() - self._saved_at >= self.every_seconds

    def keep(self, trainer: pl.Trainer) -> None:
        # A time limit is not a verdict on the run: raise it, and the run goes on.
        remaining = [each.time_remaining() for each in trainer.callbacks if isinstance(each, pl.callbacks.Timer)]  # type: ignore[attr-defined]
        self._stopped = trainer.should_stop and not any(left is not None and left <= 0 for left in remaining)
        if self.best_score is None:
            self.best_values = self._values
            trainer.save_checkpoint(self.best_model_path, weights_only=False)
        trainer.save_checkpoint(self.last_model_path, weights_only=False)
        self._saved_at = time.monotonic()

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        trainer.should_stop |= self._stopped

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            loop: Any = trainer.fit_loop.epoch_loop.val_loop
            self._values = {**loop.values, "val/samples": loop.samples}
            if self.monitor in loop.values:
                self._consider(trainer, loop.values[self.monitor])

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self.monitor not in self._values and self.monitor in trainer.callback_metrics:
            self._consider(trainer, float(trainer.callback_metrics[self.monitor]))

    def _consider(self, trainer: pl.Trainer, score: float) -> None:
        sign = 1 if self.mode == "min" else -1
        if math.isfinite(score) and (self.best_score is None or sign * score < sign * self.best_score):
            self.best_score, self.best_values = score, self._values
            trainer.save_checkpoint(self.best_model_path, weights_only=False)

    def state_dict(self) -> dict[str, Any]:
        return {"score": self.best_score, "best": self.best_values, "last": self._values, "stopped": self._stopped}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best_score, self.best_values = state["score"], state["best"]
        self._values, self._stopped = state["last"], state["stopped"]
