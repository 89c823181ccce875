"""Which devices and ranks a command gets, with the environment and the number of GPUs patched."""

import os

import pytest
import torch

from lockstep.launch import topology
from lockstep.messages import UsageError


@pytest.fixture
def plan(monkeypatch):
    def planned(env=(), visible=0, device_files=(), strategy="auto", **trainer):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
        monkeypatch.setattr(topology, "glob", lambda pattern: list(device_files))
        defaults = {"gpus": None, "devices": None, "accelerator": "auto", "num_nodes": 1}
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", {name: str(value) for name, value in dict(env).items()})
            return topology.plan({"strategy": strategy, "trainer": defaults | trainer})

    return planned


def srun(nodes=1, per_node=1, node=0, local=0, **others):
    return {
        "ENVIRONMENT": "BATCH",
        "SLURM_JOB_ID": 41,
        "SLURM_STEP_ID": 0,
        "SLURM_NTASKS": nodes * per_node,
        "SLURM_STEP_NUM_TASKS": nodes * per_node,
        "SLURM_STEP_NUM_NODES": nodes,
        "SLURM_STEP_TASKS_PER_NODE": f"{per_node}(x{nodes})",
        "SLURM_STEP_NODELIST": "gpu[07-08]",
        "SLURM_PROCID": node * per_node + local,
        "SLURM_NODEID": node,
        "SLURM_LOCALID": local,
    } | others


def torchrun(nodes=1, per_node=1, node=0, local=0, **others):
    return {
        "TORCHELASTIC_RUN_ID": "none",
        "GROUP_WORLD_SIZE": nodes,
        "LOCAL_WORLD_SIZE": per_node,
        "WORLD_SIZE": nodes * per_node,
        "GROUP_RANK": node,
        "LOCAL_RANK": local,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": 29500,
    } | others


def workers(place):
    """The rank and the devices of each process that this command would start."""
    return {each.rank: " ".join(map(str, each.own_devices)) for each in place.workers()}


@pytest.mark.parametrize(
    ("options", "strategy", "expected"),
    [
        ({}, "single", {0: "cuda:0"}),
        ({"gpus": 0}, "single", {0: "cpu"}),
        ({"gpus": 2}, "ddp", {0: "cuda:0", 1: "cuda:1"}),
        ({"devices": 2}, "ddp", {0: "cuda:0", 1: "cuda:1"}),
        ({"gpus": [2]}, "single", {0: "cuda:2"}),
        ({"gpus": [2, 0]}, "ddp", {0: "cuda:2", 1: "cuda:0"}),
        ({"gpus": -1}, "ddp", {0: "cuda:0", 1: "cuda:1", 2: "cuda:2"}),
        ({"gpus": -1, "strategy": "dp"}, "dp", {0: "cuda:0 cuda:1 cuda:2"}),
        ({"gpus": 2, "accelerator": "cpu"}, "ddp", {0: "cpu", 1: "cpu"}),
    ],
    ids=str,
)
def test_gpus_is_a_count_a_list_all_or_none(plan, options, strategy, expected):
    place = plan(visible=3, **options)
    assert (place.strategy, workers(place), place.remark) == (strategy, expected, "")


def test_a_laptop_runs_cpu_replicas_and_says_so(plan):
    place = plan(gpus=2)
    assert workers(place) == {0: "cpu", 1: "cpu"}
    assert "NO GPU FOUND: running 2 CPU replicas" in place.remark
    assert workers(plan(gpus=-1)) == {0: "cpu"}
    assert plan().remark == ""


@pytest.mark.parametrize("starter", [srun, torchrun])
@pytest.mark.parametrize("gpus", [None, 2, -1])
def test_a_task_per_gpu_takes_the_gpu_of_its_local_rank(plan, starter, gpus):
    tasks = [starter(2, 2, node, local, SLURM_GPUS_ON_NODE=2) for node in (0, 1) for local in (0, 1)]
    places = [plan(task, 2, gpus=gpus, num_nodes=2) for task in tasks]
    assert [workers(place) for place in places] == [{0: "cuda:0"}, {1: "cuda:1"}, {2: "cuda:0"}, {3: "cuda:1"}]
    assert {place.size for place in places} == {4}


