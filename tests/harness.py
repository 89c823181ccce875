"""Real processes without the wait: each is forked from a server that has already imported Lightning.

train("experiment=vae", f"output_dir={tmp_path}").succeeds()   # a command; or .refuses("a word of the error")
on("ddp2", lambda make_trainer: ...)                           # a function under a layout: each rank's result
"""

import json
import multiprocessing
import os
import pickle
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import cloudpickle
import pandas as pd
import psutil
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins.environments import LightningEnvironment

import lockstep
from lockstep.launch import launcher
from lockstep.launch.topology import WorkerSpec
from lockstep.run import cli

ROOT = Path(__file__).parents[1]
CPU = torch.device("cpu")
GPUS = (torch.device("cuda", 0), torch.device("cuda", 1))
VISIBLE = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES")}  # other jobs see no GPU
QUIET = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
SERVER = multiprocessing.get_context("forkserver")
SERVER.set_forkserver_preload(
    ["lockstep.run.train_command", "lockstep.run.evaluation", "cloudpickle", "pandas", "pytest"]
)


def _pickled(function):
    """With its code, since another process cannot import a test module by its name."""
    if function.__module__.partition(".")[0] not in (__name__, "lockstep"):
        cloudpickle.register_pickle_by_value(sys.modules[function.__module__])
    return cloudpickle.dumps(function)


def _child(function, arguments, log, cwd, environment):
    os.setsid()
    multiprocessing.set_start_method("fork", force=True)  # as in any other process
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update({key: value for key, value in environment.items() if value is not None})
    sys.argv = [str(ROOT / "train.py"), *map(str, arguments)]
    status = pickle.loads(function)(list(arguments))
    sys.stdout.flush()
    os._exit(status)


class Job:
    """`function(arguments)`, which returns an exit status. It has its own session, so what it leaves can be found."""

    started = []  # noqa: RUF012 - conftest.py ends them after each test

    def __init__(self, function, *arguments, cwd=None, **environment):
        self._scratch = tempfile.TemporaryDirectory()
        self._log = Path(self._scratch.name, "log")
        self._log.touch()
        environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", **environment}
        self._process = SERVER.Process(
            target=_child, args=(_pickled(function), arguments, self._log, cwd or self._scratch.name, environment)
        )
        self._process.start()
        self.pid = self._process.pid
        self.started.append(self)

    @property
    def output(self):
        return self._log.read_text()

    def is_running(self):
        return self._process.is_alive()

    def wait(self, seconds=300):
        self._process.join(seconds)
        self.status = self._process.exitcode
        if self.status is None:
            raise AssertionError(f"Still running after {seconds} s:\n{self.output}")
        return self

    def succeeds(self):
        assert self.wait().status == 0, self.output
        return self

    def refuses(self, *words):
        assert self.wait().status == 2, self.output
        assert "Traceback" not in self.output, self.output
        assert self.output.count("Error: ") == 1, self.output
        assert all(word in self.output for word in words), self.output
        return self

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with suppress(OSError, psutil.Error):
                if os.getsid(process.pid) == self.pid and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def signal_all(self, number):
        """As SLURM does: to every process of the job, also those that left its session, such as W&B's helper."""
        parent = psutil.Process(self.pid)
        for process in [*parent.children(recursive=True), parent]:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        return self

    def end(self):
        if self.is_running():  # else its id may be another's by now, and its workers die with it
            for process in self.processes():
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self._process.kill()

    def leaves_nothing(self, seconds=30):
        until(lambda: not self.processes(), seconds)
        return self


def _command(name):
    def start(*arguments, **options):
        return Job(_run, name, *map(str, arguments), **options)

    return start


def _run(arguments):
    del sys.argv[1]
    return getattr(cli, arguments[0])(arguments[1:])


train, evaluate, verify = map(_command, ("train", "evaluate", "verify"))


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"not within {seconds} s"
        time.sleep(0.02)


def checkpoint(folder, name="last"):
    return torch.load(Path(folder, "checkpoints", f"{name}.ckpt"), weights_only=True)


def metrics(folder):
    return json.loads(Path(folder, "metrics.json").read_text())


def history(folder):
    """metrics.csv without the timings, which no two runs share."""
    return pd.read_csv(Path(folder, "metrics.csv"), usecols=lambda name: not name.startswith("perf/"))


def assert_same(actual, expected, tolerance=1e-9):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance, check_device=False)


def assert_same_run(folder, expected, tolerance=1e-9):
    for name in ("last", "best"):
        own, other = checkpoint(folder, name), checkpoint(expected, name)
        assert_same(own["state_dict"], other["state_dict"], tolerance)
        assert_same(own["optimizer_states"][0]["state"], other["optimizer_states"][0]["state"], tolerance)
        assert own["global_step"] == other["global_step"]
    own, other = checkpoint(folder), checkpoint(expected)
    for one, expected_state in zip(own["lr_schedulers"], other["lr_schedulers"], strict=True):
        assert one == expected_state | ({"best": pytest.approx(expected_state["best"])} if "best" in one else {})
    waits = [[state.get("wait_count") for state in each["callbacks"].values()] for each in (own, other)]
    assert waits[0] == waits[1]
    histories = [history(each) for each in (folder, expected)]
    pd.testing.assert_frame_equal(*histories, atol=tolerance, rtol=0, check_like=True)
    assert metrics(folder) == pytest.approx(metrics(expected), abs=tolerance)


def stock_trainer(shards=None, strategy_options=None, **options):
    return pl.Trainer(accelerator="cpu", devices=1, **QUIET | {"precision": "64-true", "max_epochs": 2} | options)


def _trainer_for(spec):
    def make(shards=None, strategy_options=None, **options):
        strategy = (lockstep.DDPStrategy if spec.strategy == "ddp" else lockstep.DPStrategy)(
            shards,
            parallel_devices=list(spec.devices),
            cluster_environment=LightningEnvironment(),
            **{"seed": 0} | (strategy_options or {}),
        )
        return pl.Trainer(strategy=strategy, **QUIET | {"precision": "64-true", "max_epochs": 2} | options)

    return make


def _ranks(arguments):
    folder, devices, launcher.TICK = Path(arguments[0]), *arguments[1:]

    def work(spec):
        result = pickle.loads((folder / "function").read_bytes())(_trainer_for(spec))
        (folder / str(spec.rank)).write_bytes(pickle.dumps(result))

    return launcher.launch(work, WorkerSpec("ddp", devices), timeout=60)


def start_ranks(count, function, folder, tick=launcher.TICK, devices=None, **environment):
    Path(folder, "function").write_bytes(_pickled(function))
    return Job(_ranks, str(folder), devices or (CPU,) * count, tick, **(VISIBLE if devices else {}) | environment)


def on(layout, function, devices=None, **environment):
    """Call `function(make_trainer)` under a layout such as "dp2" or "ddp3". Returns each rank's result."""
    strategy, count = layout[:-1], int(layout[-1])
    if strategy != "ddp":
        return [function(_trainer_for(WorkerSpec(strategy, devices or (CPU,) * count)))]
    with tempfile.TemporaryDirectory() as folder:
        start_ranks(count, function, folder, devices=devices, **environment).succeeds()
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(count)]
