"""A plain sweep: a trial for every combination of the values."""

from collections.abc import Iterator
from pathlib import Path

from omegaconf import DictConfig

from lockstep import UsageError, notice
from lockstep.run.sweeps.jobs import STUDY, Job, folder_name
from lockstep.run.sweeps.space import Space
from lockstep.run.sweeps.summary import Trial


class Grid:
    """`composed` has a config for each entry of `space.grid()`."""

    def __init__(self, space: Space, composed: list[DictConfig], path: Path) -> None:
        if (path / STUDY).exists():
            raise UsageError(f"{path} holds a search. Add hparams_search=optuna, or choose another output_dir.")
        self._jobs = []
        for number, chosen in enumerate(space.grid()):
            self._jobs.append(Job(number, path / folder_name(chosen), chosen, composed[number]))
        self._results: dict[int, Trial] = {}

    def jobs(self) -> Iterator[Job]:
        for job in self._jobs:
            notice(f"\nTrial {job.number + 1} of {len(self._jobs)}: {' '.join(job.chosen)}")
            yield job

    def record(self, job: Job, status: int) -> None:
        self._results[job.number] = job.result(status)

    @property
    def trials(self) -> list[Trial]:
        return [self._results[number] for number in sorted(self._results)]