@pytest.mark.parametrize("gpus", [None, 2, -1])
def test_a_task_that_sees_only_its_own_gpu_takes_that(plan, gpus):
    place = plan(srun(2, 2, node=1, local=1, SLURM_GPUS_ON_NODE=2), 1, gpus=gpus, num_nodes=2)
    assert (workers(place), place.size) == ({3: "cuda:0"}, 4)


@pytest.mark.parametrize("starter", [srun, torchrun])
@pytest.mark.parametrize("gpus", [2, -1])
def test_one_task_with_several_gpus_starts_a_worker_for_each(plan, starter, gpus):
    place = plan(starter(2, 1, node=1, SLURM_GPUS_ON_NODE=2), 2, gpus=gpus, num_nodes=2)
    assert (workers(place), place.size) == ({2: "cuda:0", 3: "cuda:1"}, 4)


def test_a_batch_script_without_srun_starts_all_the_workers_itself(plan):
    script = {"ENVIRONMENT": "BATCH", "SLURM_JOB_ID": 41, "SLURM_NTASKS": 2, "SLURM_PROCID": 0, "SLURM_LOCALID": 0}
    assert workers(plan(script, 2, gpus=2)) == {0: "cuda:0", 1: "cuda:1"}


def test_a_command_typed_into_sruns_shell_does_not_wait_for_other_tasks(plan, monkeypatch):
    shell = srun(1, 2, SLURM_PTY_PORT=40000, SLURM_TASK_PID=os.getppid())
    monkeypatch.setattr(os, "isatty", lambda descriptor: True)
    assert workers(plan(shell, 2, gpus=2)) == {0: "cuda:0", 1: "cuda:1"}
    assert workers(plan(shell | {"SLURM_TASK_PID": os.getpid()}, 2, gpus=2)) == {0: "cuda:0"}  # srun --pty python
    monkeypatch.setattr(os, "isatty", lambda descriptor: False)
    assert workers(plan(shell, 2, gpus=2)) == {0: "cuda:0"}  # another srun, typed into that shell


def test_a_step_smaller_than_its_job_counts_its_own_tasks(plan):
    assert plan(srun(1, 2, SLURM_NTASKS=8, SLURM_NNODES=4), 2).size == 2


@pytest.mark.parametrize(("asked", "restarts"), [(1, 0), (1, 3), (3, 3)])
def test_the_number_of_nodes_follows_an_elastic_torchrun(plan, asked, restarts):
    assert plan(torchrun(2, TORCHELASTIC_MAX_RESTARTS=restarts), num_nodes=asked).size == 2


def test_torchrun_inside_srun_decides_the_ranks(plan):
    assert workers(plan(srun(2, 1) | torchrun(2, 2, node=1, local=1), 2, num_nodes=2)) == {3: "cuda:1"}


@pytest.mark.parametrize(
    ("hosts", "first"),
    [("gpu[07-08]", "gpu07"), ("a-1,b[2-3]", "a-1"), ("a[3,5],b[1-2]", "a3"), ("rack[1-2]-n[04-05]", "rack1-n04")],
)
def test_sruns_tasks_meet_at_the_first_node(plan, hosts, first):
    assert plan(srun(2, SLURM_STEP_NODELIST=hosts), num_nodes=2).tasks.address == first


def test_the_tasks_of_a_step_share_a_port_that_neighbouring_steps_do_not(plan):
    assert plan(srun(1, 2, local=0)).tasks.port == plan(srun(1, 2, local=1)).tasks.port
    ports = {plan(srun(1, 2, SLURM_JOB_ID=job, SLURM_STEP_ID=step)).tasks.port for job in (41, 42) for step in (0, 1)}
    assert len(ports) == 4


