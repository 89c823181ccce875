"""Saving and stopping, which all ranks do together, at the points from which a run resumes exactly."""

from collections.abc import Iterator
from typing import TypeVar

from lockstep.batches.loaders.stopping import unless_stuck
from lockstep.distributed import stop_signals
from lockstep.lightning_api import callbacks_of, pl
from lockstep.trainer.installed import fit_loop_of, runner_of
from lockstep.trainer.internals import Fetcher

T = TypeVar("T")


class ResumableCheckpoint(pl.callbacks.Checkpoint):
    """A callback that the loop asks to save, on all ranks, at the points from which a run resumes exactly."""

    def due(self) -> bool:
        """Whether this rank wants to save after the batch that has just ended."""
        raise NotImplementedError

    def save_last(self, trainer: pl.Trainer) -> None:
        """Save the checkpoint to resume from."""
        raise NotImplementedError


def resumable_checkpoints(trainer: pl.Trainer) -> list[ResumableCheckpoint]:
    return [callback for callback in callbacks_of(trainer) if isinstance(callback, ResumableCheckpoint)]


def save_last(trainer: pl.Trainer) -> None:
    """Have each `ResumableCheckpoint` save. All ranks call this together."""
    for callback in resumable_checkpoints(trainer):
        runner_of(trainer).watchdog.take_time()
        callback.save_last(trainer)


def stop_if_signalled(signal: int) -> None:
    """End the run, if the ranks have agreed on a stop signal. 0 is none."""
    if signal:
        stop_signals.received = 0
        raise stop_signals.Interrupted(signal)


def stoppable(batches: Iterator[T], trainer: pl.Trainer, fetcher: Fetcher) -> Iterator[T]:
    """Return the batches. During a `fit` that can be resumed, a stop signal does not wait for a loader that hangs."""
    if trainer.state.fn != "fit" or not resumable_checkpoints(trainer):
        return batches
    loop = fit_loop_of(trainer).epoch_loop
    first_step = trainer.global_step

    def may_stop() -> bool:
        """Half an accumulation cannot be saved."""
        return not loop.batch_progress.current.ready or not loop._should_accumulate()

    def save() -> None:
        if trainer.validating:
            loop.phase = "trained"  # so that the validation is done again
        elif trainer.global_step == first_step:
            return  # nothing is new
        elif fetcher.length is None:
            fetcher.fetched -= 1  # it was fetching ahead, and is about to drop the batch in its hand
        save_last(trainer)

    return unless_stuck(batches, runner_of(trainer).group, may_stop, save)
