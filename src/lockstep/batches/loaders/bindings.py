"""Watches and restores the variables of a collate function or a data set.

Such code may count its calls in them, or a hook may give them a new setting. A batch then depends on what ran before.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import NamedTuple

from lockstep.sharding.lines import is_users


class _Variable(NamedTuple):
    """An entry of a dict, or a closure's cell."""

    place: dict[str, object] | CellType
    name: str = ""

    def get(self) -> object:
        if isinstance(self.place, dict):
            return self.place.get(self.name)
        with suppress(ValueError):  # it has no value yet
            return self.place.cell_contents
        return None

    def set(self, value: object) -> None:
        if isinstance(self.place, dict):
            self.place[self.name] = value
        else:
            self.place.cell_contents = value


def _variables(root: object) -> list[_Variable]:
    """Return an object's attributes. For a function, return its own variables and the attributes of their values."""
    found = []
    owners = [root]
    if type(root) is MethodType:
        owners = [root.__self__]
    elif isinstance(root, partial):
        owners = [root.func, *root.args, *root.keywords.values()]
    elif type(root) is FunctionType and is_users(root.__code__.co_filename):
        found += [_Variable(cell) for cell in root.__closure__ or ()]
        found += [_Variable(root.__globals__, name) for name in root.__code__.co_names if name in root.__globals__]
        owners = [variable.get() for variable in found]
    for owner in owners:
        if hasattr(owner, "__dict__") and not isinstance(owner, type | ModuleType):
            found += [_Variable(vars(owner), name) for name in vars(owner)]
    return found


def stamp(root: object) -> list[object]:
    """Return a value for `==`. It changes when a variable gets another value, or holds a list that grows or shrinks."""
    return [_stamp_of(variable.get()) for variable in _variables(root)]


def _stamp_of(value: object) -> object:
    if type(value) in (int, float, bool, str):
        return value
    if isinstance(value, list | deque):
        return id(value), len(value)
    return id(value)


@contextmanager
def kept(root: object) -> Iterator[None]:
    """Restore the variables and their lists when this context ends. For a call that one device would not make."""
    old_values = [(variable, variable.get()) for variable in _variables(root)]
    old_names = {(id(variable.place), variable.name) for variable, _ in old_values}
    old_items = [(value, list(value)) for _, value in old_values if isinstance(value, list | deque)]
    try:
        yield
    finally:
        for container, items in old_items:
            container.clear()
            container.extend(items)
        for variable, value in old_values:
            if variable.get() is not value:
                variable.set(value)
        for place, name in _variables(root):
            is_new = (id(place), name) not in old_names
            if is_new and isinstance(place, dict):
                del place[name]
