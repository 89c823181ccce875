"""Reads from the environment what torchrun or srun has started."""

import os
import re
from dataclasses import dataclass

from lockstep.messages import UsageError


@dataclass(frozen=True)
class Tasks:
    """The copies of this command that torchrun or srun has started, and which one this is. By default it is alone."""

    starter: str = ""  # "torchrun" or "srun"
    nodes: int = 1
    per_node: int = 1
    node: int = 0  # the index of this task's node
    local: int = 0  # this task's index on its node
    address: str = "127.0.0.1"  # where the ranks meet
    port: int = 0
    elastic: bool = False  # whether torchrun starts the tasks again after a failure, perhaps on other nodes


def find_tasks() -> Tasks:
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return _torchrun_tasks()
    total = _first_set("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", default="1")
    if total != "1" and _is_started_by_srun():
        return _srun_tasks(int(total))
    return Tasks()


def _torchrun_tasks() -> Tasks:
    env = os.environ
    tasks = Tasks(
        starter="torchrun",
        nodes=int(env["GROUP_WORLD_SIZE"]),
        per_node=int(env["LOCAL_WORLD_SIZE"]),
        node=int(env["GROUP_RANK"]),
        local=int(env["LOCAL_RANK"]),
        address=env["MASTER_ADDR"],
        port=int(env["MASTER_PORT"]),
        elastic=int(env.get("TORCHELASTIC_MAX_RESTARTS", 0)) > 0,
    )
    _check_even_spread(tasks, int(env["WORLD_SIZE"]))
    return tasks


def _srun_tasks(total: int) -> Tasks:
    env = os.environ
    nodes = int(_first_set("SLURM_STEP_NUM_NODES", "SLURM_NNODES", default="1"))
    hosts = _first_set("SLURM_STEP_NODELIST", "SLURM_NODELIST", default="127.0.0.1")
    tasks = Tasks(
        starter="srun",
        nodes=nodes,
        per_node=total // nodes,
        node=int(env.get("SLURM_NODEID", "0")),
        local=int(env["SLURM_LOCALID"]),
        address=_first_set("MASTER_ADDR", default=_first_host(hosts)),
        port=int(_first_set("MASTER_PORT", default=str(_port_of_this_step()))),
    )
    _check_even_spread(tasks, total)
    return tasks


def _is_started_by_srun() -> bool:
    """A batch script and the shell of `srun --pty` have a task's variables too, but no other task runs the command."""
    env = os.environ
    in_batch_script = env.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in env
    typed_in_shell = "SLURM_PTY_PORT" in env and os.isatty(0) and env.get("SLURM_TASK_PID") != str(os.getpid())
    return "SLURM_PROCID" in env and not in_batch_script and not typed_in_shell


def _first_host(hosts: str) -> str:
    """The first of a SLURM node list: `gpu[07-09],big` gives `gpu07`."""
    without_ranges = re.sub(r"\[(\d+)[^]]*]", r"\1", hosts)
    return without_ranges.split(",")[0]


def _port_of_this_step() -> int:
    """Every task of a SLURM step must arrive at the same port, and steps that share a node at different ones."""
    job = int(os.environ.get("SLURM_JOB_ID", "0"))
    step = int(os.environ.get("SLURM_STEP_ID", "0"))
    return 15000 + (job * 16 + step) % 14999


def _check_even_spread(tasks: Tasks, total: int) -> None:
    # SLURM writes an even spread as `2(x3)`, and an uneven one as `3,2,1`.
    srun_says_uneven = tasks.starter == "srun" and "," in os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")
    if srun_says_uneven or tasks.nodes * tasks.per_node != total:
        raise UsageError(
            f"{tasks.starter} spread {total} tasks unevenly over {tasks.nodes} nodes. "
            "Give every node the same number, with --ntasks-per-node or --nproc-per-node."
        )


def _first_set(*names: str, default: str) -> str:
    """The value of the first of these environment variables that is not empty."""
    for name in names:
        if os.environ.get(name):
            return os.environ[name]
    return default
