"""One KEY=VALUE of the command line, in Hydra's grammar."""

import re
from itertools import islice
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, Override, Quote, QuotedString
from hydra.errors import HydraException

from lockstep import UsageError
from lockstep.config import config_files

MOST_VALUES = 10_000  # of one key in a sweep, and of a whole grid


def key_of(override: str) -> str:
    """Return "model.width" for "+model.width=3"."""
    return override.partition("=")[0].lstrip("+~")


def root_of(override: str) -> str:
    """Return the top-level key or the group: "model" for "+model.width=3"."""
    return re.split("[./@]", key_of(override))[0]


def value_of(override: str) -> Any:
    """Return the value as Hydra reads it: a number, a text, a list and so on."""
    if is_swept(override):
        raise UsageError(f"{override} holds several values. Write key=[a,b] for a list, or key=\"'a,b'\" for text.")
    return parsed(override).value()


def parsed(override: str) -> Override:
    loader = None
    if "glob(" in override:  # only that needs the config files, to list a group's choices
        loader = config_files.new_hydra().config_loader
    return OverridesParser.create(loader).parse_overrides([override])[0]


def is_swept(override: str) -> bool:
    return parsed(override).is_sweep_override()


def values_of(override: str) -> list[str]:
    """Return an override for each value of a sweep, or for both ends of an interval."""
    sweep = parsed(override)
    if not sweep.is_sweep_override():
        return [override]
    interval = sweep.value()
    if isinstance(interval, IntervalSweep):
        values = [str(interval.start), str(interval.end)]
    else:
        values = list(islice(sweep.sweep_string_iterator(), MOST_VALUES + 1))
    if not 0 < len(values) <= MOST_VALUES:
        raise UsageError(f"{override} must hold 1 to {MOST_VALUES:,} values. A search takes int(interval(LOW,HIGH)).")
    return [f"{sweep.get_key_element()}={value}" for value in values]


def quoted(override: str) -> str:
    """Quote a value for which Hydra's grammar has no place, such as `Häuser.csv` or `price (USD)`."""
    key, equals, value = override.partition("=")
    with_quotes = key + equals + QuotedString(value, Quote.single).with_quotes()
    for attempt in (override, with_quotes):
        try:
            OverridesParser.create().parse_override(attempt)
        except HydraException:
            continue
        return attempt
    raise UsageError(f"Cannot read the option {override!r}. Write KEY=VALUE, as in trainer.max_epochs=5.")
