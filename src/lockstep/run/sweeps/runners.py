"""Where a sweep's trials run: in processes on this machine, or through one of Hydra's launcher plugins."""

import copy
import itertools
import os
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from hydra._internal.callbacks import Callbacks
from hydra.core.plugins import Plugins
from hydra.types import HydraContext
from omegaconf import DictConfig, read_write

from lockstep.config import hydra_settings, options, settings
from lockstep.config.settings import Config
from lockstep.distributed.processes import STOP_SIGNALS, die_with_parent
from lockstep.distributed.threads import use_cores
from lockstep.files import write_atomically, writing
from lockstep.launch import launcher, topology, worker
from lockstep.messages import UsageError, notice
from lockstep.run import training, workers
from lockstep.run.sweeps.trials import Job

LOG, STATUS = "output.log", ".status"  # in a trial's folder
SUBMITTED = ".submitit"  # in the sweep's. A job is a pickle of its config, secrets included, until it has ended.
HYDRA_TIMEOUT_MINUTES = 60
TEN_YEARS_IN_MINUTES = 10 * 365 * 24 * 60  # submitit has no value for no limit


class StoppedError(Exception):
    """The sweep cannot go on now, and can be resumed."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


@dataclass
class Slot:
    """The part of this machine that one trial at a time may use."""

    gpus: list[int] | None = None  # None leaves the config's choice
    threads: int | None = None

    def train(self, config: DictConfig) -> int:
        settings.resolve(config)  # which points ${hydra:...} at this trial
        hydra_settings.set_environment(config)
        if self.gpus:
            config.trainer.gpus, config.trainer.devices = self.gpus, None
        if self.threads and "OMP_NUM_THREADS" not in os.environ:
            use_cores(self.threads)
        return workers.run(training.train, config)


def choose(head: DictConfig, configs: list[Config], searching: bool) -> "Local | Plugin":
    tasks, plugin, count = topology.find_tasks(), head.hydra.launcher, head.get("parallel_trials")
    if tasks.nodes * tasks.per_node > 1:
        raise UsageError(f"A sweep starts its own processes, but {tasks.starter} started several. Start one task.")
    if count is not None and (type(count) is not int or count < 1):
        raise UsageError(f"parallel_trials={count} is not valid. It must be a whole number from 1.")
    if plugin._target_ == hydra_settings.BASIC_LAUNCHER:
        return Local(slots(configs, count or 1))
    for config in configs:
        if plugin.get("nodes", 1) != config["trainer"]["num_nodes"]:
            raise UsageError("hydra.launcher.nodes and trainer.num_nodes differ. Give both the same number.")
    count = count or (1 if searching else None)  # a search learns only from the trials that have ended
    if plugin._target_.endswith(".LocalLauncher"):  # submitit's, which would put every trial on the same GPUs at once
        if plugin.tasks_per_node > 1:
            raise UsageError("A local trial starts its own processes. Use trainer.gpus, not tasks_per_node.")
        if plugin.gpus_per_node:
            raise UsageError("Local trials are given their GPUs by Lockstep. Use trainer.gpus, not gpus_per_node.")
        _lift_default_time_limit(head)
        local = slots(configs, count)
        return Plugin(head, len(local), local)
    return Plugin(head, count, [])


def _lift_default_time_limit(head: DictConfig) -> None:
    """Hydra's hour is meant for a cluster. Locally it would interrupt each trial three times, and then end it."""
    plugin = head.hydra.launcher
    was_typed = "hydra.launcher.timeout_min" in map(options.key_of, head.hydra.overrides.hydra)
    if plugin.timeout_min == HYDRA_TIMEOUT_MINUTES and not was_typed:
        with read_write(plugin):
            plugin.timeout_min = TEN_YEARS_IN_MINUTES


