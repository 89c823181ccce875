"""Lightning's loops, extended to decide as one and to resume exactly. They use its private names."""

from typing import TypeVar

from lockstep.lightning_api import pl
from lockstep.trainer.internals import LoggerConnector, SignalConnector
from lockstep.trainer.loops.epoch import EpochLoop
from lockstep.trainer.loops.evaluation import EvaluationLoop
from lockstep.trainer.loops.fit import FitLoop
from lockstep.trainer.loops.optimization import Optimization
from lockstep.trainer.loops.prediction import PredictionLoop
from lockstep.trainer.results import Results

T = TypeVar("T")


def install(trainer: pl.Trainer) -> None:
    """Replace the Trainer's loops, which it has built and configured before it meets the strategy."""
    fit_loop = _upgraded(FitLoop, trainer.fit_loop)
    epoch_loop = _upgraded(EpochLoop, fit_loop.epoch_loop)
    validate_loop = _upgraded(EvaluationLoop, trainer.validate_loop)
    test_loop = _upgraded(EvaluationLoop, trainer.test_loop)
    fit_loop.epoch_loop = epoch_loop
    epoch_loop.automatic_optimization = _upgraded(Optimization, epoch_loop.automatic_optimization)
    epoch_loop.val_loop = _upgraded(EvaluationLoop, epoch_loop.val_loop)
    trainer.fit_loop = fit_loop
    trainer.validate_loop = validate_loop
    trainer.test_loop = test_loop
    trainer.predict_loop = _upgraded(PredictionLoop, trainer.predict_loop)
    trainer._logger_connector = _upgraded(LoggerConnector, trainer._logger_connector)
    trainer._signal_connector = _upgraded(SignalConnector, trainer._signal_connector)

    module = trainer.lightning_module
    epoch_loop._results = Results(module, training=True)
    for loop in (epoch_loop.val_loop, validate_loop, test_loop):
        loop._results = Results(module, training=False)


def _upgraded(subclass: type[T], old: object) -> T:
    """Return an instance of our subclass that shares the old one's attributes, so earlier references stay true."""
    if isinstance(old, subclass):
        return old
    new = object.__new__(subclass)
    new.__dict__ = vars(old)
    return new
