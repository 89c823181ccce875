"""Configs as plain dicts and lists, which pickle, compare and load with `weights_only=True`."""

from collections.abc import Iterator
from typing import Any, TypeAlias

Config: TypeAlias = dict[str, Any]  # a whole config or a section. Its values are whatever the YAML files hold.


def flatten(config: object, prefix: str = "") -> Config:
    """Return {"a.b": 1} for {"a": {"b": 1}}. A list counts as one value."""
    if not isinstance(config, dict):
        return {prefix.removesuffix("."): config}
    flat = {}
    for key, value in config.items():
        flat.update(flatten(value, f"{prefix}{key}."))
    return flat


def nodes(config: object) -> Iterator[object]:
    """Yield the config, and every section, list and value in it."""
    yield config
    if isinstance(config, dict):
        for value in config.values():
            yield from nodes(value)
    elif isinstance(config, list):
        for value in config:
            yield from nodes(value)


def is_under(key: str, section: str) -> bool:
    """Whether a dotted name is `section` or lies in it: "data.path" is under "data", and "database" is not."""
    return f"{key}.".startswith(f"{section}.")