def slots(configs: list[Config], count: int | None) -> list[Slot]:
    """`count` shares of this machine, or as many as there is room for."""
    specs = [topology.plan(config) for config in configs]
    each, cores = max(len(spec.devices) for spec in specs), _cores()
    on_gpu = [config for config, spec in zip(configs, specs, strict=True) if spec.devices[0].type == "cuda"]
    if count == 1:
        return [Slot()]
    if not on_gpu:
        count = count or max(1, cores // each)
        return [Slot(threads=max(1, cores // count))] * count
    trainer = on_gpu[0]["trainer"]
    if len({spec.devices for spec in specs}) > 1 or isinstance(trainer["gpus"] or trainer["devices"], list):
        if count is None:
            return [Slot()]
        raise UsageError(
            "Trials that run side by side need one count of GPUs each, such as trainer.gpus=1. "
            "Choose the GPUs with CUDA_VISIBLE_DEVICES."
        )
    present = len(
        topology.plan(on_gpu[0] | {"strategy": "ddp", "trainer": trainer | {"gpus": -1, "devices": None}}).devices
    )
    count = count or present // each
    if count * each > present:
        raise UsageError(f"parallel_trials={count} needs {count * each} GPUs, and {present} are visible. Lower it.")
    return [Slot(list(range(at * each, (at + 1) * each)), max(1, cores // count)) for at in range(count)]


def _cores() -> int:
    """Those that this process may use, which a cluster or `taskset` may have limited."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


class Local:
    """Forks a process for each trial, as soon as a slot is free."""

    def __init__(self, slots: list[Slot]) -> None:
        self.free, self.quiet = list(slots), len(slots) > 1
        self.running: dict[int, tuple[Job, Slot]] = {}
        self.stop = 0  # the exit status, once a signal has come

    def run(self, jobs: Iterator[Job], path: Path) -> Iterator[tuple[Job, int]]:
        previous = {number: signal.signal(number, self._on_signal) for number in STOP_SIGNALS}
        try:
            while True:
                while self.free and not self.stop and (job := next(jobs, None)):
                    self._start(job, self.free.pop(0))
                if not self.running:
                    break
                job, status = self._wait()
                if status > worker.INTERRUPTED:
                    self._on_signal(status - worker.INTERRUPTED, None)
                else:
                    yield job, status
        finally:
            self._terminate()
            for number, handler in previous.items():
                signal.signal(number, handler)
        if self.stop:
            raise StoppedError("Stopped by a signal.", self.stop)

    def _on_signal(self, number: int, _frame: Any) -> None:
        if number == signal.SIGINT and self.stop == worker.INTERRUPTED + number and _frame:
            raise KeyboardInterrupt
        self.stop = self.stop or worker.INTERRUPTED + number
        self._terminate()

    def _terminate(self) -> None:
        for pid in self.running:
            os.kill(pid, signal.SIGTERM)

    def _start(self, job: Job, slot: Slot) -> None:
        sys.stdout.flush()
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # until both sides know of each other
        if not self.stop:
            if (pid := os.fork()) == 0:
                self._in_child(job, slot)
            self.running[pid] = job, slot
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    def _in_child(self, job: Job, slot: Slot) -> NoReturn:
        status = worker.CRASHED
        try:
            die_with_parent()
            for number in STOP_SIGNALS:  # which stay blocked until the launcher has its handlers
                signal.signal(number, signal.SIG_DFL)
            if self.quiet:
                _write_output_to(job.path)
            status = slot.train(job.config)
        except UsageError as error:
            notice(f"Error: {error}")
            status = worker.BAD_INPUT
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(status)

    def _wait(self) -> tuple[Job, int]:
        while True:
            time.sleep(launcher.TICK)
            for pid in self.running:
                if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                    job, slot = self.running.pop(pid)  # before it is reaped, and its id can become another's
                    self.free.append(slot)
                    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
                    status = status if status >= 0 else worker.CRASHED
                    if self.quiet:
                        _say_how_it_ended(job, status)
                    return job, status


@dataclass
class _Task:
    """What a plugin's job calls, in a process that knows nothing of the command that submitted it."""

    trials: list[tuple[Job, Slot]]
    local: bool
    patience: float  # seconds for which a stopped job waits to be requeued
    argv: list[str] = field(default_factory=lambda: sys.argv)
    import_path: list[str] = field(default_factory=lambda: sys.path)
    visible_gpus: str | None = field(default_factory=lambda: os.environ.get("CUDA_VISIBLE_DEVICES"))

    def __call__(self, config: DictConfig) -> None:
        job, slot = self.trials[config.trial]
        sys.argv, sys.path = self.argv, self.import_path
        if self.local:  # submitit has hidden them all
            os.environ.pop("CUDA_VISIBLE_DEVICES", None)
            os.environ.update({} if self.visible_gpus is None else {"CUDA_VISIBLE_DEVICES": self.visible_gpus})
        _write_output_to(job.path)
        job.config.resume = True  # the job may have been requeued
        try:
            status = slot.train(job.config)
        except UsageError as error:
            notice(f"Error: {error}")
            status = worker.BAD_INPUT
        if status > worker.INTERRUPTED:
            # A pre-emption is SIGTERM, and then the signal at which submitit requeues the job and exits. Leaving sooner
            # would end the job for good. So would another task's leaving before the first has requeued it.
            time.sleep(self.patience)
            sys.exit(status)  # with no result, since the cluster may start this job again
        if int(os.environ.get("SLURM_PROCID", 0)) == 0:
            write_atomically(job.path / STATUS, str(status))


class Plugin:
    """Hands the trials to a launcher plugin, `count` at a time or all at once, and waits for each batch."""

    def __init__(self, head: DictConfig, count: int | None, slots: list[Slot]) -> None:
        self.head, self.count, self.slots = head, count, slots

    def run(self, jobs: Iterator[Job], path: Path) -> Iterator[tuple[Job, int]]:
        while batch := list(itertools.islice(jobs, self.count)):
            problem = ""
            for job in batch:
                (job.path / STATUS).unlink(missing_ok=True)
            with writing(kept := path / SUBMITTED):
                kept.mkdir(mode=0o700, exist_ok=True)
            try:
                self._launch(batch, path)
            except KeyboardInterrupt:
                raise StoppedError(f"Stopped. {_GO_ON}", worker.INTERRUPTED + signal.SIGINT) from None
            except Exception as error:  # each plugin has its own, for a job that was refused, cancelled or timed out
                problem = "\n".join(str(error).strip().splitlines()[:6])
            ended = [job for job in batch if (job.path / STATUS).exists()]
            for job in ended:
                status = int((job.path / STATUS).read_text())
                _say_how_it_ended(job, status)
                yield job, status
            if len(ended) < len(batch):
                left = f"{len(batch) - len(ended)} of {len(batch)} trials have no result"
                raise StoppedError(
                    f"Error: {left}. The launcher says: {problem or 'nothing'}\n{_GO_ON}", worker.CRASHED
                )
            for file in kept.rglob("*.pkl"):
                file.unlink()

    def _launch(self, batch: list[Job], path: Path) -> None:
        """The plugin composes a config for each job. That one only names a trial, whose own config is in the task."""
        config = copy.deepcopy(self.head)
        with read_write(config.hydra):
            config.hydra.sweep.dir, config.hydra.job.config_name = str(path.resolve()), None
            config.hydra.overrides.hydra = [
                options.quoted(f"hydra.sweep.dir={path.resolve()}"),
                *(
                    "hydra.sweep.subdir=.",
                    "hydra.output_subdir=null",
                    "hydra/job_logging=none",
                    "hydra.job.chdir=false",
                ),
            ]
        settings.publish_hydra(config, str(path.resolve()))
        trials = list(zip(batch, self.slots or itertools.repeat(Slot()), strict=False))
        task = _Task(trials, bool(self.slots), config.hydra.launcher.get("signal_delay_s", 0))
        context = HydraContext(options.new_hydra().config_loader, Callbacks(config))
        plugin = Plugins.instance().instantiate_launcher(hydra_context=context, task_function=task, config=config)
        notice(f"\nWaiting for {type(plugin).__name__}. Each trial's folder in {path} has its {LOG}.")
        for result in plugin.launch([[f"+trial={at}"] for at in range(len(batch))], batch[0].number):
            _ = result.return_value  # raises what the task raised


_GO_ON = "Jobs that are queued or running go on, so wait for them or cancel them."


def _write_output_to(trial_folder: Path) -> None:
    with writing(trial_folder / LOG):
        trial_folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(trial_folder / LOG, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)


def _say_how_it_ended(job: Job, status: int) -> None:
    if status == 0:
        notice(f"Trial {job.number + 1} has ended.")
    elif status < worker.INTERRUPTED:
        log = job.path / LOG
        lines = log.read_text(errors="replace").strip().splitlines() if log.exists() else []
        notice(f"Trial {job.number + 1} did not finish. {log} ends with:\n  {lines[-1] if lines else ''}")
