"""Starts the workers that a config asks for."""

import ctypes
import multiprocessing
import os
from collections.abc import Callable
from typing import Any

from omegaconf import DictConfig

from lockstep.config import settings
from lockstep.distributed import group, one_rank
from lockstep.launch import launcher, topology
from lockstep.launch.topology import WorkerSpec
from lockstep.messages import UsageError

LONGEST_PATH = 4096
_claimed: Any = ctypes.create_string_buffer(LONGEST_PATH)  # `run` puts it in memory that outlasts the workers


def restart_in(folder: str) -> None:
    """For a worker to call once the folder is this run's. Until then a restart must not resume what is there."""
    _claimed.value = os.fsencode(folder)


def run(work: Callable[[DictConfig, WorkerSpec], None], config: DictConfig) -> int:
    """Calls `work` in each worker, and returns the run's exit status."""
    global _claimed
    _claimed = multiprocessing.RawArray(ctypes.c_char, LONGEST_PATH)

    def in_worker(spec: WorkerSpec) -> None:
        if _claimed.value:
            config.output_dir, config.resume = os.fsdecode(_claimed.value), True
        with one_rank.shown(group.current):  # the data and the model are built before the Trainer runs
            work(config, spec)

    resolved = settings.resolve(config)
    spec, restarts = topology.plan(resolved), resolved.get("restarts", 0)
    config.trainer.num_nodes = spec.tasks.nodes
    if restarts and spec.tasks.nodes * spec.tasks.per_node > 1:
        raise UsageError(
            f"restarts={restarts} is for the workers of one command, and {spec.tasks.starter} started several tasks. "
            f"Leave it out, and start them with torchrun --max-restarts={restarts}."
        )
    if spec.tasks.elastic and "resume" in resolved:
        if not resolved["output_dir"]:
            raise UsageError("torchrun may restart this run, which must then find its folder. Add output_dir=DIR.")
        config.resume = True
    return launcher.launch(in_worker, spec, resolved["timeout"], restarts)
