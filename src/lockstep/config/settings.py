"""Resolves a config and checks all of it before any work begins. Needs no torch."""

import copy
import os
import re
from collections.abc import Callable
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf, read_write
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from lockstep.messages import UsageError
from lockstep.run_folder import paths
from lockstep.run_folder.secrets import REDACTED, redacted, refuse_redacted

Config = dict[str, Any]
PRECISIONS = ("32-true", "64-true", "bf16-mixed", "16-mixed")
COMMAND_KEYS = ("hydra", "hparams_search", "parallel_trials")  # they steer the command, and are no part of a run
RUN_FOLDER = "/<the run folder>"  # stands in for output_dir, to find the values that are made from it
_PRECISION_ALIASES = {"32": "32-true", "64": "64-true", "bf16": "bf16-mixed", "16": "16-mixed"}
_NAMES_A_FILE = re.compile(r"(^|_)(root|path|dir|file|images|annotations)$")


def _whole(least: int) -> Callable[[Any], bool]:
    return lambda value: type(value) is int and value >= least


def _positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < float("inf")


def _devices(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and all(map(_whole(0), value)) and len(set(value)) == len(value)
    return value == "auto" or _whole(-1)(value)


def _names(value: Any) -> bool:
    return all(isinstance(each, str) for each in (value if isinstance(value, list) else [value]))


def _one_of(*choices: Any) -> tuple[Callable[[Any], bool], str]:
    return choices.__contains__, f"one of {', '.join(str(choice) for choice in choices)}"


_COUNT = _whole(1), "a whole number from 1"
_NATURAL = _whole(0), "a whole number from 0"
_FLAG = (lambda value: isinstance(value, bool)), "true or false"
_LIMIT = (lambda value: value == -1 or _whole(1)(value)), "a whole number from 1, or -1 for no limit"
_BATCHES = (lambda value: _whole(0)(value) or (_positive(value) and value <= 1)), "a number of batches, or a fraction"
_DEVICES = _devices, "a count, a list of different indices such as [0,2], or -1 for all"

# A key that ends in "?" may be null.
_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "seed": ((lambda value: _whole(0)(value) and value < 2**32), "a whole number from 0 to 4294967295"),
    "resume": _FLAG,
    "restarts": _NATURAL,
    "compile": _FLAG,
    "strict": _FLAG,
    "rehearse": _FLAG,
    "timeout?": (_positive, "a number of seconds, or null to wait for ever"),
    "nonfinite": _one_of("stop", "skip"),
    "strategy": _one_of("auto", "single", "dp", "ddp", "fsdp"),
    "fsdp.blocks?": (_names, "a list of class names, such as [Block]"),
    "monitor.mode": _one_of("min", "max"),
    "data.batch_size": _COUNT,
    "data.shards?": ((lambda value: value == "auto" or _whole(1)(value)), "a whole number from 1, or auto"),
    "data.num_workers": _NATURAL,
    "data.split_seed": _NATURAL,
    "data.drop_last?": _FLAG,
    "data.folds?": (_whole(2), "a whole number from 2"),
    "data.fold?": _NATURAL,
    "optimizer.lr": (_positive, "a number above 0, such as 1e-3"),
    "trainer.gpus?": _DEVICES,
    "trainer.devices?": ((lambda value: value != 0 and _devices(value)), _DEVICES[1]),
    "trainer.accelerator": _one_of("auto", "cpu", "gpu", "cuda"),
    "trainer.num_nodes": _COUNT,
    "trainer.max_epochs?": _LIMIT,
    "trainer.max_steps": _LIMIT,
    "trainer.precision?": _one_of(*PRECISIONS),
    "trainer.deterministic": _one_of(True, False, "warn"),
    "trainer.sync_batchnorm": _FLAG,
    "trainer.accumulate_grad_batches": _COUNT,
    "trainer.gradient_clip_val?": ((lambda value: value == 0 or _positive(value)), "a number from 0"),
    "trainer.limit_train_batches?": ((lambda value: value != 0 and _BATCHES[0](value)), _BATCHES[1] + " above 0"),
    "trainer.limit_val_batches?": _BATCHES,
    "trainer.limit_test_batches?": _BATCHES,
    "callbacks.checkpoints.every_seconds": ((lambda value: value == 0 or _positive(value)), "a number from 0"),
    "callbacks.pictures.rows": _COUNT,
    "callbacks.pictures.every_n_epochs": _COUNT,
}


