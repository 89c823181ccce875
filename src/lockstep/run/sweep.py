"""`train.py -m`: a run for each combination of values, then a summary."""

import hashlib
from pathlib import Path

from omegaconf import DictConfig, open_dict

from lockstep.config import options, settings
from lockstep.config.options import Request
from lockstep.messages import UsageError, notice
from lockstep.run_folder import folder


def sweep(request: Request) -> int:
    requests = request.trials()
    configs = [each.compose() for each in requests]  # a mistake in the last trial shows before the first one runs
    from lockstep.launch import launcher, topology, worker
    from lockstep.run import training
    from lockstep.run_folder import provenance, summary

    tasks, first = topology.find_tasks(), settings.resolve(configs[0])
    if tasks.nodes * tasks.per_node > 1:
        raise UsageError(f"A sweep starts its own processes, but {tasks.starter} started several. Start one task.")
    if len({str(config.output_dir) for config in configs}) > 1:
        raise UsageError("output_dir is the folder of the whole sweep, so it takes one value.")
    for config in configs:
        topology.plan(settings.resolve(config))
    swept = [at for at in range(len(request.overrides)) if len({each.overrides[at] for each in requests}) > 1]
    trials = []
    with folder.claim(first["output_dir"], f"{first['name']}-sweep", first["resume"]) as path:
        if (path / "config.yaml").exists():
            raise UsageError(f"{path} holds a single run, not a sweep. Choose another output_dir.")
        for number, (each, config) in enumerate(zip(requests, configs, strict=True), 1):
            chosen = provenance.redacted([each.overrides[at] for at in swept])
            trial_path = path / _folder_name(chosen)
            notice(f"\nTrial {number} of {len(requests)}: {' '.join(chosen)}")
            status = launcher.run(training.train, _as_trial(config, trial_path))
            if status > worker.INTERRUPTED:
                notice(f"Stopped by a signal. To resume:\n  {provenance.resume_command(path)}")
                return status
            outcome = {0: "finished", worker.DIVERGED: "diverged"}.get(status, "failed")
            values = {options.key_of(override): str(options.value_of(override)) for override in chosen}
            metrics = folder.read_metrics(trial_path) if status == 0 else {}
            trials.append(
                summary.Trial(trial_path.name, values, outcome, metrics, config.monitor.key, config.monitor.mode)
            )
            summary.write_trials(path, trials)
        print(f"\n{summary.write(path, trials)}\n\nSweep folder: {path}")
    failed = [trial.name for trial in trials if trial.status != "finished"]
    if failed:
        notice(f"Error: {len(failed)} of {len(trials)} trials did not finish: {', '.join(failed)}")
    return int(bool(failed))


def _folder_name(chosen: list[str]) -> str:
    """By its values and not its number, so that a resumed sweep may add values."""
    text = "_".join(override.lstrip("+").replace("=", "-", 1) for override in chosen) or "trial"
    name = folder.safe_name(text)
    return name if name == text else f"{name}_{hashlib.sha256(text.encode()).hexdigest()[:6]}"


def _as_trial(config: DictConfig, path: Path) -> DictConfig:
    with open_dict(config):
        config.output_dir = str(path)
        config.sweep = "-".join(path.resolve().parts[-3:-1])
    return config
