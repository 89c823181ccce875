"""Which devices a run uses, and its worker processes."""

from lockstep.distributed.children import die_with_parent
from lockstep.distributed.rendezvous import announce_refusal
from lockstep.distributed.stop_signals import STOP_SIGNALS, Interrupted, stop_deferring_signals
from lockstep.distributed.threads import use_cores
from lockstep.distributed.watchdog import held as watchdog_held
from lockstep.launch.launcher import launch
from lockstep.launch.tasks import find_tasks
from lockstep.launch.topology import WorkerSpec, plan
from lockstep.launch.worker import BAD_INPUT, CRASHED, DIVERGED, INTERRUPTED, stopping_together

__all__ = [
    "BAD_INPUT",
    "CRASHED",
    "DIVERGED",
    "INTERRUPTED",
    "STOP_SIGNALS",
    "Interrupted",
    "WorkerSpec",
    "announce_refusal",
    "die_with_parent",
    "find_tasks",
    "launch",
    "plan",
    "stop_deferring_signals",
    "stopping_together",
    "use_cores",
    "watchdog_held",
]
