"""Which devices a run uses, and which processes this command must start. Never initialises CUDA."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from glob import glob
from typing import Any, Literal, NamedTuple, TypedDict

import torch

from lockstep.launch.tasks import Tasks, find_tasks
from lockstep.messages import UsageError

ALL_GPUS = -1  # as in trainer.gpus=-1


@dataclass(frozen=True)
class WorkerSpec:
    """A worker's place in the run."""

    strategy: str  # "single", "dp", "ddp" or "fsdp"
    devices: tuple[torch.device, ...]  # of one node
    tasks: Tasks = Tasks()  # noqa: RUF009 - it is frozen
    local_rank: int = 0
    remark: str = ""  # a notice about the devices, to print once the ranks have met
    store_file: str = ""  # where the workers meet, if one command has started them all

    @property
    def has_ranks(self) -> bool:
        """Whether each device has a process of its own."""
        return self.strategy in ("ddp", "fsdp")

    @property
    def processes_per_node(self) -> int:
        return len(self.devices) if self.has_ranks else 1

    @property
    def rank(self) -> int:
        return self.tasks.node * self.processes_per_node + self.local_rank

    @property
    def size(self) -> int:
        """The number of ranks on all nodes."""
        return self.tasks.nodes * self.processes_per_node

    @property
    def own_devices(self) -> tuple[torch.device, ...]:
        """Those of this worker."""
        if self.has_ranks:
            return (self.devices[self.local_rank],)
        return self.devices

    def workers(self) -> list["WorkerSpec"]:
        """The workers that this command starts: all of its node's, or one if the node has a task for each device."""
        if self.tasks.per_node > 1:
            return [replace(self, local_rank=self.tasks.local)]
        return [replace(self, local_rank=rank) for rank in range(self.processes_per_node)]

    def __str__(self) -> str:
        count = len(self.devices)
        if self.devices[0].type == "cuda":
            where = _counted(count, "GPU")
        elif count > 1:
            where = _counted(count, "CPU replica")
        else:
            where = "the CPU"
        if self.tasks.nodes > 1:
            where += f" on each of {self.tasks.nodes} nodes"
        return f"{self.strategy} on {where}"


class _TrainerConfig(TypedDict):
    """The keys of a config's `trainer` that decide the devices."""

    accelerator: str
    gpus: int | list[int] | None
    devices: int | list[int] | Literal["auto"] | None
    num_nodes: int


class _DeviceChoice(NamedTuple):
    devices: list[torch.device]  # of one node
    remark: str = ""


def plan(config: Mapping[str, Any]) -> WorkerSpec:
    """Fit a resolved config to this machine and to what torchrun or srun has started. Raises if they do not fit."""
    trainer: _TrainerConfig = config["trainer"]
    tasks = find_tasks()
    _check_node_count(trainer["num_nodes"], tasks)
    devices, remark = _choose_devices(trainer, tasks)
    if tasks.per_node not in (1, len(devices)):
        raise UsageError(
            f"{tasks.starter} started {tasks.per_node} tasks on each node, but the run has "
            f"{_counted(len(devices), 'device')} there. "
            f"Start one task per device or one per node, or set trainer.gpus={tasks.per_node}."
        )
    strategy = _choose_strategy(config["strategy"], len(devices) * tasks.nodes, tasks)
    return WorkerSpec(strategy, tuple(devices), tasks, remark=remark)


def _check_node_count(num_nodes: int, tasks: Tasks) -> None:
    torchrun_decides = tasks.starter == "torchrun" and (tasks.elastic or num_nodes == 1)
    if num_nodes == tasks.nodes or torchrun_decides:
        return
    started = "neither torchrun nor srun started it"
    if tasks.starter:
        started = f"{tasks.starter} started {tasks.nodes}"
    raise UsageError(
        f"The run has trainer.num_nodes={num_nodes}, but {started}. "
        f"Set trainer.num_nodes={tasks.nodes}, or start that many nodes with torchrun --nnodes or srun --nodes."
    )


def _choose_strategy(strategy: str, device_count: int, tasks: Tasks) -> str:
    if strategy == "auto":
        return "ddp" if device_count > 1 else "single"
    if strategy == "single" and device_count > 1:
        raise UsageError(
            "strategy=single uses one device, but several were asked for. Use strategy=dp or strategy=ddp."
        )
    if strategy == "dp" and tasks.nodes * tasks.per_node > 1:
        raise UsageError(f"strategy=dp is one process, but {tasks.starter} started several. Use strategy=ddp.")
    return strategy


