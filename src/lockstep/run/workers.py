"""Starts the workers that a config asks for."""

from collections.abc import Callable

from omegaconf import DictConfig

from lockstep.config import fit, settings
from lockstep.launch import launcher, topology
from lockstep.launch.topology import WorkerSpec


def run(work: Callable[[DictConfig, WorkerSpec], None], config: DictConfig) -> int:
    """Calls `work` in each worker, and returns the run's exit status."""

    def in_worker(spec: WorkerSpec) -> None:
        with fit.explaining_misfit():
            work(config, spec)

    resolved = settings.resolve(config)
    return launcher.launch(in_worker, topology.plan(resolved), resolved["timeout"])
