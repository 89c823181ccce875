"""Tells the user once if much of a step runs on the whole batch, or if most of its time is Python's."""

from lockstep.sharding.costs.monitor import Costs  # noqa: F401  # MOVED
from lockstep.sharding.costs.work_counter import WorkCounter  # noqa: F401  # MOVED
