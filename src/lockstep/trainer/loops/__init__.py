"""Lightning's loops, extended to run shards, to decide as one, and to resume exactly. They use its private names."""

from typing import Any

import pytorch_lightning as pl

from lockstep.trainer.loops.epoch import EpochLoop
from lockstep.trainer.loops.evaluation import EvaluationLoop, PredictionLoop
from lockstep.trainer.loops.fit import FitLoop
from lockstep.trainer.loops.optimization import Optimization
from lockstep.trainer.results import Results


def install(trainer: pl.Trainer) -> None:
    """The Trainer has built its loops before it meets the strategy, so they change class in place."""
    epoch_loop = trainer.fit_loop.epoch_loop
    trainer.fit_loop.__class__, epoch_loop.__class__ = FitLoop, EpochLoop
    epoch_loop.automatic_optimization.__class__ = Optimization
    trainer.predict_loop.__class__ = PredictionLoop
    metric_named: Any = trainer.lightning_module.get_submodule
    for loop in (epoch_loop, epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
        loop._results = Results(loop is epoch_loop, metric_named)  # type: ignore[assignment]
        if loop is not epoch_loop:
            loop.__class__ = EvaluationLoop


def position(trainer: pl.Trainer) -> tuple[int, int]:
    return trainer.current_epoch, trainer.fit_loop.epoch_loop.batch_progress.current.ready


def optimizer_steps_next(trainer: pl.Trainer) -> bool:
    return not trainer.fit_loop.epoch_loop._should_accumulate()


def stored_seed(checkpoint: dict, default: int | None) -> int | None:
    state = checkpoint.get("loops", {}).get("fit_loop", {}).get("epoch_loop.state_dict", {})
    return state.get("lockstep", {}).get("seed", default)
