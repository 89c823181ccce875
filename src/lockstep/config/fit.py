"""Whether a model and its data fit each other."""

import inspect
from collections.abc import Mapping
from typing import Any

from lockstep.config.settings import Config
from lockstep.messages import UsageError

_ADVICE = "Choose the experiment that goes with this data, or other data for this model."


def check_kinds(model_class: Any, data: Any) -> None:
    """A model may say what it `takes`, and a data module what it `gives`. A model's subclass may take anything."""
    takes, gives = getattr(model_class, "__dict__", {}).get("takes"), getattr(data, "gives", None)
    takes = (takes,) if isinstance(takes, str) else takes
    if isinstance(takes, tuple) and isinstance(gives, str) and gives not in takes:
        raise UsageError(
            f"The model and the data do not fit: {model_class.__name__} takes {' or '.join(takes)}, "
            f"and {type(data).__name__} gives {gives}. {_ADVICE}"
        )


def check_arguments(model_class: Any, config: Config, from_data: Mapping[str, Any]) -> None:
    given = config["model"].keys() | from_data.keys()
    missing = [
        name
        for name, each in inspect.signature(model_class).parameters.items()
        if each.default is each.empty and each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL) and name not in given
    ]
    if missing and "_args_" not in given:
        raise UsageError(
            f"{config['model']['_target_']} needs {', '.join(missing)}, and the data supplies "
            f"{', '.join(from_data) or 'no arguments'}. Add +model.{missing[0]}=VALUE, "
            "or choose data that fits the model."
        )
