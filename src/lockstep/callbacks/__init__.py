from lockstep.callbacks.checkpoints import Checkpoints
from lockstep.callbacks.curves import Curves
from lockstep.callbacks.pictures import Pictures
from lockstep.callbacks.progress import Progress

__all__ = ["Checkpoints", "Curves", "Pictures", "Progress"]
