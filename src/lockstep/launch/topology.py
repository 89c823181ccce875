"""Which devices a run uses, and which processes this command must start. Never initialises CUDA."""

import os
import re
from dataclasses import dataclass, replace
from glob import glob
from typing import Any

import torch

from lockstep.messages import UsageError


@dataclass(frozen=True)
class Tasks:
    """What torchrun or srun has started. This command is one of the tasks."""

    starter: str = ""
    nodes: int = 1
    per_node: int = 1
    node: int = 0
    local: int = 0
    address: str = "127.0.0.1"
    port: int = 0
    elastic: bool = False  # whether torchrun starts the tasks again after a failure, perhaps on other nodes


@dataclass(frozen=True)
class WorkerSpec:
    """A worker's place in the run."""

    strategy: str
    devices: tuple[torch.device, ...]  # of one node
    tasks: Tasks = Tasks()
    local_rank: int = 0
    remark: str = ""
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
        return self.tasks.nodes * self.processes_per_node

    @property
    def own_devices(self) -> tuple[torch.device, ...]:
        return (self.devices[self.local_rank],) if self.has_ranks else self.devices

    def workers(self) -> list["WorkerSpec"]:
        ranks = [self.tasks.local] if self.tasks.per_node > 1 else range(self.processes_per_node)
        return [replace(self, local_rank=rank) for rank in ranks]

    def __str__(self) -> str:
        count, kind = len(self.devices), "GPU" if self.devices[0].type == "cuda" else "CPU replica"
        where = "the CPU" if count == 1 and kind != "GPU" else _counted(count, kind)
        nodes = f" on each of {self.tasks.nodes} nodes" if self.tasks.nodes > 1 else ""
        return f"{self.strategy} on {where}{nodes}"


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def plan(config: dict[str, Any]) -> WorkerSpec:
    trainer, tasks = config["trainer"], find_tasks()
    torchrun_decides = tasks.starter == "torchrun" and (tasks.elastic or trainer["num_nodes"] == 1)
    if trainer["num_nodes"] != tasks.nodes and not torchrun_decides:
        started = f"{tasks.starter} started {tasks.nodes}" if tasks.starter else "neither torchrun nor srun started it"
        raise UsageError(
            f"The run has trainer.num_nodes={trainer['num_nodes']}, but {started}. "
            f"Set trainer.num_nodes={tasks.nodes}, or start that many nodes with torchrun --nnodes or srun --nodes."
        )
    devices, remark = _devices(trainer, tasks)
    if tasks.per_node not in (1, len(devices)):
        raise UsageError(
            f"{tasks.starter} started {tasks.per_node} tasks on each node, but the run has "
            f"{_counted(len(devices), 'device')} there. "
            f"Start one task per device or one per node, or set trainer.gpus={tasks.per_node}."
        )
    several, strategy = len(devices) * tasks.nodes > 1, config["strategy"]
    if strategy == "auto":
        strategy = "ddp" if several else "single"
    if strategy == "single" and several:
        raise UsageError(
            "strategy=single uses one device, but several were asked for. Use strategy=dp or strategy=ddp."
        )
    if strategy == "dp" and tasks.nodes * tasks.per_node > 1:
        raise UsageError(f"strategy=dp is one process, but {tasks.starter} started several. Use strategy=ddp.")
    return WorkerSpec(strategy, tuple(devices), tasks, remark=remark)


