"""Hydra's own settings, under `hydra.`. Lockstep runs the job in Hydra's place, so it refuses those that it ignores."""

from functools import cache

from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from lockstep import UsageError
from lockstep.config import config_files
from lockstep.run_folder.plain import Config, flatten, is_under

_HONOURED = ("mode", "searchpath", "launcher", "sweeper.params", "job.env_set", "job.env_copy")
_SET_BY_HYDRA = ("runtime", "overrides", "job.config_name", "job.override_dirname")
_FOR_SWEEPS = ("hydra.sweeper", "hydra.launcher", "hydra/launcher", "parallel_trials")
_INSTEAD = {
    "hydra.run": "Name the folder with output_dir=DIR.",
    "hydra.sweep": "Name the folder with output_dir=DIR.",
    "hydra.job.name": "Use name=NAME.",
    "hydra.sweeper": "Search with `-m hparams_search=optuna`, and run trials side by side with parallel_trials=N.",
}


def is_sweep(composed: DictConfig) -> bool:
    return composed.hydra.mode == RunMode.MULTIRUN


def check(composed: DictConfig, typed_keys: list[str]) -> None:
    """Refuse each setting that differs from Hydra's default and would have no effect."""
    own = flatten(OmegaConf.to_container(composed.hydra))
    defaults = _defaults()
    for key in own | defaults:
        is_known = any(is_under(key, each) for each in (*_HONOURED, *_SET_BY_HYDRA))
        if not is_known and own.get(key) != defaults.get(key):
            raise UsageError(refusal(f"hydra.{key}"))
    # As in Hydra, a config file may hold settings for both modes. One that was typed is meant for this run.
    for key in typed_keys:
        if key.startswith(_FOR_SWEEPS) and not is_sweep(composed):
            raise UsageError(f"{key} is for a sweep. Add -m.")


def refusal(key: str) -> str:
    for section, advice in _INSTEAD.items():
        if is_under(key, section):
            return f"{key} is not supported. {advice}"
    return f"{key} is not supported, since Lockstep runs the job in Hydra's place. Leave it out."


@cache
def _defaults() -> Config:
    empty = config_files.new_hydra().compose_config(None, [], RunMode.RUN)
    return flatten(OmegaConf.to_container(empty.hydra))
