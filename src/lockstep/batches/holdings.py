"""Finds what an object holds, such as the random generators inside a data set's transforms.

A generator's path goes into its seed. So a change to the paths, or to the order of the search, changes results.
"""

import logging
import random
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from lockstep.sharding.lines import is_users

Generator = np.random.Generator | np.random.RandomState | random.Random | torch.Generator
Value = str | bytes | int | float | np.ndarray | np.generic | torch.Tensor

LONG = 64  # items. A longer container holds data, and a few of its items stand for the rest.
LONG_OF_OBJECTS = 4096  # the same for a container of objects, which may be data sets or transforms
FEW = 8  # the items that are searched in a longer one
MOST_STEPS = 100_000  # of a search, since data can be one large graph of objects
_GLOBAL_GENERATORS = (torch.default_generator, random._inst, np.random.mtrand._rand)

_Child = tuple[str, object]  # a step of a path, such as ".rng" or "[0]", and the object that it leads to

# This file tests `issubclass(type(value), ...)`, since `isinstance` reads `__class__`, which may run the user's code.


def holdings(root: object, stop_at: Iterable[object] = ()) -> Iterator[tuple[str, object]]:
    """Yield the values and generators that can be reached from `root`, each with its path, such as ".transform.rng".

    The search goes breadth first through attributes, items and closures, and in the user's own code through the
    globals that it names. It does not enter the objects in `stop_at`.
    """
    # The dict holds the objects, so that no id is used again.
    visited = {id(each): each for each in (*stop_at, *_GLOBAL_GENERATORS)}
    queue = deque([("", root)])
    for _ in range(MOST_STEPS):
        if not queue:
            return
        path, value = queue.popleft()
        if issubclass(type(value), Value):
            yield path, value
        elif id(value) not in visited:
            visited[id(value)] = value
            if issubclass(type(value), Generator):
                yield path, value
            else:
                queue.extend((path + step, child) for step, child in _children(value))


def generators(root: object, stop_at: Iterable[object] = ()) -> dict[str, Generator]:
    """Return the generators that can be reached from `root` and have a state of their own, by their paths."""
    return {
        path: value
        for path, value in holdings(root, stop_at)
        if isinstance(value, Generator) and not isinstance(value, random.SystemRandom)
    }


def _children(value: Any) -> Iterator[_Child]:
    kind = type(value)
    if issubclass(kind, ModuleType | logging.Logger):  # these lead to the whole program
        return
    if issubclass(kind, type):
        yield from _children_of_class(value)
        return

    if kind is FunctionType:
        yield from _children_of_function(value)
    elif kind is MethodType:
        yield ".__self__", value.__self__
        yield ".__func__", value.__func__
    elif issubclass(kind, partial):
        yield ".call", (value.func, value.args, value.keywords)
    elif issubclass(kind, dict):
        yield from _children_of_dict(value)
    elif kind is deque:
        yield from _children_of_sequence(list(value))
    elif kind is list or issubclass(kind, tuple):
        yield from _children_of_sequence(value)

    for name, attribute in _attributes(value).items():
        yield f".{name}", attribute
    yield ".__class__", kind


def _children_of_dict(items: dict[object, object]) -> Iterator[_Child]:
    """Calls `dict`'s own methods, since those of a subclass may load or compute something."""
    first = next(iter(dict.values(items)), None)
    count = _count_to_search(len(items), first)
    for key in list(islice(dict.keys(items), count)):
        if isinstance(key, str | int):
            yield f".{key}", dict.get(items, key)


def _children_of_sequence(items: Sequence[object]) -> Iterator[_Child]:
    if not items:
        return
    count = _count_to_search(len(items), items[0])
    if count < len(items):
        yield "[len]", len(items)
    for number in range(count):
        index = number * len(items) // count  # spread over the whole sequence
        yield f"[{index}]", items[index]


def _count_to_search(length: int, first: object) -> int:
    """Return how many items of a container to look at. Its `first` item tells what kind it holds."""
    has_attributes = type(first).__dictoffset__ != 0
    holds_objects = has_attributes and not issubclass(type(first), Value)
    limit = LONG_OF_OBJECTS if holds_objects else LONG
    if length > limit:
        return FEW
    return length


def _attributes(value: object) -> dict[str, object]:
    """Return an object's `__dict__` and slots, without running its own `__getattr__`."""
    found = {}
    with suppress(AttributeError, TypeError):
        found.update(object.__getattribute__(value, "__dict__"))
    for kind in type(value).__mro__:
        if "__slots__" not in vars(kind):
            continue
        for name, slot in vars(kind).items():
            if type(slot) is MemberDescriptorType:
                with suppress(AttributeError):  # it has no value yet
                    found[name] = slot.__get__(value)
    return found


def _children_of_class(kind: type) -> Iterator[_Child]:
    """Yield its attributes, and those of its methods that the user wrote."""
    for base in kind.__mro__:
        if base.__module__ == "builtins":
            continue
        for name, member in vars(base).items():
            if type(member) in (staticmethod, classmethod):
                member = member.__func__
            if type(member) is FunctionType:
                is_wanted = is_users(member.__code__.co_filename)
            else:
                is_wanted = not name.startswith("__") and type(member) is not property
            if is_wanted:
                yield f".{name}", member


def _children_of_function(function: FunctionType) -> Iterator[_Child]:
    """Yield its closure. If the user wrote it, also its defaults and the globals that it names."""
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it has no value yet
            yield f".{name}", cell.cell_contents
    if not is_users(code.co_filename):
        return
    yield ".__defaults__", function.__defaults__
    yield ".__kwdefaults__", function.__kwdefaults__
    for name in _names_in(code):
        if name in function.__globals__:
            yield f".{name}", function.__globals__[name]


def _names_in(code: CodeType) -> Iterator[str]:
    """Yield the global and attribute names that some code uses, with those of its inner functions."""
    yield from code.co_names
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _names_in(constant)
