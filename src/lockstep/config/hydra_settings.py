"""Hydra's own settings, under `hydra.`. Lockstep does Hydra's job of running, so each is honoured here or refused."""

import os
from typing import Any

from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, read_write
from omegaconf.errors import OmegaConfBaseException

from lockstep.config import settings
from lockstep.config.settings import RUN_FOLDER
from lockstep.messages import UsageError

BASIC_LAUNCHER = "hydra._internal.core_plugins.basic_launcher.BasicLauncher"
USE_OUR_SEARCH = "Search with `-m hparams_search=optuna`, which takes the same intervals and hydra.sweeper.params."
_LOGGING = "Lockstep prints its own messages and sets up no logging. Call logging.basicConfig in your code."

# What to do instead, for each setting that must keep Hydra's default.
_REFUSED = {
    "sweep.subdir": "A trial's folder is named after its values, so that a resumed sweep finds it.",
    "sweeper._target_": USE_OUR_SEARCH,
    "sweeper.max_batch_size": "Use parallel_trials=N.",
    "job.chdir": "The working folder stays as it is. Write to ${output_dir} or ${hydra:runtime.output_dir}.",
    "output_subdir": "The run folder has config.yaml, and the command in run.json.",
    "callbacks": "Use a Lightning callback, under callbacks.",
    "job_logging": _LOGGING,
    "hydra_logging": _LOGGING,
    "verbose": _LOGGING,
    "help": "--help lists the groups and the options.",
    "hydra_help": "--help lists the groups and the options.",
    "runtime.output_dir": "Use output_dir=DIR.",
}
_SWEEPS_ONLY = ("hydra.sweep.", "hydra.sweeper", "hydra/sweeper", "hydra.launcher", "hydra/launcher", "parallel_trials")


def is_sweep(config: DictConfig) -> bool:
    return config.hydra.mode == RunMode.MULTIRUN


def honour(config: DictConfig, default: DictConfig, typed: list[str]) -> None:
    """`default` is the `hydra` node of an empty config, and `typed` has the keys on the command line."""

    def changed(key: str) -> bool:
        return _raw(config.hydra, key) != _raw(default, key)

    for key, advice in _REFUSED.items():
        choice = config.hydra.runtime.choices.get(f"hydra/{key}")
        off = not _raw(config.hydra, key) or choice in ("none", "disabled")  # as Lockstep has it anyway
        if changed(key) and not off:
            raise UsageError(f"hydra.{key} is not supported. {advice}")
    # As in Hydra, a config file may hold settings for both modes. One that was typed is meant for this run.
    for key in typed:
        if key.startswith(_SWEEPS_ONLY) and not is_sweep(config):
            raise UsageError(f"{key} is for a sweep. Add -m.")
        if key == "hydra.run.dir" and is_sweep(config):
            raise UsageError("hydra.run.dir is for a single run. Name a sweep's folder with output_dir=DIR.")

    if is_sweep(config):
        config.hydra.job.num, config.hydra.job.id = 0, "0"  # until `number_trial`, so that the config can be checked
    if not config.get("name") and changed("job.name"):
        config.name = config.hydra.job.name
    config.name = config.get("name") or config.hydra.runtime.choices.get("experiment") or config.hydra.job.config_name
    folder_key = "sweep.dir" if is_sweep(config) else "run.dir"
    _choose_folder(config, f"hydra.{folder_key}" if changed(folder_key) else None, typed)


def _choose_folder(config: DictConfig, hydra_key: str | None, typed: list[str]) -> None:
    """Leaves plain text or null in `output_dir`, from which `${hydra:runtime.output_dir}` is then derived."""
    settings.publish_hydra(config, RUN_FOLDER)
    chosen = config.get("output_dir")
    if hydra_key and "output_dir" not in typed and (chosen in (None, RUN_FOLDER) or hydra_key in typed):
        chosen = OmegaConf.select(config, hydra_key)
    if chosen != RUN_FOLDER and RUN_FOLDER in str(chosen):
        raise UsageError("output_dir is the run folder, so it cannot lie under ${hydra:runtime.output_dir}.")
    config.output_dir = None if chosen == RUN_FOLDER else chosen


def _raw(node: DictConfig, key: str) -> Any:
    value: Any = OmegaConf.to_container(node[key.partition(".")[0]]) if "." in key else None
    if value is not None:
        return value.get(key.partition(".")[2])
    return OmegaConf.to_container(node[key]) if OmegaConf.is_config(node[key]) else node[key]


def set_environment(config: DictConfig) -> None:
    """`hydra.job.env_set`, into which Hydra has already copied `env_copy`."""
    try:
        os.environ.update({name: str(value) for name, value in config.hydra.job.env_set.items()})
    except OmegaConfBaseException as error:
        raise UsageError(f"Cannot resolve {error.full_key}: {str(error).splitlines()[0]}") from error


def number_trial(config: DictConfig, number: int, sweep_folder: str) -> None:
    with read_write(config.hydra):
        config.hydra.job.num, config.hydra.job.id, config.hydra.sweep.dir = number, str(number), sweep_folder
