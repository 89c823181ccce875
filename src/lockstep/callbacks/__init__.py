"""Lightning callbacks: those that a config may choose, and those that train.py and eval.py add by themselves."""

from lockstep.callbacks.checkpoints import Checkpoints, promote, state_in
from lockstep.callbacks.curves import Curves, draw_runs
from lockstep.callbacks.ema import EMA
from lockstep.callbacks.mistakes import Mistakes
from lockstep.callbacks.monitor_check import MonitorCheck
from lockstep.callbacks.not_finite import KeepNotFinite
from lockstep.callbacks.pictures import Pictures, PredictionPictures
from lockstep.callbacks.progress import Progress
from lockstep.callbacks.schedules import CheckSchedules, RebuildSchedules
from lockstep.callbacks.stats import Stats
from lockstep.callbacks.training_data import TrainingData

__all__ = [
    "EMA",
    "CheckSchedules",
    "Checkpoints",
    "Curves",
    "KeepNotFinite",
    "Mistakes",
    "MonitorCheck",
    "Pictures",
    "PredictionPictures",
    "Progress",
    "RebuildSchedules",
    "Stats",
    "TrainingData",
    "draw_runs",
    "promote",
    "state_in",
]
