"""Starts the workers that a config asks for."""

import ctypes
import multiprocessing
import os
from collections.abc import Callable

from lockstep import UsageError, launch, ranks
from lockstep.launch import WorkerSpec
from lockstep.run_folder.plain import Config

LONGEST_PATH = 4096
# The folder that the workers have claimed. `run` puts it in memory that they share, and that outlasts them.
_claimed = ctypes.create_string_buffer(LONGEST_PATH)


def run(work: Callable[[WorkerSpec], None], resolved: Config) -> int:
    """Call `work` in each worker, and return the run's exit status.

    What torchrun decides is first written into `resolved`: the number of nodes, and whether the run may be restarted.
    """
    global _claimed
    _claimed = multiprocessing.RawArray(ctypes.c_char, LONGEST_PATH)

    spec = launch.plan(resolved)
    resolved["trainer"]["num_nodes"] = spec.tasks.nodes
    restarts = resolved.get("restarts", 0)
    if restarts and spec.tasks.nodes * spec.tasks.per_node > 1:
        raise UsageError(
            f"restarts={restarts} is for the workers of one command, and {spec.tasks.starter} started several tasks. "
            f"Leave it out, and start them with torchrun --max-restarts={restarts}."
        )
    if spec.tasks.elastic and "resume" in resolved:
        if not resolved["output_dir"]:
            raise UsageError("torchrun may restart this run, which must then find its folder. Add output_dir=DIR.")
        resolved["resume"] = True

    def in_worker(spec: WorkerSpec) -> None:
        with ranks.as_one_rank():  # the data and the model are built before the Trainer runs
            work(spec)

    return launch.launch(in_worker, spec, resolved["timeout"], restarts)


def restart_in(folder: str) -> None:
    """For a worker to call once the folder is this run's. Until then a restart must not resume what is there."""
    _claimed.value = os.fsencode(folder)


def folder_before_restart() -> str | None:
    """Return the folder that the workers had, if they were lost and have been started again."""
    return os.fsdecode(_claimed.value) or None
