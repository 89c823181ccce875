"""From a config's `_target_` to an object, with short errors."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import hydra
from hydra.errors import InstantiationException

from lockstep import DataModule, Module, UsageError, spelling, trees
from lockstep.run_folder.plain import Config


class Arguments(NamedTuple):
    """The keyword arguments that a class or a function accepts."""

    named: dict[str, inspect.Parameter]
    takes_others: bool


def instantiate(key: str, config: Config, optional: Mapping[str, object] = {}) -> Any:
    """Build the section `key` as Hydra does, with short errors for a wrong name or argument.

    Each of the `optional` arguments is passed only if the class has it and the config leaves it open.
    """
    config = respelled(config)
    accepted = arguments_of(locate(key, config["_target_"]))
    _check_arguments(key, config, accepted)
    try:
        make = hydra.utils.instantiate({**config, "_partial_": True}, _convert_="all")
    except InstantiationException as error:
        raise UsageError(f"Cannot build {key}: {' '.join(str(error).split())}") from error
    if config.get("_partial_"):
        return make
    # These may come from the user's files, so they bypass Hydra, which would read "${...}" in them.
    built = make(**left_open(config, accepted, optional))
    spelling.refuse_mixing(built)
    return built


def left_open(config: Config, accepted: Arguments, optional: Mapping[str, object]) -> dict[str, object]:
    """Return those of the `optional` arguments that the class has and the config does not set."""
    return {name: value for name, value in optional.items() if name in accepted.named and config.get(name) is None}


def _check_arguments(key: str, config: Config, accepted: Arguments) -> None:
    for name, value in config.items():
        if name.startswith("_") and name.endswith("_"):  # Hydra's own, such as `_target_`
            continue
        if name in accepted.named:
            _check_number(f"{key}.{name}", value, accepted.named[name].annotation)
        elif not accepted.takes_others:
            names = ", ".join(accepted.named) or "none"
            raise UsageError(f"{key}.{name} is not an argument of {config['_target_']}, which takes: {names}.")


def _check_number(key: str, value: object, annotation: object) -> None:
    if annotation is int and not isinstance(value, int):
        raise UsageError(f"{key}={value} is not valid. It must be a whole number.")
    if annotation is float and not isinstance(value, int | float):
        raise UsageError(f"{key}={value} is not valid. It must be a number.")


def respelled(config: Config) -> Config:
    """Return the config with every `_target_` inside Lightning in the spelling that this process uses."""

    def respell(text: str, path: trees.KeyPath) -> str:
        for name in (spelling.DEFAULT, spelling.UNIFIED):
            if path[-1] == "_target_" and text.startswith(f"{name}."):
                return spelling.chosen() + text.removeprefix(name)
        return text

    return trees.map_with_path(str, respell, config)


def locate(key: str, target: str) -> Callable[..., object]:
    """Import the class or function that the section `key` names."""
    try:
        return hydra.utils._locate(target)  # `get_object` would also log the error
    except (ImportError, ValueError) as error:
        cause = error.__cause__
        is_misspelled = isinstance(cause, ModuleNotFoundError) and f"{target}.".startswith(f"{cause.name}.")
        if cause and not is_misspelled and not isinstance(cause, AttributeError):
            raise cause from None  # a bug in the user's file
        raise UsageError(
            f"{key}._target_={target} cannot be found. Check the spelling, and that it is importable."
        ) from error


def arguments_of(target: Callable[..., object]) -> Arguments:
    """Return what `target` accepts. A class's `**kwargs` is taken to go to its base class, and so on upwards."""
    if not isinstance(target, type):
        return _own_arguments(target)
    constructors = [vars(base)["__init__"] for base in target.__mro__[:-1] if "__init__" in vars(base)]
    named: dict[str, inspect.Parameter] = {}
    for constructor in constructors:
        own = _own_arguments(constructor)
        named = own.named | named
        if not own.takes_others:
            # A plain LightningModule with `**kwargs` may keep them as hyperparameters, and not pass them on.
            may_keep_kwargs = constructor is not constructors[0] and not issubclass(target, DataModule | Module)
            return Arguments(named, may_keep_kwargs)
    return Arguments(named, takes_others=bool(constructors))


def _own_arguments(function: Callable[..., object]) -> Arguments:
    named = {}
    takes_others = False
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            takes_others = True
        elif parameter.kind is not parameter.VAR_POSITIONAL and name != "self":
            named[name] = parameter
    return Arguments(named, takes_others)
