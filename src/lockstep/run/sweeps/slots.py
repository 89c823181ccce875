"""Shares out this machine's GPUs and cores among trials that run side by side."""

import os
import sys
from dataclasses import dataclass

from lockstep import UsageError, launch
from lockstep.run_folder.plain import Config


@dataclass
class Slot:
    """The part of this machine that one trial at a time may use."""

    gpus: list[int] | None = None  # None leaves the config's choice
    threads: int | None = None


def share_machine(configs: list[Config], count: int | None) -> list[Slot]:
    """Return `count` slots that each fit any of these trials, or with None as many as there is room for."""
    specs = [launch.plan(config) for config in configs]
    if count == 1:
        return [Slot()]
    devices_per_trial = max(len(spec.devices) for spec in specs)
    cores = _cores()
    on_gpu = [config for config, spec in zip(configs, specs, strict=True) if spec.devices[0].type == "cuda"]
    if not on_gpu:
        count = count or max(1, cores // devices_per_trial)
        return [Slot(threads=max(1, cores // count))] * count

    trainer = on_gpu[0]["trainer"]
    names_its_gpus = isinstance(trainer["gpus"] or trainer["devices"], list)
    if names_its_gpus or len({spec.devices for spec in specs}) > 1:
        if count is None:
            return [Slot()]
        raise UsageError(
            "Trials that run side by side need one count of GPUs each, such as trainer.gpus=1. "
            "Choose the GPUs with CUDA_VISIBLE_DEVICES."
        )
    on_all_gpus = on_gpu[0] | {"strategy": "ddp", "trainer": trainer | {"gpus": -1, "devices": None}}
    present = len(launch.plan(on_all_gpus).devices)
    count = count or present // devices_per_trial
    needed = count * devices_per_trial
    if needed > present:
        raise UsageError(f"parallel_trials={count} needs {needed} GPUs, and {present} are visible. Lower it.")
    threads = max(1, cores // count)
    firsts = range(0, needed, devices_per_trial)
    return [Slot(list(range(first, first + devices_per_trial)), threads) for first in firsts]


def _cores() -> int:
    """Count those that this process may use, which a cluster or `taskset` may have limited."""
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
