"""Lightning loggers, and the guard that keeps a logger's failure from ending a run."""

from lockstep.loggers.guard import failure_reported, guarded
from lockstep.loggers.history import History
from lockstep.loggers.history import read as read_history
from lockstep.loggers.weights_and_biases import WeightsAndBiases

__all__ = ["History", "WeightsAndBiases", "failure_reported", "guarded", "read_history"]
