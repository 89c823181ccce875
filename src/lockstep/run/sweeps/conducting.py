"""The course of a sweep: a grid or a search proposes the trials, a launcher runs them, and a summary follows."""

from pathlib import Path
from typing import TYPE_CHECKING

from omegaconf import DictConfig, OmegaConf

from lockstep import UsageError, launch, notice
from lockstep.config.settings import SHARED_DATA_KEYS
from lockstep.run.scripts import Stages
from lockstep.run.sweeps import summary
from lockstep.run.sweeps.grid import Grid
from lockstep.run.sweeps.jobs import StoppedError
from lockstep.run.sweeps.local import LocalLauncher
from lockstep.run.sweeps.plugin import PluginLauncher
from lockstep.run.sweeps.slots import share_machine
from lockstep.run.sweeps.space import Space
from lockstep.run.sweeps.summary import Trial
from lockstep.run_folder import folder, provenance
from lockstep.run_folder.plain import Config

if TYPE_CHECKING:
    from lockstep.run.sweeps.search import Search

_HYDRAS_OWN_LAUNCHER = "hydra._internal.core_plugins.basic_launcher.BasicLauncher"


def conduct(space: Space, head: DictConfig, composed: list[DictConfig], configs: list[Config], stages: Stages) -> int:
    """Run the trials, and return the exit status.

    `composed` and `configs` are those of all trials of a grid, or of a search's extremes, before and after resolving.
    """
    is_search = bool(head.get("hparams_search"))
    launcher = _choose_launcher(head, configs, stages, is_search)
    first = configs[0]
    with folder.claim(first["output_dir"], f"{first['name']}-sweep", first["resume"]) as path:
        if (path / "config.yaml").exists():
            raise UsageError(f"{path} holds a single run, not a sweep. Choose another output_dir.")
        plan = _open_search(space, head, configs, path) if is_search else Grid(space, composed, path)
        try:
            for job, status in launcher.run(plan.jobs()):
                plan.record(job, status)
                summary.write_trials(path, plan.trials)
                if status and (job.path / folder.DATA_FAILED).exists() and _share_their_data(configs):
                    raise StoppedError("The other trials have the same data, so none is started.", status)
        except StoppedError as stop:
            notice(f"{stop} To resume:\n  {provenance.resume_command(path)}")
            return stop.status
        print(f"\n{summary.write(path, plan.trials)}\n")
        if not isinstance(plan, Grid):
            summary.draw_search(path, plan.trials, plan.logarithmic)
        print_closing(path, space, plan.trials)
    return _exit_status(plan.trials, is_search)


def _choose_launcher(
    head: DictConfig, configs: list[Config], stages: Stages, is_search: bool
) -> LocalLauncher | PluginLauncher:
    tasks = launch.find_tasks()
    if tasks.nodes * tasks.per_node > 1:
        raise UsageError(f"A sweep starts its own processes, but {tasks.starter} started several. Start one task.")
    count = head.get("parallel_trials")
    if count is not None and (type(count) is not int or count < 1):
        raise UsageError(f"parallel_trials={count} is not valid. It must be a whole number from 1.")
    if head.hydra.launcher._target_ == _HYDRAS_OWN_LAUNCHER:
        return LocalLauncher(share_machine(configs, count or 1), stages)
    if count is None and is_search:  # a search learns only from the trials that have ended
        count = 1
    return PluginLauncher(head, configs, count, stages)


def _open_search(space: Space, head: DictConfig, configs: list[Config], path: Path) -> "Search":
    from lockstep.run.sweeps.search import Search  # Optuna is an extra

    options = OmegaConf.to_container(head.hparams_search, resolve=True)
    assert isinstance(options, dict)
    return Search(space, {str(key): value for key, value in options.items()}, configs, path)


def _share_their_data(configs: list[Config]) -> bool:
    own = [{key: value for key, value in each["data"].items() if key not in SHARED_DATA_KEYS} for each in configs]
    return all(each == own[0] for each in own)


def print_closing(path: Path, space: Space, trials: list[Trial]) -> None:
    values = summary.best(trials)
    if values:
        print(f"To train with the best setting:\n  {provenance.command(space.single_run(values))}\n")
    print(f"Sweep folder: {path}")


def _exit_status(trials: list[Trial], is_search: bool) -> int:
    tolerated = ["finished"]
    if is_search and summary.best(trials):  # a search is expected to try rates that are too high
        tolerated += ["pruned", "diverged"]
    failed = [trial.name for trial in trials if trial.status not in tolerated]
    if not failed:
        return 0
    notice(f"Error: {len(failed)} of {len(trials)} trials did not finish: {', '.join(failed)}")
    return 1
