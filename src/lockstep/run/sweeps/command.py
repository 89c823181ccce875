"""`train.py -m`: a run for each combination of values, or for each that a search proposes, then a summary."""

from typing import Any

from omegaconf import DictConfig, OmegaConf

from lockstep import extras
from lockstep.config import hydra_settings, probe, settings
from lockstep.config.options import SHARED_DATA_KEYS, Request
from lockstep.config.space import Space
from lockstep.messages import UsageError, notice
from lockstep.run_folder import folder


def sweep(request: Request, head: DictConfig) -> int:
    """`head` is the config with the first of each key's values."""
    space, searching = Space(request, head), bool(head.get("hparams_search"))
    if searching:
        extras.require("search", "optuna", purpose="hparams_search")
    # A mistake in the last trial shows before the first one runs.
    configs = [space.compose(chosen) for chosen in (space.extremes() if searching else space.grid())]
    resolved = [settings.resolve(config) for config in configs]
    hydra_settings.set_environment(head)
    probe.choose_for_configs(resolved)
    from lockstep.run import stages
    from lockstep.run.sweeps import runners, trials
    from lockstep.run_folder import provenance, summary

    runner, first = runners.choose(head, resolved, searching), settings.resolve(head)
    with folder.claim(first["output_dir"], f"{first['name']}-sweep", first["resume"]) as path:
        if (path / "config.yaml").exists():
            raise UsageError(f"{path} holds a single run, not a sweep. Choose another output_dir.")
        if searching:
            from lockstep.run.sweeps.search import Search

            options = OmegaConf.to_container(head.hparams_search, resolve=True)
            plan: Any = Search(space, options, resolved, path)  # type: ignore[arg-type]
        else:
            plan = trials.Grid(space, configs, path)
        try:
            for job, status in runner.run(plan.jobs(), path):
                plan.record(job, status)
                summary.write_trials(path, plan.trials)
                if status and (job.path / stages.DATA_FAILED).exists() and _share_their_data(resolved):
                    raise runners.StoppedError("The other trials have the same data, so none is started.", status)
        except runners.StoppedError as stop:
            notice(f"{stop} To resume:\n  {provenance.resume_command(path)}")
            return stop.status
        print(f"\n{summary.write(path, plan.trials)}\n")
        if searching:
            summary.draw_search(path, plan.trials, plan.logarithmic)
        trials.print_closing(path, space, plan.trials)
    # A search is expected to try rates that are too high.
    tolerated = ("finished", "pruned", "diverged") if searching and summary.best(plan.trials) else ("finished",)
    failed = [trial.name for trial in plan.trials if trial.status not in tolerated]
    if failed:
        notice(f"Error: {len(failed)} of {len(plan.trials)} trials did not finish: {', '.join(failed)}")
    return int(bool(failed))


def _share_their_data(configs: list[settings.Config]) -> bool:
    own = [{key: value for key, value in each["data"].items() if key not in SHARED_DATA_KEYS} for each in configs]
    return all(each == own[0] for each in own)
