"""Checks that the config's model and its data fit each other."""

import inspect
from collections.abc import Callable

from lockstep import UsageError
from lockstep.run_folder.plain import Config


def check_kinds(model_class: Callable[..., object], data: object) -> None:
    """A model may say what it `takes`, and a data module what it `gives`."""
    takes = getattr(model_class, "__dict__", {}).get("takes")  # not inherited, since a subclass may take anything
    gives = getattr(data, "gives", None)
    if isinstance(takes, str):
        takes = (takes,)
    if isinstance(takes, tuple) and isinstance(gives, str) and gives not in takes:
        raise UsageError(
            f"The model and the data do not fit: {model_class.__name__} takes {' or '.join(takes)}, "
            f"and {type(data).__name__} gives {gives}. "
            "Choose the experiment that goes with this data, or other data for this model."
        )


def check_arguments(model_class: Callable[..., object], config: Config, from_data: Config) -> None:
    """Each argument that the model needs must come from the config or from the data."""
    given = config["model"].keys() | from_data.keys()
    if "_args_" in given:  # positional arguments, which have no names to compare
        return
    missing = []
    for name, parameter in inspect.signature(model_class).parameters.items():
        is_variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        if parameter.default is parameter.empty and not is_variadic and name not in given:
            missing.append(name)
    if missing:
        raise UsageError(
            f"{config['model']['_target_']} needs {', '.join(missing)}, and the data supplies "
            f"{', '.join(from_data) or 'no arguments'}. Add +model.{missing[0]}=VALUE, "
            "or choose data that fits the model."
        )