def test_master_addr_and_master_port_replace_sruns_meeting_place(plan):
    tasks = plan(srun(2, MASTER_ADDR="gpu07-ib", MASTER_PORT=1234), num_nodes=2).tasks
    assert (tasks.address, tasks.port) == ("gpu07-ib", 1234)


REFUSED = {
    "nodes without a starter": ({}, {"num_nodes": 2}, "neither torchrun nor srun started it"),
    "more nodes than asked": (srun(2), {}, "srun started 2. Set trainer.num_nodes=2"),
    "fewer nodes than asked": (torchrun(2), {"num_nodes": 3}, "torchrun started 2. Set trainer.num_nodes=2"),
    "more tasks than devices": (srun(1, 4), {"gpus": 2}, "4 tasks on each node, but the run has 2 .*trainer.gpus=4"),
    "fewer tasks than devices": (torchrun(1, 2), {"gpus": -1}, "2 tasks on each node, but the run has 4"),
    "more tasks than GPUs": (torchrun(1, 5), {}, "5 tasks on a node needs more GPUs than the 4 .*one task per GPU"),
    "two GPUs for each task": (srun(1, 2, SLURM_GPUS_ON_NODE=4), {"visible": 2}, "--gpus-per-task=1"),
    "a list that a task cannot see": (srun(1, 2), {"visible": 1, "gpus": [2, 3]}, "than the 1 visible"),
    "uneven srun": (srun(2, 2, SLURM_STEP_TASKS_PER_NODE="3,1"), {"num_nodes": 2}, "4 tasks unevenly over 2"),
    "uneven torchrun": (torchrun(2, 2, WORLD_SIZE=3), {"num_nodes": 2}, "3 tasks unevenly over 2"),
    "dp in several tasks": (srun(1, 2), {"strategy": "dp"}, "dp is one process.*strategy=ddp"),
    "dp on several nodes": (torchrun(2), {"strategy": "dp", "num_nodes": 2}, "dp is one process"),
    "single on several devices": ({}, {"strategy": "single", "gpus": 2}, "single uses one device"),
    "too few GPUs": ({}, {"gpus": 5}, "than the 4 visible here. Use trainer.gpus=4"),
    "an index too high": ({}, {"gpus": [0, 4]}, "than the 4 visible"),
    "gpus against devices": ({}, {"gpus": 2, "devices": 3}, "contradicts"),
    "gpus against accelerator": ({}, {"gpus": 0, "accelerator": "gpu"}, "contradicts"),
    "accelerator=gpu without one": ({}, {"visible": 0, "accelerator": "gpu"}, "there is no GPU"),
    "a job without a GPU": (srun(), {"visible": 0, "gpus": 2}, "job has no GPU.*--gpus-per-node"),
}


@pytest.mark.parametrize(("env", "options", "message"), REFUSED.values(), ids=REFUSED)
def test_a_mismatch_is_refused(plan, env, options, message):
    with pytest.raises(UsageError, match=message):
        plan(env, **{"visible": 4} | options)


@pytest.mark.parametrize("env", [{}, srun(CUDA_VISIBLE_DEVICES=0)], ids=["alone", "in a job"])
def test_a_gpu_that_torch_cannot_use_is_an_error_and_not_a_slow_run(plan, env):
    with pytest.raises(UsageError, match=r"has a GPU, but torch .* cannot use it"):
        plan(env, device_files=["/dev/nvidia0"])
    assert workers(plan(env, device_files=["/dev/nvidia0"], gpus=0)) == {0: "cpu"}


@pytest.mark.parametrize("env", [{"CUDA_VISIBLE_DEVICES": ""}, {"CUDA_VISIBLE_DEVICES": -1}, srun()])
def test_a_gpu_that_is_hidden_on_purpose_is_no_error(plan, env):
    assert workers(plan(env, device_files=["/dev/nvidia0"])) == {0: "cpu"}
