"""One trial of a sweep: its folder, how it is trained, and what came of it."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

from omegaconf import DictConfig, open_dict, read_write

from lockstep import UsageError, launch, notice
from lockstep.config import settings
from lockstep.config.overrides import key_of, value_of
from lockstep.files import writing
from lockstep.run import train_command
from lockstep.run.scripts import Stages
from lockstep.run.sweeps.slots import Slot
from lockstep.run.sweeps.summary import Trial
from lockstep.run_folder import folder
from lockstep.run_folder.secrets import redacted_overrides

LOG = "output.log"  # in the folder of a trial that does not write to the terminal
STUDY = "study.log"  # in the folder of a search


class StoppedError(Exception):
    """The sweep cannot go on now, and can be resumed."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


@dataclass
class Job:
    """A trial that is yet to run."""

    number: int  # from 0
    path: Path
    chosen: list[str]  # the overrides that tell it from the other trials
    composed: DictConfig

    def __post_init__(self) -> None:
        self.chosen = redacted_overrides(self.chosen)
        sweep_folder = self.path.parent.resolve()
        hydra = self.composed.hydra
        with read_write(hydra):
            hydra.job.num = self.number
            hydra.job.id = str(self.number)
            hydra.sweep.dir = str(sweep_folder)
        with open_dict(self.composed):
            self.composed.output_dir = str(self.path)
            self.composed.sweep = "-".join(sweep_folder.parts[-2:])

    def train(self, stages: Stages, slot: Slot) -> int:
        """Train in the trial's own process, and return the exit status."""
        if slot.gpus:
            self.composed.trainer.gpus = slot.gpus
            self.composed.trainer.devices = None
        try:
            resolved = settings.resolve(self.composed)  # here, since it may read the environment of a cluster's node
            if slot.threads and "OMP_NUM_THREADS" not in os.environ:
                launch.use_cores(slot.threads)
            return train_command.start(self.composed, resolved, stages)
        except UsageError as error:
            notice(f"Error: {error}")
            return launch.BAD_INPUT

    def write_output_to_log(self) -> None:
        """Send all that this process and its workers print to the trial's log."""
        with writing(self.path / LOG):
            self.path.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self.path / LOG, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        os.dup2(descriptor, 1)
        os.dup2(descriptor, 2)

    def say_how_it_ended(self, status: int) -> None:
        """For a trial whose output went to its log."""
        if status == 0:
            notice(f"Trial {self.number + 1} has ended.")
        elif status < launch.INTERRUPTED:
            log = self.path / LOG
            text = log.read_text(errors="replace") if log.exists() else ""
            last_line = "".join(text.strip().splitlines()[-1:])
            notice(f"Trial {self.number + 1} did not finish. {log} ends with:\n  {last_line}")

    def result(self, status: int) -> Trial:
        outcome = {0: "finished", launch.DIVERGED: "diverged"}.get(status, "failed")
        values = {key_of(override): str(value_of(override)) for override in self.chosen}
        metrics = folder.read_metrics(self.path) if status == 0 else {}
        monitor = self.composed.monitor
        return Trial(self.path.name, values, outcome, metrics, monitor.key, monitor.mode)


def folder_name(chosen: list[str]) -> str:
    """Name a trial by its values and not its number, so that a resumed sweep may add values."""
    text = "_".join(override.lstrip("+").replace("=", "-", 1) for override in redacted_overrides(chosen)) or "trial"
    name = folder.safe_name(text)
    if name != text:  # other values may have been changed into the same name
        name += f"_{hashlib.sha256(text.encode()).hexdigest()[:6]}"
    return name
