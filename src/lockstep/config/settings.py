"""Resolves a composed config into plain values. Needs no torch.

Note [Resolving once]
A run resolves its config once, before it starts its workers. It has no folder yet, since rank 0 claims one later. So
a value that is made from `output_dir` keeps the text `${output_dir}`. That is also the form in which the run stores
its config, so that the folder can be moved. `in_folder` then puts the folder in.
"""

import copy
import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf, read_write
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from lockstep import UsageError, trees
from lockstep.run_folder import paths
from lockstep.run_folder.plain import Config, flatten
from lockstep.run_folder.secrets import REDACTED, redacted

COMMAND_KEYS = ("hydra", "hparams_search", "parallel_trials")  # they steer the command, and are no part of a run
# Null unless the user asks. A data module that cannot honour one is then refused.
OPTIONAL_DATA_KEYS = ("drop_last", "folds", "fold")
# The options that every data module has, so that they survive another `data=`.
SHARED_DATA_KEYS = ("batch_size", "shards", "num_workers", "split_seed", *OPTIONAL_DATA_KEYS)

# Stands in for the folder while OmegaConf resolves, which would take `${output_dir}` for another interpolation.
_STAND_IN = "/<the run folder>"
_NAMES_A_FILE = re.compile(r"(^|_)(root|path|dir|file|images|annotations)$")


def resolve(composed: DictConfig) -> Config:
    """Return the run's config as plain dicts and lists. See Note [Resolving once].

    Its `output_dir` is the folder that was asked for, or None. First this sets the environment variables of
    `hydra.job.env_set`, since the config may read them.
    """
    composed = copy.deepcopy(composed)
    with short_errors():
        if "hydra" in composed:
            publish_hydra(composed, _STAND_IN)
            os.environ.update({name: str(value) for name, value in composed.hydra.job.env_set.items()})
        asked_folder = composed.get("output_dir")
        composed.output_dir = _STAND_IN
        resolved = OmegaConf.to_container(without(composed, COMMAND_KEYS), resolve=True, throw_on_missing=True)
    assert isinstance(resolved, dict)
    config = {str(key): value for key, value in resolved.items()}
    config["output_dir"] = _as_path(asked_folder)
    config["ckpt_path"] = _as_path(config.get("ckpt_path"))
    if _STAND_IN in str(asked_folder):
        raise UsageError("output_dir is the run folder, so it cannot be made from ${hydra:runtime.output_dir}.")
    make_paths_absolute(config.get("data") or {})
    config = trees.map_leaves(str, lambda text: text.replace(_STAND_IN, paths.OUTPUT_DIR), config)
    for key, value in flatten(config).items():
        if _STAND_IN.lstrip("/") in str(value):  # a resolver has taken the stand-in apart
            raise UsageError(f"{key} is computed from output_dir, which a value can only hold whole.")
    return config


@contextmanager
def short_errors() -> Iterator[None]:
    """Turn OmegaConf's errors in resolving into ones that name the key."""
    try:
        yield
    except MissingMandatoryValue as error:
        raise UsageError(f"{error.full_key} needs a value. Add {error.full_key}=... to the command.") from error
    except OmegaConfBaseException as error:
        raise UsageError(f"Cannot resolve {error.full_key}: {str(error).splitlines()[0]}") from error


def _as_path(value: object) -> str | None:
    return None if value is None else os.path.expanduser(str(value))


def in_folder(config: Config, folder: str | Path) -> Config:
    """Return a copy of a resolved config for a run in `folder`."""
    return paths.placed(config, os.path.abspath(folder)) | {"output_dir": str(folder)}


def in_asked_folder(config: Config) -> Config:
    """The same for a command that claims no folder. If none was asked for, its files go under outputs/."""
    return in_folder(config, config["output_dir"] or "outputs") | {"output_dir": config["output_dir"]}


def stored_form(config: Config) -> Config:
    """Return what config.yaml and the checkpoints hold: the resolved config, without secrets and without a folder."""
    kept = {key: value for key, value in config.items() if key not in paths.OF_THIS_START}
    return redacted(kept | {"output_dir": None, "resume": False})


def unresolved(composed: DictConfig) -> Config:
    """Return the config as plain dicts and lists, with its interpolations as text."""
    plain = OmegaConf.to_container(composed)
    assert isinstance(plain, dict)
    return {str(key): value for key, value in plain.items()}


def interpolations(composed: DictConfig) -> Config:
    """Return the text of each value that is made from others, by its key. A rerun's overrides must reach those too."""
    flat = flatten(unresolved(without(composed, COMMAND_KEYS)))
    return redacted({key: text for key, text in flat.items() if "${" in str(text)})


def without(composed: DictConfig, keys: Collection[str]) -> DictConfig:
    return OmegaConf.masked_copy(composed, [str(key) for key in composed if key not in keys])


def publish_hydra(composed: DictConfig, output_dir: str) -> None:
    """Make `${hydra:...}` and `HydraConfig.get()` answer for this config, as they do in a job of Hydra's."""
    with read_write(composed.hydra):
        composed.hydra.runtime.output_dir = output_dir
    HydraConfig.instance().set_config(composed)


def names_a_file(key: str) -> bool:
    """Whether an option of the data, such as `path` or `cache_dir`, is taken for a file or a folder."""
    return bool(_NAMES_A_FILE.search(key))


def make_paths_absolute(data: Config, all_are_paths: bool = False) -> None:
    """Change the data's options in place, so that a checkpoint finds its data from any folder."""
    for key, value in data.items():
        is_path = all_are_paths or names_a_file(str(key))
        if isinstance(value, dict):
            make_paths_absolute(value, is_path)
        elif is_path and isinstance(value, str) and "://" not in value:
            data[key] = os.path.expanduser(value)
            # What does not exist may be no path at all, except for a root, which is a folder to download into.
            if os.path.exists(data[key]) or key == "root":
                data[key] = os.path.abspath(data[key])


def passed_to_code(config: Config) -> Config:
    """Return the config flat, without the run's name and folder."""
    return flatten({key: value for key, value in config.items() if key not in ("name", "output_dir")})


def differences(before: Config, after: Config) -> str:
    """Describe how two flat configs differ, or return "". A value that was redacted may have been any."""
    keys = [key for key in before | after if before.get(key) not in (after.get(key), REDACTED)]
    listed = ", ".join(f"{key} ({before.get(key)} against {after.get(key)})" for key in keys[:6])
    return f"{listed} and more" if len(keys) > 6 else listed