def find_tasks() -> Tasks:
    env = os.environ
    if "TORCHELASTIC_RUN_ID" in env:
        nodes, per_node = int(env["GROUP_WORLD_SIZE"]), int(env["LOCAL_WORLD_SIZE"])
        tasks = Tasks("torchrun", nodes, per_node, int(env["GROUP_RANK"]), int(env["LOCAL_RANK"]))
        tasks = replace(tasks, elastic=int(env.get("TORCHELASTIC_MAX_RESTARTS", 0)) > 0)
        return _even(replace(tasks, address=env["MASTER_ADDR"], port=int(env["MASTER_PORT"])), env["WORLD_SIZE"])
    total = env.get("SLURM_STEP_NUM_TASKS") or env.get("SLURM_NTASKS", "1")
    if total == "1" or not _started_by_srun():
        return Tasks()
    nodes = int(env.get("SLURM_STEP_NUM_NODES") or env.get("SLURM_NNODES", "1"))
    hosts = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_NODELIST", "127.0.0.1")
    address = env.get("MASTER_ADDR") or re.sub(r"\[(\d+)[^]]*]", r"\1", hosts).split(",")[0]  # gpu[07-09],big: gpu07
    # Every task must arrive at the same port, and steps that share a node at different ones.
    step = int(env.get("SLURM_JOB_ID", "0")) * 16 + int(env.get("SLURM_STEP_ID", "0"))
    port = int(env.get("MASTER_PORT") or 15000 + step % 14999)
    node, local = int(env.get("SLURM_NODEID", "0")), int(env["SLURM_LOCALID"])
    return _even(Tasks("srun", nodes, int(total) // nodes, node, local, address, port), total)


def _started_by_srun() -> bool:
    """A batch script and the shell of `srun --pty` have a task's variables too, but no other task runs the command."""
    env = os.environ
    batch_script = env.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in env
    typed = "SLURM_PTY_PORT" in env and os.isatty(0) and env.get("SLURM_TASK_PID") != str(os.getpid())
    return "SLURM_PROCID" in env and not batch_script and not typed


def _even(tasks: Tasks, total: str) -> Tasks:
    uneven = "," in os.environ.get("SLURM_STEP_TASKS_PER_NODE", "") and tasks.starter == "srun"
    if uneven or tasks.nodes * tasks.per_node != int(total):
        raise UsageError(
            f"{tasks.starter} spread {total} tasks unevenly over {tasks.nodes} nodes. "
            "Give every node the same number, with --ntasks-per-node or --nproc-per-node."
        )
    return tasks


def _devices(trainer: dict[str, Any], tasks: Tasks) -> tuple[list[torch.device], str]:
    gpus, devices, accelerator = trainer["gpus"], trainer["devices"], trainer["accelerator"]
    devices = None if devices == "auto" else devices
    if (gpus and devices and gpus != devices) or (gpus == 0 and accelerator in ("gpu", "cuda")):
        raise UsageError(f"trainer.gpus={gpus} contradicts trainer.devices or trainer.accelerator. Set only one.")
    wanted: Any = gpus or devices or tasks.per_node
    count = len(wanted) if isinstance(wanted, list) else max(wanted, tasks.per_node if wanted == -1 else 1)
    cpus = [torch.device("cpu")] * count
    if gpus == 0 or accelerator == "cpu":
        return cpus, ""
    present = _count_gpus()
    if not present:
        return cpus, _without_gpu(accelerator, asked=bool(gpus), count=count)
    if tasks.starter == "srun" and tasks.per_node > 1:
        if present > 1 and os.environ.get("SLURM_GPUS_ON_NODE") == str(present * tasks.per_node):
            raise UsageError(
                f"srun gave {present} GPUs to each of a node's {tasks.per_node} tasks, which would use one each. "
                "Use --gpus-per-task=1, or --ntasks-per-node=1."
            )
        if present == 1 and not isinstance(wanted, list):  # each task sees its own as 0; the workers check that
            return [torch.device("cuda", 0)] * count, ""
    indices = wanted if isinstance(wanted, list) else range(present if wanted == -1 else count)
    if max(indices) >= present:
        asked = f"trainer.gpus={wanted}" if gpus or devices else f"Starting {wanted} tasks on a node"
        fewer = f"Use trainer.gpus={present}" if tasks.per_node == 1 else "Use trainer.gpus=-1 and one task per GPU"
        raise UsageError(
            f"{asked} needs more GPUs than the {present} visible here. "
            f"{fewer}, or trainer.accelerator=cpu to try the command on CPU replicas."
        )
    return [torch.device("cuda", index) for index in indices], ""


def _count_gpus() -> int:
    """In a child: with MIG, or without NVML, counting initialises CUDA, which the workers' fork would not survive."""
    if (child := os.fork()) == 0:
        count = 0
        try:
            count = torch.cuda.device_count()
        finally:
            os._exit(count)
    return max(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), 0)


def _without_gpu(accelerator: str, asked: bool, count: int) -> str:
    env = os.environ
    # A SLURM job sees the device files of GPUs that it was not given, and names those that it was given.
    hidden = env.get("CUDA_VISIBLE_DEVICES", "" if "SLURM_JOB_ID" in env else "all") in ("", "-1", "NoDevFiles")
    if glob("/dev/nvidia[0-9]*") and not hidden:
        raise UsageError(
            f"This machine has a GPU, but torch {torch.__version__} cannot use it. Check nvidia-smi and "
            "CUDA_VISIBLE_DEVICES, install a torch built for your driver, or set trainer.gpus=0 for the CPU."
        )
    if accelerator != "auto":
        raise UsageError(f"trainer.accelerator={accelerator}, but there is no GPU. Remove it to run on the CPU.")
    if asked and "SLURM_JOB_ID" in env:
        raise UsageError(
            "This SLURM job has no GPU. Ask for some with --gpus-per-node, or set trainer.accelerator=cpu."
        )
    return f"*** NO GPU FOUND: running {_counted(count, 'CPU replica')} instead. ***" if asked else ""
