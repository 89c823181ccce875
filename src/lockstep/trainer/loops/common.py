"""What the loops do alike."""

from typing import Any

from lockstep.distributed import processes
from lockstep.lightning_api import pl
from lockstep.messages import notice
from lockstep.trainer.results import Results
from lockstep.trainer.step.runner import Runner


class ResumableCheckpoint(pl.callbacks.Checkpoint):
    """A callback that the loop asks to save, on all ranks, at the points from which a run resumes exactly."""

    def due(self) -> bool:
        raise NotImplementedError

    def keep(self, trainer: pl.Trainer) -> None:
        raise NotImplementedError


def runner_of(trainer: pl.Trainer) -> Runner:
    return trainer.strategy.runner  # type: ignore[attr-defined]


def keepers_of(trainer: Any) -> list[ResumableCheckpoint]:
    return [callback for callback in trainer.callbacks if isinstance(callback, ResumableCheckpoint)]


def publish_to_progress_bar(trainer: Any, results: Results) -> None:
    """The bar asks for the last batch's values when it is drawn. Call this before they go out of its reach."""
    trainer._logger_connector._progress_bar_metrics.update(results.metrics(on_step=True)["pbar"])


def keep(trainer: pl.Trainer) -> None:
    for keeper in keepers_of(trainer):
        runner_of(trainer).watchdog.take_time()
        keeper.keep(trainer)


def interrupt(number: int) -> None:
    if number:
        processes.received = 0
        raise processes.Interrupted(number)


def agree(trainer: Any, topic: str) -> None:
    """Make what the epoch hooks logged the same on every rank, before anything acts on it."""
    runner = runner_of(trainer)
    if runner.group.size > 1:
        differing = trainer._results.agree(runner.group.all_gather_object(topic, trainer._results.state()))
        monitored = {getattr(each, "monitor", None) for each in (*trainer.callbacks, *trainer.lr_scheduler_configs)}
        for name in differing.keys() & monitored - runner.disputed:
            runner.disputed.add(name)
            values = ", ".join(f"{value:.6g} on rank {rank}" for rank, value in differing[name].items())
            notice(
                f"Warning: the monitored value {name} differs between ranks: {values}. All ranks act on the first. "
                "To get one device's value, log it in the step, or compute it from a metric or a list on the module."
            )
