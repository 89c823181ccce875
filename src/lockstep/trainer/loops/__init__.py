"""Lightning's loops, extended to decide as one and to resume exactly. They use its private names."""

from typing import Any

from lockstep.trainer.internals import LoggerConnector, SignalConnector
from lockstep.trainer.loops.epoch import EpochLoop
from lockstep.trainer.loops.evaluation import EvaluationLoop
from lockstep.trainer.loops.fit import FitLoop
from lockstep.trainer.loops.optimization import Optimization
from lockstep.trainer.loops.prediction import PredictionLoop
from lockstep.trainer.results import Results


def install(trainer: Any) -> None:
    """Replace the Trainer's loops, which it has built and configured before it meets the strategy."""
    trainer.fit_loop = _successor(FitLoop, trainer.fit_loop)
    epoch_loop = trainer.fit_loop.epoch_loop = _successor(EpochLoop, trainer.fit_loop.epoch_loop)
    epoch_loop.automatic_optimization = _successor(Optimization, epoch_loop.automatic_optimization)
    epoch_loop.val_loop = _successor(EvaluationLoop, epoch_loop.val_loop)
    trainer.validate_loop = _successor(EvaluationLoop, trainer.validate_loop)
    trainer.test_loop = _successor(EvaluationLoop, trainer.test_loop)
    trainer.predict_loop = _successor(PredictionLoop, trainer.predict_loop)
    trainer._logger_connector = _successor(LoggerConnector, trainer._logger_connector)
    trainer._signal_connector = _successor(SignalConnector, trainer._signal_connector)
    for loop in (epoch_loop, epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
        loop._results = Results(loop is epoch_loop, trainer.lightning_module.get_submodule)


def _successor(kind: type, old: Any) -> Any:
    """An instance of our subclass. It shares the old one's attributes, so a reference taken earlier stays true."""
    if isinstance(old, kind):
        return old
    new: Any = object.__new__(kind)
    new.__dict__ = vars(old)
    return new


def stored_state(checkpoint: dict) -> dict[str, Any]:
    """What `EpochLoop` has added to a checkpoint."""
    state = checkpoint.get("loops", {}).get("fit_loop", {}).get("epoch_loop.state_dict", {})
    return state.get("lockstep", {})
