"""Writes best.ckpt, last.ckpt, and previous.ckpt in case the last is lost."""

import math
import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, cast

from lockstep.distributed import stop_signals
from lockstep.files import writing
from lockstep.lightning_api import callbacks_of, pl
from lockstep.loggers.guard import guarded
from lockstep.loggers.weights_and_biases import WeightsAndBiases
from lockstep.messages import UsageError, notice
from lockstep.trainer.checkpointing.checkpoint_io import BackgroundWriter
from lockstep.trainer.loops.evaluation import EvaluationLoop
from lockstep.trainer.loops.stopping import ResumableCheckpoint


class Checkpoints(ResumableCheckpoint):
    """Writes last.ckpt after each epoch, every few minutes and on a stop signal, and best.ckpt when `monitor` improves.

    Until `monitor` has had a finite value, best.ckpt follows last.ckpt. The last but one becomes previous.ckpt.
    The files are written while training goes on. To read `best_model_path` or `last_model_path` waits for them.
    """

    def __init__(self, dirpath: str | Path, monitor: str | None, mode: str = "min", every_seconds: float = 180) -> None:
        self.dirpath = Path(dirpath)
        self.monitor = monitor
        self.mode = mode
        self.every_seconds = every_seconds

        self.best_score: float | None = None
        self.best_values: dict[str, float] = {}  # of the validation that best.ckpt got
        self.state_in_best: dict[str, Any] | None = None  # on a resume: this callback's state in best.ckpt
        self._values: dict[str, float] = {}  # of the latest validation
        self._validated_at: int | None = None  # the step of that validation
        self._has_stopped_early = False  # so that a resumed run stays stopped
        self._has_saved_last = False
        self._saved_at = time.monotonic()
        self._writer = BackgroundWriter()
        self._logger_guards = ExitStack()

    @property
    def best_model_path(self) -> str:
        self._writer.wait()
        return str(self.dirpath / "best.ckpt")

    @property
    def last_model_path(self) -> str:
        self._writer.wait()
        return str(self.dirpath / "last.ckpt")

    # The training loop calls these two, on all ranks, where a run can resume exactly.

    def due(self) -> bool:
        """Whether it is time for another last.ckpt. Raises the error of a write that failed in the background."""
        self._writer.check()
        return time.monotonic() - self._saved_at >= self.every_seconds

    def save_last(self, trainer: pl.Trainer) -> None:
        """Save last.ckpt, and best.ckpt too while there is no score."""
        # A time limit is not a verdict on the run: raise it, and the run goes on.
        self._has_stopped_early = trainer.should_stop and not _is_out_of_time(trainer)
        if self.best_score is None:
            self.best_values = self._values
            self._save(trainer, "best.ckpt")
        self._save(trainer, "last.ckpt")
        # After a stop signal the process is about to end. The first last.ckpt is waited for too: a resume takes a
        # metrics.csv that has gone on without one for a sign of damage.
        must_wait = bool(stop_signals.received) or not self._has_saved_last
        if trainer.strategy.reduce_boolean_decision(must_wait, all=False):
            self._wait_for_files(trainer)
        self._saved_at = time.monotonic()
        self._has_saved_last = True

    # Lightning's hooks

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._has_stopped_early:
            trainer.should_stop = True
        self._logger_guards.enter_context(guarded(trainer.loggers))

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.state.fn != "fit" or trainer.sanity_checking:
            return
        loop = cast(EvaluationLoop, trainer.fit_loop.epoch_loop.val_loop)
        self._values = {**loop.values, "val/samples": loop.samples}
        self._validated_at = trainer.global_step
        if self.monitor in loop.values:
            self._save_if_best(trainer, loop.values[self.monitor])

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        is_training_value = self.monitor not in self._values
        if is_training_value and self.monitor in trainer.callback_metrics:
            self._save_if_best(trainer, float(trainer.callback_metrics[self.monitor]))

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._writer.close()
        self._wait_for_files(trainer)

    def on_fit_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._logger_guards.close()

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        try:
            self._writer.close()
        except UsageError as error:  # which must not hide the error that ends the run
            notice(f"Warning: {error}")
        self._logger_guards.close()

    def state_dict(self) -> dict[str, Any]:
        return {
            "score": self.best_score,
            "best": self.best_values,
            "last": self._values,
            "validated_at": self._validated_at,
            "stopped": self._has_stopped_early,
            "kept": self._has_saved_last,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # best.ckpt may be newer than the checkpoint that the run resumes from. Its values must go with its weights.
        best = self.state_in_best or state
        self.best_score = best["score"]
        self.best_values = best["best"]
        self._values = state["last"]
        self._validated_at = state.get("validated_at")
        self._has_stopped_early = state["stopped"]
        self._has_saved_last = True

    # Saving

    def _save_if_best(self, trainer: pl.Trainer, score: float) -> None:
        if math.isfinite(score) and self._is_better(score):
            self.best_score = score
            self.best_values = self._values
            self._save(trainer, "best.ckpt")

    def _is_better(self, score: float) -> bool:
        if self.best_score is None:
            return True
        if self.mode == "min":
            return score < self.best_score
        return score > self.best_score

    def _save(self, trainer: pl.Trainer, name: str) -> None:
        """Start to write a checkpoint in the background. All ranks call this together."""
        path = self.dirpath / name
        around_write: AbstractContextManager[None] = nullcontext()
        if name == "last.ckpt" and trainer.is_global_zero:
            around_write = _replacing_last(path, trainer)
        with self._writer.taking_over(trainer.strategy.checkpoint_io, path, around_write):
            trainer.save_checkpoint(str(path), weights_only=False)

    def _wait_for_files(self, trainer: pl.Trainer) -> None:
        self._writer.wait()
        trainer.strategy.barrier("the writing of checkpoints")


def state_in(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return the `state_dict` of `Checkpoints` inside a loaded checkpoint."""
    return checkpoint["callbacks"][Checkpoints.__qualname__]


def promote(checkpoint: dict[str, Any], monitor: str | None) -> None:
    """Mark a loaded checkpoint as the best so far. It has a score only if these very weights were validated."""
    state = state_in(checkpoint)
    state["best"] = state["last"]
    state["score"] = None
    if state.get("validated_at") == checkpoint["global_step"]:
        score = state["last"].get(monitor, math.nan)
        if math.isfinite(score):
            state["score"] = score


def _is_out_of_time(trainer: pl.Trainer) -> bool:
    seconds_left = [each.time_remaining() for each in callbacks_of(trainer) if isinstance(each, pl.callbacks.Timer)]
    return any(seconds is not None and seconds <= 0 for seconds in seconds_left)


@contextmanager
def _replacing_last(last: Path, trainer: pl.Trainer) -> Iterator[None]:
    """Surrounds the write of last.ckpt, in the thread that writes.

    W&B is flushed first, since a resumed run does not log the earlier steps again. After a stop signal it is not:
    no logger may hold up that checkpoint.
    """
    for logger in trainer.loggers:
        if isinstance(logger, WeightsAndBiases) and not stop_signals.received:
            logger.flush()
    with _keeping_previous(last):
        yield


@contextmanager
def _keeping_previous(last: Path) -> Iterator[None]:
    """Make the old last.ckpt previous.ckpt, once the new one is written.

    A hard link holds the old file meanwhile, so last.ckpt is never missing and nothing is copied.
    """
    previous = last.with_name("previous.ckpt")
    link = last.with_name(".previous.ckpt.partial")
    if last.is_file():
        with writing(previous):
            link.unlink(missing_ok=True)
            try:
                os.link(last, link)
            except OSError:  # a file system without hard links
                last.replace(previous)
    try:
        yield
        with writing(previous), suppress(FileNotFoundError):
            link.replace(previous)
    finally:
        with suppress(OSError):
            link.unlink()
