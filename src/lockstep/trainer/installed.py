"""Lockstep's own parts of a Trainer, with their types. Lightning declares only their base classes.

These hold for a Trainer that has begun a run under one of Lockstep's strategies.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from lockstep.lightning_api import pl

if TYPE_CHECKING:
    from lockstep.trainer.base_strategy import ShardedStrategy
    from lockstep.trainer.loops.fit import FitLoop
    from lockstep.trainer.results import Results
    from lockstep.trainer.step.runner import Runner


def strategy_of(trainer: pl.Trainer) -> ShardedStrategy:
    return trainer.strategy  # type: ignore[return-value]


def runner_of(trainer: pl.Trainer) -> Runner:
    return trainer.strategy.runner  # type: ignore[attr-defined]


def fit_loop_of(trainer: pl.Trainer) -> FitLoop:
    return trainer.fit_loop  # type: ignore[return-value]


def results_of(trainer: pl.Trainer) -> Results:
    """Return the logged values of the loop that is running. Prediction has none."""
    return trainer._results  # type: ignore[return-value]
