"""Passes logged values on: to the progress bar, and to the other ranks."""

from lockstep.lightning_api import callbacks_of, pl
from lockstep.messages import notice
from lockstep.trainer.installed import results_of, runner_of
from lockstep.trainer.results import Results


def publish_to_progress_bar(trainer: pl.Trainer, results: Results) -> None:
    """The bar asks for the last batch's values when it is drawn. Call this before they go out of its reach."""
    trainer._logger_connector._progress_bar_metrics.update(results.metrics(on_step=True).for_progress_bar())


def agree_on_logged_values(trainer: pl.Trainer, topic: str) -> None:
    """Make what the epoch hooks logged the same on every rank, before anything acts on it."""
    runner = runner_of(trainer)
    if runner.group.size == 1:
        return
    results = results_of(trainer)
    differing = results.agree(runner.group.all_gather_object(topic, results.state()))
    watchers = (*callbacks_of(trainer), *trainer.lr_scheduler_configs)
    monitored = {getattr(watcher, "monitor", None) for watcher in watchers}
    for name, by_rank in differing.items():
        if name in monitored and name not in runner.disputed:
            runner.disputed.add(name)
            values = ", ".join(f"{value:.6g} on rank {rank}" for rank, value in by_rank.items())
            notice(
                f"Warning: the monitored value {name} differs between ranks: {values}. All ranks act on the first. "
                "To get one device's value, log it in the step, or compute it from a metric or a list on the module."
            )
