"""Checks the values of a resolved config before any work begins. Needs no torch."""

import os
from collections.abc import Callable
from typing import NamedTuple, TypeGuard

from lockstep import UsageError
from lockstep.config import settings
from lockstep.run_folder.plain import Config, flatten
from lockstep.run_folder.secrets import refuse_redacted


class _Rule(NamedTuple):
    is_valid: Callable[[object], bool]
    expected: str  # completes "It must be ..."

    def or_null(self) -> "_Rule":
        return _Rule(lambda value: value is None or self.is_valid(value), self.expected)


def _is_whole(value: object, least: int) -> TypeGuard[int]:
    return type(value) is int and value >= least


def _is_positive(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < float("inf")


def _is_batch_limit(value: object) -> bool:
    return _is_whole(value, 0) or (_is_positive(value) and value <= 1)


def _are_devices(value: object) -> bool:
    if isinstance(value, list):
        return bool(value) and all(_is_whole(index, 0) for index in value) and len(set(value)) == len(value)
    return value == "auto" or _is_whole(value, -1)


def _are_names(value: object) -> bool:
    if isinstance(value, list):
        return all(isinstance(name, str) for name in value)
    return isinstance(value, str)


def _one_of(*choices: object) -> _Rule:
    return _Rule(lambda value: value in choices, f"one of {', '.join(str(choice) for choice in choices)}")


def _whole_from(least: int) -> _Rule:
    return _Rule(lambda value: _is_whole(value, least), f"a whole number from {least}")


_FLAG = _Rule(lambda value: isinstance(value, bool), "true or false")
_NOT_NEGATIVE = _Rule(lambda value: value == 0 or _is_positive(value), "a number from 0")
_LIMIT = _Rule(lambda value: value == -1 or _is_whole(value, 1), "a whole number from 1, or -1 for no limit")
_SHARDS = _Rule(lambda value: value == "auto" or _is_whole(value, 1), "a whole number from 1, or auto")
_BATCHES = _Rule(_is_batch_limit, "a number of batches, or a fraction")
_SOME_BATCHES = _Rule(lambda value: value != 0 and _is_batch_limit(value), f"{_BATCHES.expected} above 0")
_GPUS = _Rule(_are_devices, "a count, a list of different indices such as [0,2], or -1 for all")
_DEVICES = _Rule(lambda value: value != 0 and _are_devices(value), _GPUS.expected)

_RULES = {
    "seed": _Rule(lambda value: _is_whole(value, 0) and value < 2**32, "a whole number from 0 to 4294967295"),
    "resume": _FLAG,
    "restarts": _whole_from(0),
    "compile": _FLAG,
    "strict": _FLAG,
    "rehearse": _FLAG,
    "timeout": _Rule(_is_positive, "a number of seconds, or null to wait for ever").or_null(),
    "nonfinite": _one_of("stop", "skip"),
    "strategy": _one_of("auto", "single", "dp", "ddp", "fsdp"),
    "fsdp.blocks": _Rule(_are_names, "a list of class names, such as [Block]").or_null(),
    "monitor.mode": _one_of("min", "max"),
    "data.batch_size": _whole_from(1),
    "data.shards": _SHARDS.or_null(),
    "data.num_workers": _whole_from(0),
    "data.split_seed": _whole_from(0),
    "data.drop_last": _FLAG.or_null(),
    "data.folds": _whole_from(2).or_null(),
    "data.fold": _whole_from(0).or_null(),
    "optimizer.lr": _Rule(_is_positive, "a number above 0, such as 1e-3"),
    "trainer.gpus": _GPUS.or_null(),
    "trainer.devices": _DEVICES.or_null(),
    "trainer.accelerator": _one_of("auto", "cpu", "gpu", "cuda"),
    "trainer.num_nodes": _whole_from(1),
    "trainer.max_epochs": _LIMIT.or_null(),
    "trainer.max_steps": _LIMIT,
    "trainer.precision": _one_of("32-true", "64-true", "bf16-mixed", "16-mixed").or_null(),
    "trainer.deterministic": _one_of(True, False, "warn"),
    "trainer.sync_batchnorm": _FLAG,
    "trainer.accumulate_grad_batches": _whole_from(1),
    "trainer.gradient_clip_val": _NOT_NEGATIVE.or_null(),
    "trainer.limit_train_batches": _SOME_BATCHES.or_null(),
    "trainer.limit_val_batches": _BATCHES.or_null(),
    "trainer.limit_test_batches": _BATCHES.or_null(),
    "callbacks.checkpoints.every_seconds": _NOT_NEGATIVE,
    "callbacks.pictures.rows": _whole_from(1),
    "callbacks.pictures.every_n_epochs": _whole_from(1),
}


def check(config: Config) -> None:
    """Raise a `UsageError` for the first value that is not valid."""
    config = settings.in_asked_folder(config)
    flat = flatten(config)
    refuse_redacted(settings.passed_to_code(config), given=config)
    for key, rule in _RULES.items():
        if key in flat and not rule.is_valid(flat[key]):
            raise UsageError(f"{key}={flat[key]} is not valid. It must be {rule.expected}.")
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