def resolve(config: DictConfig) -> Config:
    """Plain dicts and lists, which pickle, compare and load with `weights_only=True`."""
    try:
        if "hydra" in config:
            publish_hydra(config, os.path.abspath(os.path.expanduser(str(config.output_dir or "outputs"))))
        own = OmegaConf.masked_copy(config, [str(key) for key in config if key not in COMMAND_KEYS])
        plain: Any = OmegaConf.to_container(own, resolve=True, throw_on_missing=True)
    except MissingMandatoryValue as error:
        raise UsageError(f"{error.full_key} needs a value. Add {error.full_key}=... to the command.") from error
    except OmegaConfBaseException as error:
        raise UsageError(f"Cannot resolve {error.full_key}: {str(error).splitlines()[0]}") from error
    trainer = plain.get("trainer", {})
    trainer["precision"] = _PRECISION_ALIASES.get(str(trainer.get("precision")), trainer.get("precision"))
    for key in ("output_dir", "ckpt_path"):
        plain[key] = None if plain.get(key) is None else os.path.expanduser(str(plain[key]))
    make_paths_absolute(plain.get("data") or {})
    return plain


def stored_form(unresolved: DictConfig) -> Config:
    """What config.yaml and the checkpoints hold: the resolved config, without secrets and not tied to its folder."""

    def untied(value: Any, elsewhere: Any) -> Any:
        if RUN_FOLDER not in str(elsewhere):
            return value
        if isinstance(value, dict):
            return {key: untied(inner, elsewhere[key]) for key, inner in value.items()}
        if isinstance(value, list):
            return list(map(untied, value, elsewhere))
        return str(elsewhere).replace(RUN_FOLDER, paths.OUTPUT_DIR)

    moved = copy.deepcopy(unresolved)
    moved.output_dir = RUN_FOLDER
    elsewhere = resolve(moved)  # first, since resolving also tells Hydra the folder
    config = untied(resolve(unresolved), elsewhere) | {"output_dir": None, "resume": False}
    return redacted({key: value for key, value in config.items() if key not in paths.OF_THIS_START})


def interpolations(unresolved: DictConfig) -> Config:
    """By key, the text of each value that is made from others. A rerun's overrides must reach those too."""
    flat = flatten(OmegaConf.to_container(unresolved))
    return redacted({key: text for key, text in flat.items() if "${" in str(text) and not key.startswith(COMMAND_KEYS)})


def publish_hydra(config: DictConfig, output_dir: str) -> None:
    """For `${hydra:...}` and for `HydraConfig.get()` in the user's code."""
    with read_write(config.hydra):
        config.hydra.runtime.output_dir = output_dir
    HydraConfig.instance().set_config(config)


def make_paths_absolute(data: Config, inside_paths: bool = False) -> None:
    """So that a checkpoint finds its data from any folder."""
    for key, value in data.items():
        names_a_file = inside_paths or bool(_NAMES_A_FILE.search(str(key)))
        if isinstance(value, dict):
            make_paths_absolute(value, names_a_file)
        elif names_a_file and isinstance(value, str) and "://" not in value:
            expanded = os.path.expanduser(value)
            # What does not exist may be a folder to download into, or no path at all.
            data[key] = os.path.abspath(expanded) if os.path.exists(expanded) or key == "root" else expanded


def flatten(config: Any, prefix: str = "") -> Config:
    if not isinstance(config, dict):
        return {prefix.removesuffix("."): config}
    return {name: value for key, item in config.items() for name, value in flatten(item, f"{prefix}{key}.").items()}


def passed_to_code(config: Config) -> Config:
    """Flat, and without the run's name and folder."""
    return flatten({key: value for key, value in config.items() if key not in ("name", "output_dir")})


def differences(before: Config, after: Config) -> str:
    """Of two flat configs. A value that was not stored may have been any."""
    keys = [key for key in before | after if before.get(key) not in (after.get(key), REDACTED)]
    listed = ", ".join(f"{key} ({before.get(key)} against {after.get(key)})" for key in keys[:6])
    return f"{listed} and more" if len(keys) > 6 else listed


def check(config: Config) -> None:
    flat = flatten(config)
    refuse_redacted(passed_to_code(config), given=config)
    for rule, (valid, expected) in _RULES.items():
        key = rule.removesuffix("?")
        if key in flat and not (flat[key] is None and rule != key) and not valid(flat[key]):
            raise UsageError(f"{key}={flat[key]} is not valid. It must be {expected}.")
    if config.get("resume") and not config["output_dir"]:
        raise UsageError("resume=true continues the run in a given folder. Add output_dir=DIR.")
    if config.get("ckpt_path") and not config.get("resume") and not os.path.isfile(config["ckpt_path"]):
        raise UsageError(f"There is no checkpoint file {config['ckpt_path']}. Look in the run folder's checkpoints/.")
    for key in flat:
        if key.startswith("callbacks.checkpoints.") and key not in _RULES:
            raise UsageError(f"{key} is set by Lockstep, or the run could not resume. Use output_dir and monitor.")
    for key in ("strategy", "callbacks", "logger"):
        if key in config.get("trainer", {}):
            raise UsageError(f"trainer.{key} is set by Lockstep. Write {key}=... instead.")
