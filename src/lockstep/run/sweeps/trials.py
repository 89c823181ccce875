"""A sweep's trials: where each runs, and what came of it."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from omegaconf import DictConfig, OmegaConf, open_dict

from lockstep.config import hydra_settings, options, settings
from lockstep.config.options import Request, key_of, root_of
from lockstep.config.space import Space
from lockstep.launch import worker
from lockstep.messages import UsageError, notice
from lockstep.run_folder import folder, provenance, summary
from lockstep.run_folder.secrets import redacted_overrides

STUDY = "study.log"
_OF_THE_SWEEP = (*settings.COMMAND_KEYS, "output_dir", "resume")


@dataclass
class Job:
    """A trial that is yet to run."""

    number: int  # from 0
    path: Path
    chosen: list[str]  # the overrides that tell it from the other trials
    config: DictConfig

    def __post_init__(self) -> None:
        self.chosen = redacted_overrides(self.chosen)
        sweep_folder = self.path.parent.resolve()
        hydra_settings.number_trial(self.config, self.number, str(sweep_folder))
        with open_dict(self.config):
            self.config.output_dir = str(self.path)
            self.config.sweep = "-".join(sweep_folder.parts[-2:])

    def result(self, status: int) -> summary.Trial:
        outcome = {0: "finished", worker.DIVERGED: "diverged"}.get(status, "failed")
        values = {key_of(override): str(options.value_of(override)) for override in self.chosen}
        metrics = folder.read_metrics(self.path) if status == 0 else {}
        return summary.Trial(
            self.path.name, values, outcome, metrics, self.config.monitor.key, self.config.monitor.mode
        )


def folder_name(chosen: list[str]) -> str:
    """By its values and not its number, so that a resumed sweep may add values."""
    text = "_".join(override.lstrip("+").replace("=", "-", 1) for override in redacted_overrides(chosen)) or "trial"
    name = folder.safe_name(text)
    return name if name == text else f"{name}_{hashlib.sha256(text.encode()).hexdigest()[:6]}"


class Grid:
    """Every combination of the values."""

    def __init__(self, space: Space, configs: list[DictConfig], path: Path) -> None:
        if (path / STUDY).exists():
            raise UsageError(f"{path} holds a search. Add hparams_search=optuna, or choose another output_dir.")
        self._jobs = [
            Job(number, path / folder_name(chosen), chosen, config)
            for number, (chosen, config) in enumerate(zip(space.grid(), configs, strict=True))
        ]
        self._results: dict[int, summary.Trial] = {}

    def jobs(self) -> Iterator[Job]:
        for job in self._jobs:
            notice(f"\nTrial {job.number + 1} of {len(self._jobs)}: {' '.join(job.chosen)}")
            yield job

    def record(self, job: Job, status: int) -> None:
        self._results[job.number] = job.result(status)

    @property
    def trials(self) -> list[summary.Trial]:
        return [trial for _, trial in sorted(self._results.items())]


def print_closing(path: Path, space: Space, trials: list[summary.Trial]) -> None:
    if values := summary.best(trials):
        print(f"To train with the best setting:\n  {provenance.command(_alone(space, values))}\n")
    print(f"Sweep folder: {path}")


def _alone(space: Space, values: dict[str, str]) -> list[str]:
    """The overrides of a single run with these values."""
    chosen = []
    for each in (each for each in space.swept if key_of(each) in values):
        value = values[key_of(each)]
        typed = (one for one in options.values_of(each) if str(options.value_of(one)) == value)
        chosen.append(next(typed, options.quoted(f"{each.partition('=')[0]}={value}")))
    # Folds were a way to compare the settings. The final training is an ordinary run.
    folds = ("data.fold", "data.folds") if "data.fold" in map(key_of, space.swept) else ()
    overrides = [
        each
        for each in space.filled(chosen)
        if root_of(each) not in _OF_THE_SWEEP or key_of(each).startswith(("hydra.searchpath", "hydra.job."))
        if key_of(each) not in folds
    ]
    # The search's own file may have set other options too.
    trial, plain = (
        settings.flatten(OmegaConf.to_container(config))
        for config in (space.compose(chosen), Request(space.config_name, overrides).compose(check=False))
    )
    trial |= dict.fromkeys(folds)
    lost = [key for key in trial if root_of(key) not in _OF_THE_SWEEP and trial[key] != plain.get(key)]
    return [*overrides, *(options.quoted(f"++{key}={'null' if trial[key] is None else trial[key]}") for key in lost)]
