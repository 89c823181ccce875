from lockstep.callbacks.checkpoints import Checkpoints
from lockstep.callbacks.curves import Curves
from lockstep.callbacks.ema import EMA
from lockstep.callbacks.pictures import Pictures
from lockstep.callbacks.progress import Progress
from lockstep.callbacks.stats import Stats

__all__ = ["EMA", "Checkpoints", "Curves", "Pictures", "Progress", "Stats"]
