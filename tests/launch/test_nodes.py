"""train.py under torchrun and in srun's environment, with real processes on loopback."""

import ipaddress
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch

pytestmark = pytest.mark.slow

TRAIN = Path(__file__).parents[2] / "train.py"
PATIENCE = 240  # seconds; far below the ten minutes for which ranks wait to meet
OPTIONS = (
    *("experiment=classifier", "trainer.accelerator=cpu", "trainer.precision=64-true", "trainer.max_epochs=2"),
    *("callbacks=checkpoints", "+callbacks.pause._target_=faults.Pause", "data._target_=faults.Rows"),
    "output_dir=run",
)
# Steered by the environment, so that every node and every start has the same config.
FAULTS = """
import os, pathlib, time
import pytorch_lightning as pl
from torch.utils.data import Subset
from lockstep.distributed import stop_signals
from lockstep_examples.data.digits import Digits

class Pause(pl.Callback):
    def on_train_batch_start(self, trainer, *_):
        if str(trainer.global_step) == os.environ.get("PAUSE_AT"):
            pathlib.Path("paused").touch()
            while pathlib.Path("paused").exists():
                time.sleep(0.05)
        # Two steps in each start, and then no more until a stop signal or the test says so.
        if "CRAWL" in os.environ:
            self.steps = getattr(self, "steps", 0) + 1
            go_on = lambda: pathlib.Path("hurry").exists() or stop_signals.received
            while self.steps > 2 and not trainer.strategy.reduce_boolean_decision(go_on(), all=False):
                pathlib.Path("stepped").touch()
                time.sleep(0.05)

class Rows(Digits):
    def load(self):
        splits = super().load()
        # 8 batches, the last of 3 rows, which leaves one of four ranks without any.
        return splits | {"train": Subset(splits["train"], range(0, 4 * int(os.environ.get("ROWS", 899)), 4))}
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(0.05)


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def kill(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


class Task(psutil.Popen):
    def family(self):
        return [self, *self.children(recursive=True)]

    def end(self, seconds=PATIENCE):
        """The exit status and the output."""
        return self.wait(seconds), self.log.read_text()


class Cluster:
    """Starts commands in one folder, and ends whatever is left of them."""

    def __init__(self, folder):
        self.folder, self.tasks, self.seen = folder, [], []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for task in self.tasks:
            with suppress(psutil.NoSuchProcess):
                kill(task.family())
            print(task.log.read_text())
        kill(self.seen)

    def start(self, *options, starter=(), cwd=".", **variables):
        (self.folder / cwd).mkdir(exist_ok=True)
        (self.folder / cwd / "faults.py").write_text(FAULTS)
        env = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM_", "MASTER_"))}
        env |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"} | {k: str(v) for k, v in variables.items()}
        command, log = [sys.executable, *starter, TRAIN, *OPTIONS, *options], self.folder / f"{len(self.tasks)}.log"
        with log.open("w") as file:
            task = Task(command, cwd=self.folder / cwd, env=env, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
        task.log = log
        self.tasks.append(task)
        return task

    def torchrun(self, port, node, *options, **variables):
        starter = ["-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={node}"]
        starter += ["--master-addr=127.0.0.1", f"--master-port={port}"]
        return self.start("trainer.num_nodes=2", *options, starter=starter, **variables)

    def srun(self, port, nodes, per_node, task, *options, **variables):
        slurm = {"JOB_ID": 41, "STEP_ID": 0, "STEP_NUM_NODES": nodes, "STEP_NUM_TASKS": nodes * per_node}
        slurm |= {"NTASKS": nodes * per_node, "STEP_NODELIST": "127.0.0.1", "PROCID": task}
        slurm |= {"NODEID": task // per_node, "LOCALID": task % per_node}
        variables |= {f"SLURM_{name}": value for name, value in slurm.items()}
        return self.start(f"trainer.num_nodes={nodes}", *options, MASTER_PORT=port, **variables)

    def wait_for_pause(self):
        running = [task for task in self.tasks if task.poll() is None]
        wait_until(lambda: (self.folder / "paused").exists() or not all(map(alive, running)))
        assert all(map(alive, running))
        self.seen += [process for task in running for process in task.family()]

    def go_on(self):
        (self.folder / "paused").unlink()


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path) as cluster:
        yield cluster


def results(folder):
    weights = torch.load(folder / "run/checkpoints/last.ckpt", weights_only=True)["state_dict"]
    return weights, json.loads((folder / "run/metrics.json").read_text())


@pytest.fixture(scope="module")
def one_device(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("one_device")) as cluster:
        assert cluster.start().end()[0] == 0
        return results(cluster.folder)


def assert_finish_like(one_device, cluster, tasks):
    statuses, outputs = zip(*(task.end() for task in tasks), strict=True)
    assert set(statuses) == {0}
    torch.testing.assert_close(results(cluster.folder), one_device, rtol=0, atol=1e-9)
    return "".join(outputs)


def assert_refused(cluster, tasks, message):
    statuses, outputs = zip(*(task.end() for task in tasks), strict=True)
    assert 0 not in statuses
    assert message in "".join(outputs)
    assert not (cluster.folder / "run/checkpoints").exists()


def listening(tasks):
    connections = [each for task in tasks for process in task.family() for each in process.net_connections()]
    return [ipaddress.ip_address(each.laddr.ip) for each in connections if each.status == psutil.CONN_LISTEN]


def test_two_torchrun_nodes_match_one_device(cluster, one_device):
    port = free_port()
    output = assert_finish_like(one_device, cluster, [cluster.torchrun(port, n, "trainer.gpus=2") for n in (0, 1)])
    assert output.count("2 CPU replicas on each of 2 nodes") == output.count("Run folder") == 1


def test_a_lost_node_ends_the_run_and_a_restart_resumes_it(cluster, one_device):
    port, options = free_port(), ("resume=true", "callbacks.checkpoints.every_seconds=0")
    survivor, lost = cluster.torchrun(port, 0, *options), cluster.torchrun(port, 1, *options, PAUSE_AT=11)
    cluster.wait_for_pause()
    kill(lost.family())
    status, output = survivor.end(30)
    assert status != 0
    assert "Rank 0 lost contact with another rank" in output
    wait_until(lambda: not any(map(alive, cluster.seen)), 30)

    port = free_port()
    output = assert_finish_like(one_device, cluster, [cluster.torchrun(port, node, *options) for node in (0, 1)])
    assert "Resuming at step 1" in output  # 11, or 10 if the last write was cut short


def test_torchruns_nodes_leave_and_join_and_the_weights_are_an_unbroken_runs(cluster, tmp_path_factory):
    exact = ("data.shards=3", "trainer.deterministic=true", "trainer.precision=32-true", "trainer.max_epochs=3")
    with Cluster(tmp_path_factory.mktemp("unbroken")) as unbroken:
        assert unbroken.start(*exact).end()[0] == 0
    port, log = free_port(), lambda: "".join(task.log.read_text() for task in cluster.tasks)

    variables = {"CRAWL": 1, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1}

    def agent(hosts):
        starter = ["-m", "torch.distributed.run", "--nnodes=1:3", "--max-restarts=5", "--local-addr=127.0.0.1"]
        starter += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--rdzv-id=test"]
        starter += [f"--rdzv-conf=is_host={hosts},last_call_timeout=5,keep_alive_interval=2"]
        return cluster.start(*exact, "callbacks.checkpoints.every_seconds=0", starter=starter, **variables)

    def trains_on(layout):
        wait_until(lambda: re.findall(r"ddp on .*|single on .*", log()).count(layout) > seen.count(layout))
        seen.append(layout)
        (cluster.folder / "stepped").unlink(missing_ok=True)
        wait_until((cluster.folder / "stepped").exists)

    seen, first = [], agent(1)
    trains_on("single on the CPU.")
    second, third = agent(0), agent(0)
    trains_on("ddp on the CPU on each of 3 nodes.")
    kill(second.family())
    seen = re.findall(r"ddp on .*|single on .*", log())
    trains_on("ddp on the CPU on each of 2 nodes.")
    (cluster.folder / "hurry").touch()
    assert (first.end()[0], third.end()[0]) == (0, 0)
    steps = sorted(map(int, re.findall(r"Resuming at step (\d+)", log())))
    assert len(steps) >= 2 and 0 < steps[0] <= steps[-1] < 24
    torch.testing.assert_close(results(cluster.folder), results(unbroken.folder), rtol=0, atol=0)


def test_a_node_that_joins_without_max_restarts_or_an_output_dir_goes_on_with_the_run(cluster, one_device):
    port = free_port()

    def agent(hosts):
        starter = ["-m", "torch.distributed.run", "--nnodes=1:2", "--local-addr=127.0.0.1", "--rdzv-backend=c10d"]
        starter += [f"--rdzv-endpoint=127.0.0.1:{port}", f"--rdzv-conf=is_host={hosts},last_call_timeout=3"]
        return cluster.start("output_dir=null", starter=starter, CRAWL=1, TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1)

    first = agent(1)
    wait_until((cluster.folder / "stepped").exists)
    tasks = [first, agent(0)]
    wait_until(lambda: "each of 2 nodes" in "".join(task.log.read_text() for task in tasks))
    (cluster.folder / "hurry").touch()
    [folder] = cluster.folder.glob("outputs/*/*")
    (cluster.folder / "run").symlink_to(folder)
    assert "Resuming at step 3" in assert_finish_like(one_device, cluster, tasks)


def test_nodes_with_different_secrets_are_refused_at_the_start(cluster):
    port = free_port()
    tasks = [cluster.srun(port, 2, 1, 0), cluster.srun(port, 2, 1, 1, LOCKSTEP_SECRET="another job's long secret")]
    assert_refused(cluster, tasks, "not signed with this job's secret")


def test_a_run_saves_and_ends_when_its_torchrun_is_killed(cluster):
    starter = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    task = cluster.start("trainer.max_epochs=100000", starter=starter, PAUSE_AT=3)
    cluster.wait_for_pause()
    task.kill()
    task.wait()
    cluster.go_on()
    wait_until(lambda: not any(map(alive, cluster.seen)), 30)
    assert "Stopped by a signal. To resume" in task.log.read_text()


def test_sruns_tasks_all_save_on_one_tasks_signal_and_resume_in_another_shape(cluster, one_device):
    port = free_port()
    tasks = [cluster.srun(port, 1, 2, 0), cluster.srun(port, 1, 2, 1, PAUSE_AT=3)]  # a task per device
    cluster.wait_for_pause()
    addresses = listening(tasks)
    assert addresses and all(address.is_loopback for address in addresses)
    tasks[1].children()[0].send_signal(signal.SIGUSR1)
    cluster.go_on()
    assert [task.end()[0] for task in tasks] == [128 + signal.SIGUSR1] * 2

    port = free_port()
    tasks = [cluster.srun(port, 2, 1, node, "trainer.gpus=2", "resume=true") for node in (0, 1)]  # a task per node
    assert "Resuming at step 4" in assert_finish_like(one_device, cluster, tasks)


def test_a_run_on_one_machine_listens_on_loopback_only(cluster):
    task = cluster.start("trainer.gpus=2", PAUSE_AT=1)
    cluster.wait_for_pause()
    addresses = listening([task])
    assert addresses and all(address.is_loopback for address in addresses)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("optimizer.lr=0.5", "different configs: optimizer.lr (0.01 against 0.5)"),
        ("trainer.gpus=2", "different numbers of devices"),
        ("trainer.num_nodes=3", "Another task was refused: The run has trainer.num_nodes=3"),
    ],
)
def test_nodes_with_different_commands_are_refused_at_the_start(cluster, option, message):
    port = free_port()
    assert_refused(cluster, [cluster.torchrun(port, 0), cluster.torchrun(port, 1, option)], message)


def test_nodes_with_different_data_take_the_first_ones(cluster, one_device):
    port = free_port()
    tasks = [cluster.srun(port, 2, 1, 0), cluster.srun(port, 2, 1, 1, ROWS=898)]
    assert "rank 0 has 899 samples, and rank 1 has 898" in assert_finish_like(one_device, cluster, tasks)


def test_a_node_that_cannot_connect_leaves_nobody_waiting(cluster):
    port = free_port()
    tasks = [cluster.srun(port, 2, 1, 0), cluster.srun(port, 2, 1, 1, GLOO_SOCKET_IFNAME="missing")]
    assert_refused(cluster, tasks, "Rank 0 met the others but cannot connect to them")


def test_resuming_from_a_folder_that_one_node_cannot_see_is_refused(cluster):
    assert cluster.start("trainer.max_epochs=1").end()[0] == 0
    port = free_port()
    tasks = [cluster.srun(port, 2, 1, 0, "resume=true"), cluster.srun(port, 2, 1, 1, "resume=true", cwd="elsewhere")]
    statuses, outputs = zip(*(task.end() for task in tasks), strict=True)
    assert statuses == (2, 2)
    assert "Rank 0 finds step 8 in run/checkpoints/last.ckpt, but rank 1 finds nothing" in "".join(outputs)
