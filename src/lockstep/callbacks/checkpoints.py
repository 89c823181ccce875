"""best.ckpt, last.ckpt, and previous.ckpt in case the last is lost."""

import math
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from lockstep.distributed import processes
from lockstep.files import writing
from lockstep.lightning_api import pl
from lockstep.loggers.guard import guarded
from lockstep.loggers.weights_and_biases import WeightsAndBiases
from lockstep.messages import UsageError, notice
from lockstep.trainer.checkpointing.checkpoint_io import BackgroundWriter
from lockstep.trainer.loops.common import ResumableCheckpoint


class Checkpoints(ResumableCheckpoint):
    """Writes last.ckpt after each epoch, every few minutes and on a stop signal, and best.ckpt when `monitor` improves.

    Until `monitor` has had a finite value, best.ckpt follows last.ckpt. The last but one becomes previous.ckpt.
    The files are written while training goes on. To read `best_model_path` or `last_model_path` waits for them.
    """

    def __init__(self, dirpath: str | Path, monitor: str | None, mode: str = "min", every_seconds: float = 180) -> None:
        self.dirpath, self.monitor, self.mode, self.every_seconds = Path(dirpath), monitor, mode, every_seconds
        self.best_score: float | None = None
        self.best_values: dict[str, float] = {}  # of the validation that best.ckpt got
        self.state_in_best: dict[str, Any] | None = None  # on a resume: this callback's state in best.ckpt
        self._values: dict[str, float] = {}  # of the latest validation
        self._validated_at: int | None = None
        self._guards = ExitStack()
        self._stopped = False
        self._kept = False  # whether the run has had a last.ckpt
        self._saved_at = time.monotonic()
        self._writer = BackgroundWriter()

    @property
    def best_model_path(self) -> str:
        self._writer.wait()
        return str(self.dirpath / "best.ckpt")

    @property
    def last_model_path(self) -> str:
        self._writer.wait()
        return str(self.dirpath / "last.ckpt")

    def due(self) -> bool:
        self._writer.check()
        return time.monotonic() - self._saved_at >= self.every_seconds

    def keep(self, trainer: pl.Trainer) -> None:
        # A time limit is not a verdict on the run: raise it, and the run goes on.
        remaining = [each.time_remaining() for each in trainer.callbacks if isinstance(each, pl.callbacks.Timer)]  # type: ignore[attr-defined]
        self._stopped = trainer.should_stop and not any(left is not None and left <= 0 for left in remaining)
        if self.best_score is None:
            self.best_values = self._values
            self._save(trainer, "best.ckpt")
        self._save(trainer, "last.ckpt")
        # The first is waited for too: a resume takes a history that has gone on without it for a sign of damage.
        if trainer.strategy.reduce_boolean_decision(bool(processes.received) or not self._kept, all=False):
            self._finish(trainer)
        self._saved_at, self._kept = time.monotonic(), True

    def _save(self, trainer: pl.Trainer, name: str) -> None:
        path = self.dirpath / name
        around = _replacing_last(path, trainer) if name == "last.ckpt" and trainer.is_global_zero else nullcontext()
        with self._writer.taking_over(trainer.strategy.checkpoint_io, path, around):
            trainer.save_checkpoint(str(path), weights_only=False)

    def _finish(self, trainer: pl.Trainer) -> None:
        self._writer.wait()
        trainer.strategy.barrier("the writing of checkpoints")

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        trainer.should_stop |= self._stopped
        self._guards.enter_context(guarded(trainer.loggers))

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._writer.close()
        self._finish(trainer)

    def on_fit_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._guards.close()

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        try:
            self._writer.close()
        except UsageError as error:  # which must not hide the error that ends the run
            notice(f"Warning: {error}")
        self._guards.close()

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            loop: Any = trainer.fit_loop.epoch_loop.val_loop
            self._values, self._validated_at = {**loop.values, "val/samples": loop.samples}, trainer.global_step
            if self.monitor in loop.values:
                self._consider(trainer, loop.values[self.monitor])

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self.monitor not in self._values and self.monitor in trainer.callback_metrics:
            self._consider(trainer, float(trainer.callback_metrics[self.monitor]))

    def _consider(self, trainer: pl.Trainer, score: float) -> None:
        sign = 1 if self.mode == "min" else -1
        if math.isfinite(score) and (self.best_score is None or sign * score < sign * self.best_score):
            self.best_score, self.best_values = score, self._values
            self._save(trainer, "best.ckpt")

    def state_dict(self) -> dict[str, Any]:
        return {
            "score": self.best_score,
            "best": self.best_values,
            "last": self._values,
            "validated_at": self._validated_at,
            "stopped": self._stopped,
            "kept": self._kept,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # best.ckpt may be newer than the checkpoint that the run resumes from. Its values must go with its weights.
        best = self.state_in_best or state
        self.best_score, self.best_values = best["score"], best["best"]
        self._values, self._validated_at, self._stopped = state["last"], state.get("validated_at"), state["stopped"]
        self._kept = True


def state_in(checkpoint: dict[str, Any]) -> dict[str, Any]:
    return checkpoint["callbacks"][Checkpoints.__qualname__]


def promote(checkpoint: dict[str, Any], monitor: str | None) -> None:
    """Make a checkpoint the best so far. It has a score only if its latest validation was of these very weights."""
    state = state_in(checkpoint)
    score = state["last"].get(monitor, math.nan) if state.get("validated_at") == checkpoint["global_step"] else math.nan
    state.update(score=score if math.isfinite(score) else None, best=state["last"])


@contextmanager
def _replacing_last(last: Path, trainer: pl.Trainer) -> Iterator[None]:
    """Runs in the thread that writes. After a stop signal, no logger may hold up the checkpoint."""
    for logger in trainer.loggers:
        if isinstance(logger, WeightsAndBiases) and not processes.received:
            logger.flush()
    with _keeping_previous(last):
        yield


@contextmanager
def _keeping_previous(last: Path) -> Iterator[None]:
    """A second name keeps the old file while it is replaced, so last.ckpt is never missing and nothing is copied."""
    previous, second_name = last.with_name("previous.ckpt"), last.with_name(".previous.ckpt.partial")
    if last.is_file():
        with writing(previous):
            second_name.unlink(missing_ok=True)
            try:
                os.link(last, second_name)
            except OSError:  # a file system without hard links
                last.replace(previous)
    try:
        yield
        with writing(previous), suppress(FileNotFoundError):
            second_name.replace(previous)
    finally:
        with suppress(OSError):
            second_name.unlink()