def _choose_devices(trainer: _TrainerConfig, tasks: Tasks) -> _DeviceChoice:
    """Choose a node's GPUs, or as many CPU replicas if the config asks for the CPU or there is no GPU."""
    requested = _requested_devices(trainer)
    if isinstance(requested, list):
        count = len(requested)
    elif requested is None or requested == ALL_GPUS:
        count = tasks.per_node
    else:
        count = max(requested, 1)

    cpus = [torch.device("cpu")] * count
    if trainer["gpus"] == 0 or trainer["accelerator"] == "cpu":
        return _DeviceChoice(cpus)

    visible = _count_gpus()
    if visible == 0:
        _check_cpu_may_stand_in(trainer)
        if trainer["gpus"]:
            return _DeviceChoice(cpus, f"*** NO GPU FOUND: running {_counted(count, 'CPU replica')} instead. ***")
        return _DeviceChoice(cpus)

    indices = _choose_gpus(requested, count, visible, tasks)
    return _DeviceChoice([torch.device("cuda", index) for index in indices])


def _requested_devices(trainer: _TrainerConfig) -> int | list[int] | None:
    """What trainer.gpus or trainer.devices asks for: a number, `ALL_GPUS` or indices. None leaves it to the tasks."""
    gpus = trainer["gpus"]
    devices = trainer["devices"]
    if devices == "auto":
        devices = None
    counts_differ = gpus and devices and gpus != devices
    kinds_differ = gpus == 0 and trainer["accelerator"] in ("gpu", "cuda")
    if counts_differ or kinds_differ:
        raise UsageError(f"trainer.gpus={gpus} contradicts trainer.devices or trainer.accelerator. Set only one.")
    if gpus:
        return gpus
    if devices:
        return devices
    return None


def _choose_gpus(requested: int | list[int] | None, count: int, visible: int, tasks: Tasks) -> Sequence[int]:
    """Return the indices of a node's GPUs. `count` is how many are needed, unless all are `requested`."""
    if tasks.starter == "srun" and tasks.per_node > 1:
        if visible > 1 and os.environ.get("SLURM_GPUS_ON_NODE") == str(visible * tasks.per_node):
            raise UsageError(
                f"srun gave {visible} GPUs to each of a node's {tasks.per_node} tasks, which would use one each. "
                "Use --gpus-per-task=1, or --ntasks-per-node=1."
            )
        if visible == 1 and not isinstance(requested, list):
            return [0] * count  # each task sees its own GPU as 0. The workers check that they differ.

    indices: Sequence[int]
    if isinstance(requested, list):
        indices = requested
    elif requested == ALL_GPUS:
        indices = range(visible)
    else:
        indices = range(count)
    if max(indices) < visible:
        return indices

    asker = f"trainer.gpus={requested}"
    if requested is None:
        asker = f"Starting {tasks.per_node} tasks on a node"
    advice = f"Use trainer.gpus={visible}"
    if tasks.per_node != 1:
        advice = "Use trainer.gpus=-1 and one task per GPU"
    raise UsageError(
        f"{asker} needs more GPUs than the {visible} visible here. "
        f"{advice}, or trainer.accelerator=cpu to try the command on CPU replicas."
    )


def _count_gpus() -> int:
    """Count the visible GPUs in a child process, whose exit status is their number.

    With MIG, or without NVML, counting initialises CUDA, which the workers' fork would not survive.
    """
    child = os.fork()
    if child == 0:
        count = 0
        try:
            count = torch.cuda.device_count()
        finally:
            os._exit(count)
    _, wait_status = os.waitpid(child, 0)
    return max(os.waitstatus_to_exitcode(wait_status), 0)  # negative if it crashed


def _check_cpu_may_stand_in(trainer: _TrainerConfig) -> None:
    """torch sees no GPU. Raise if that looks like a mistake, which a run on the CPU would hide."""
    in_slurm_job = "SLURM_JOB_ID" in os.environ
    # A SLURM job sees the device files of GPUs that it was not given, and names those that it was given.
    given = os.environ.get("CUDA_VISIBLE_DEVICES", "" if in_slurm_job else "all")
    gpus_are_hidden = given in ("", "-1", "NoDevFiles")
    if glob("/dev/nvidia[0-9]*") and not gpus_are_hidden:
        raise UsageError(
            f"This machine has a GPU, but torch {torch.__version__} cannot use it. Check nvidia-smi and "
            "CUDA_VISIBLE_DEVICES, install a torch built for your driver, or set trainer.gpus=0 for the CPU."
        )
    if trainer["accelerator"] != "auto":
        raise UsageError(
            f"trainer.accelerator={trainer['accelerator']}, but there is no GPU. Remove it to run on the CPU."
        )
    if trainer["gpus"] and in_slurm_job:
        raise UsageError(
            "This SLURM job has no GPU. Ask for some with --gpus-per-node, or set trainer.accelerator=cpu."
        )


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"
