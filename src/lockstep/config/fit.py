"""Whether a model and its data fit each other."""

import inspect
import re
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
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


@contextmanager
def explaining_misfit() -> Iterator[None]:
    """For a step that cannot even unpack its batch, the batch's parts say more than a traceback."""
    try:
        yield
    except ValueError as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        place = traceback.extract_tb(error.__traceback__)[-1]
        unpacked = re.search(r"= batch\s*(#.*)?$", place.line or "") and "values to unpack" in str(error)
        if not unpacked or "batch" not in frame.f_locals:
            raise
        raise UsageError(
            f"The model and the data do not fit: a batch is {_describe(frame.f_locals['batch'])}, "
            f"but {place.name} has `{place.line}` ({place.filename}:{place.lineno}). {_ADVICE}"
        ) from error


def _describe(batch: Any) -> str:
    if isinstance(batch, Mapping):
        return f"a dict with the keys {', '.join(map(str, batch))}"
    if isinstance(batch, list | tuple):
        return f"a list of {len(batch)} ({', '.join(map(_name, batch[:6]))})"
    return f"one {_name(batch)}"


def _name(part: Any) -> str:
    return f"tensor {list(part.shape)}" if hasattr(part, "shape") else type(part).__name__
