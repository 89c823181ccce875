from lockstep.loggers.history import History
from lockstep.loggers.weights_and_biases import WeightsAndBiases

__all__ = ["History", "WeightsAndBiases"]
