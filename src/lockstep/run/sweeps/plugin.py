"""Runs a sweep's trials through one of Hydra's launcher plugins, such as submitit's for SLURM."""

import copy
import itertools
import os
import signal
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from hydra._internal.callbacks import Callbacks
from hydra.core.plugins import Plugins
from hydra.types import HydraContext
from omegaconf import DictConfig, read_write

from lockstep import UsageError, launch, notice
from lockstep.config import config_files, settings
from lockstep.config.overrides import key_of, quoted
from lockstep.files import write_atomically, writing
from lockstep.run.scripts import Stages
from lockstep.run.sweeps.jobs import LOG, Job, StoppedError
from lockstep.run.sweeps.slots import Slot, share_machine
from lockstep.run_folder.plain import Config

STATUS = ".status"  # in a trial's folder
SUBMITTED = ".submitit"  # in the sweep's. A job is a pickle of its config, secrets included, until it has ended.
HYDRA_TIMEOUT_MINUTES = 60
TEN_YEARS_IN_MINUTES = 10 * 365 * 24 * 60  # submitit has no value for no limit
_JOBS_GO_ON = "Jobs that are queued or running go on, so wait for them or cancel them."


class PluginLauncher:
    """Hands the trials to the plugin under `hydra.launcher`, `count` at a time or all at once, and waits for them."""

    def __init__(self, head: DictConfig, configs: list[Config], count: int | None, stages: Stages) -> None:
        self._head = head
        self._stages = stages
        self._count = count
        self._slots: list[Slot] = []  # none on a cluster, which gives each job its devices
        plugin = head.hydra.launcher
        if any(plugin.get("nodes", 1) != config["trainer"]["num_nodes"] for config in configs):
            raise UsageError("hydra.launcher.nodes and trainer.num_nodes differ. Give both the same number.")
        if plugin._target_.endswith(".LocalLauncher"):  # submitit's, which would put all trials on the same GPUs
            _prepare_local_submitit(head)
            self._slots = share_machine(configs, count)
            self._count = len(self._slots)

    def run(self, jobs: Iterator[Job]) -> Iterator[tuple[Job, int]]:
        """Yield each job with its exit status, once all of its batch have ended."""
        while batch := list(itertools.islice(jobs, self._count)):
            yield from self._run_batch(batch)

    def _run_batch(self, batch: list[Job]) -> Iterator[tuple[Job, int]]:
        submitted = batch[0].path.parent / SUBMITTED
        with writing(submitted):
            submitted.mkdir(mode=0o700, exist_ok=True)
        for job in batch:
            (job.path / STATUS).unlink(missing_ok=True)
        problem = ""
        try:
            self._submit_and_wait(batch)
        except KeyboardInterrupt:
            raise StoppedError(f"Stopped. {_JOBS_GO_ON}", launch.INTERRUPTED + signal.SIGINT) from None
        except Exception as error:  # each plugin has its own, for a job that was refused, cancelled or timed out
            problem = "\n".join(str(error).strip().splitlines()[:6])

        ended = [job for job in batch if (job.path / STATUS).exists()]
        for job in ended:
            status = int((job.path / STATUS).read_text())
            job.say_how_it_ended(status)
            yield job, status
        if len(ended) < len(batch):
            raise StoppedError(
                f"Error: {len(batch) - len(ended)} of {len(batch)} trials have no result. "
                f"The launcher says: {problem or 'nothing'}\n{_JOBS_GO_ON}",
                launch.CRASHED,
            )
        for file in submitted.rglob("*.pkl"):
            file.unlink()

    def _submit_and_wait(self, batch: list[Job]) -> None:
        """The plugin composes a config for each job. That one only names a trial, whose own config is in the task."""
        sweep_folder = batch[0].path.parent
        config = _config_for_plugin(self._head, str(sweep_folder.resolve()))
        task = _Task(batch, self._slots, self._stages, config.hydra.launcher.get("signal_delay_s", 0))
        context = HydraContext(config_files.new_hydra().config_loader, Callbacks(config))
        plugin = Plugins.instance().instantiate_launcher(hydra_context=context, task_function=task, config=config)
        notice(f"\nWaiting for {type(plugin).__name__}. Each trial's folder in {sweep_folder} has its {LOG}.")
        for result in plugin.launch([[f"+trial={index}"] for index in range(len(batch))], batch[0].number):
            _ = result.return_value  # raises what the task raised


def _prepare_local_submitit(head: DictConfig) -> None:
    plugin = head.hydra.launcher
    if plugin.tasks_per_node > 1:
        raise UsageError("A local trial starts its own processes. Use trainer.gpus, not tasks_per_node.")
    if plugin.gpus_per_node:
        raise UsageError("Local trials are given their GPUs by Lockstep. Use trainer.gpus, not gpus_per_node.")
    # Hydra's hour is meant for a cluster. Locally it would interrupt each trial three times, and then end it.
    was_typed = "hydra.launcher.timeout_min" in map(key_of, head.hydra.overrides.hydra)
    if plugin.timeout_min == HYDRA_TIMEOUT_MINUTES and not was_typed:
        with read_write(plugin):
            plugin.timeout_min = TEN_YEARS_IN_MINUTES


def _config_for_plugin(head: DictConfig, sweep_folder: str) -> DictConfig:
    """Return a config under which Hydra makes no folders, files or logs of its own."""
    config = copy.deepcopy(head)
    with read_write(config.hydra):
        config.hydra.sweep.dir = sweep_folder
        config.hydra.job.config_name = None
        config.hydra.overrides.hydra = [
            quoted(f"hydra.sweep.dir={sweep_folder}"),
            "hydra.sweep.subdir=.",
            "hydra.output_subdir=null",
            "hydra/job_logging=none",
            "hydra.job.chdir=false",
        ]
    settings.publish_hydra(config, sweep_folder)
    return config


@dataclass
class _Task:
    """What a plugin's job calls, in a process that knows nothing of the command that submitted it."""

    jobs: list[Job]
    slots: list[Slot]  # one for each job, if they run on this machine
    stages: Stages
    patience: float  # seconds for which a stopped job waits to be requeued
    argv: list[str] = field(default_factory=lambda: sys.argv)
    import_path: list[str] = field(default_factory=lambda: sys.path)
    visible_gpus: str | None = field(default_factory=lambda: os.environ.get("CUDA_VISIBLE_DEVICES"))

    def __call__(self, config: DictConfig) -> None:
        sys.argv = self.argv
        sys.path = self.import_path
        job = self.jobs[config.trial]
        slot = Slot()
        if self.slots:
            slot = self.slots[config.trial]
            self._show_gpus()
        job.write_output_to_log()
        job.composed.resume = True  # the job may have been requeued
        status = job.train(self.stages, slot)
        if status > launch.INTERRUPTED:
            # A pre-emption is SIGTERM, and then the signal at which submitit requeues the job and exits. Leaving sooner
            # would end the job for good. So would another task's leaving before the first has requeued it.
            time.sleep(self.patience)
            sys.exit(status)  # with no result, since the cluster may start this job again
        if int(os.environ.get("SLURM_PROCID", 0)) == 0:
            write_atomically(job.path / STATUS, str(status))

    def _show_gpus(self) -> None:
        """submitit's local launcher has hidden them all."""
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        if self.visible_gpus is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = self.visible_gpus
