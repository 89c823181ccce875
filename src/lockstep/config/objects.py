"""From a config's `_target_` to an object, with short errors."""

import inspect
from collections.abc import Mapping
from typing import Any

import hydra
from hydra.errors import InstantiationException

from lockstep import spelling
from lockstep.config.settings import Config
from lockstep.datamodule import DataModule
from lockstep.messages import UsageError
from lockstep.module import Module


def instantiate(key: str, config: Config, optional: Mapping[str, Any] = {}) -> Any:
    """Hydra's, with short errors for a wrong name or argument. `optional` ones go only to a class that has them."""
    config = respelled(config)
    name = config["_target_"]
    arguments = {each: value for each, value in config.items() if not (each.startswith("_") and each.endswith("_"))}
    known, open_ended = parameters(locate(key, name))
    for each, value in arguments.items():
        if each not in known and not open_ended:
            raise UsageError(f"{key}.{each} is not an argument of {name}, which takes: {', '.join(known) or 'none'}.")
        kind = known[each].annotation if each in known else None
        if kind in (int, float) and not isinstance(value, int | kind):
            expected = "a whole number" if kind is int else "a number"
            raise UsageError(f"{key}.{each}={value} is not valid. It must be {expected}.")
    extra = {each: value for each, value in optional.items() if each in known and config.get(each) is None}
    try:
        # The extras come from the user's files, so they bypass Hydra, which would read "${...}" in them.
        make = hydra.utils.instantiate({**config, "_partial_": True}, _convert_="all")
    except InstantiationException as error:
        raise UsageError(f"Cannot build {key}: {' '.join(str(error).split())}") from error
    if config.get("_partial_"):
        return make
    built = make(**extra)
    spelling.refuse_mixing(built)
    return built


def respelled(config: Any) -> Any:
    """A copy in which every `_target_` inside Lightning has the spelling that this process uses."""
    if isinstance(config, list):
        return [respelled(item) for item in config]
    if not isinstance(config, dict):
        return config
    copy = {key: respelled(value) for key, value in config.items()}
    for name in (spelling.DEFAULT, spelling.UNIFIED):
        if str(copy.get("_target_")).startswith(f"{name}."):
            copy["_target_"] = spelling.chosen() + copy["_target_"].removeprefix(name)
    return copy


def locate(key: str, name: str) -> Any:
    try:
        return hydra.utils._locate(name)  # `get_object` would also log the error
    except (ImportError, ValueError) as error:
        cause = error.__cause__
        misspelled = isinstance(cause, ModuleNotFoundError) and f"{name}.".startswith(f"{cause.name}.")
        if cause and not misspelled and not isinstance(cause, AttributeError):
            raise cause from None  # a bug in the user's file
        raise UsageError(
            f"{key}._target_={name} cannot be found. Check the spelling, and that it is importable."
        ) from error


def parameters(target: Any) -> tuple[dict[str, inspect.Parameter], bool]:
    """The named arguments, through every `**kwargs` to the base classes, and whether any others are taken too."""
    known: dict[str, inspect.Parameter] = {}
    chain = (
        [vars(base)["__init__"] for base in target.__mro__[:-1] if "__init__" in vars(base)]
        if isinstance(target, type)
        else [target]
    )
    for function in chain:
        own = inspect.signature(function).parameters.values()
        known = {p.name: p for p in own if p.name != "self" and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)} | known
        if not any(p.kind is p.VAR_KEYWORD for p in own):
            # A plain LightningModule may keep its `**kwargs` as hyperparameters.
            return known, function is not chain[0] and not issubclass(target, DataModule | Module)
    return known, bool(chain)
