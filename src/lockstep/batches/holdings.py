"""Finds what an object holds, such as the random generators inside a data set's transforms."""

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
LONG_OF_OBJECTS = 4096  # the same for objects, which may be data sets or transforms
MOST_STEPS = 100_000  # of a search, nearest first, since data can be one large graph of objects
_GLOBAL = (torch.default_generator, random._inst, np.random.mtrand._rand)


def holdings(root: object, stop_at: Iterable[object] = ()) -> Iterator[tuple[str, object]]:
    """The values and generators that can be reached from `root`, each with its path, such as ".transform.rng".

    That goes through attributes, items and closures, and in the user's own code through the globals that it names.
    """
    seen = {id(each): each for each in (*stop_at, *_GLOBAL)}  # it holds them, so that no id is used again
    queue = deque([("", root)])
    for _ in range(MOST_STEPS):
        if not queue:
            return
        path, value = queue.popleft()
        if issubclass(type(value), Value):
            yield path, value
        elif id(value) not in seen:
            seen[id(value)] = value
            if issubclass(type(value), Generator):
                yield path, value
            else:
                queue.extend((path + step, item) for step, item in _held_by(value))


def generators(root: object, stop_at: Iterable[object] = ()) -> dict[str, Generator]:
    """Those with a state of their own, by their paths."""
    return {
        path: value
        for path, value in holdings(root, stop_at)
        if isinstance(value, Generator) and not isinstance(value, random.SystemRandom)
    }


def _held_by(value: Any) -> Iterator[tuple[str, object]]:
    kind = type(value)
    if issubclass(kind, ModuleType | logging.Logger):
        return
    if issubclass(kind, type):
        yield from _of_class(value)
        return
    if kind is FunctionType:
        yield from _of_function(value)
    elif kind is MethodType:
        yield ".__self__", value.__self__
        yield ".__func__", value.__func__
    elif issubclass(kind, partial):
        yield ".call", (value.func, value.args, value.keywords)
    elif issubclass(kind, dict):
        keys = list(islice(dict.keys(value), _how_many(len(value), next(iter(dict.values(value)), None))))
        yield from ((f".{key}", dict.get(value, key)) for key in keys if isinstance(key, str | int))
    elif kind in (list, tuple, deque) or issubclass(kind, tuple):
        yield from _of_sequence(list(value) if kind is deque else value)
    yield from ((f".{name}", item) for name, item in _attributes(value).items())
    yield ".__class__", kind


def _of_sequence(items: Sequence) -> Iterator[tuple[str, object]]:
    count = _how_many(len(items), items[0] if items else None)
    if count < len(items):
        yield "[len]", len(items)
    for number in range(count):
        at = number * len(items) // count
        yield f"[{at}]", items[at]


def _how_many(length: int, first: object) -> int:
    most = LONG_OF_OBJECTS if type(first).__dictoffset__ and not issubclass(type(first), Value) else LONG
    return length if length <= most else 8


def _attributes(value: object) -> dict[str, object]:
    """Read without running the object's own `__getattr__`."""
    found = {}
    with suppress(AttributeError, TypeError):
        found.update(object.__getattribute__(value, "__dict__"))
    for kind in type(value).__mro__:
        for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
            if type(slot) is MemberDescriptorType:
                with suppress(AttributeError):
                    found[name] = slot.__get__(value)
    return found


def _of_class(kind: type) -> Iterator[tuple[str, object]]:
    """Its attributes, and those of its methods that the user wrote."""
    for base in kind.__mro__:
        for name, item in vars(base).items() if base.__module__ != "builtins" else ():
            member = item.__func__ if type(item) in (staticmethod, classmethod) else item
            if type(member) is FunctionType:
                is_wanted = is_users(member.__code__.co_filename)
            else:
                is_wanted = not name.startswith("__") and type(member) is not property
            if is_wanted:
                yield f".{name}", member


def _of_function(function: FunctionType) -> Iterator[tuple[str, object]]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it has no value yet
            yield f".{name}", cell.cell_contents
    if is_users(code.co_filename):
        yield ".__defaults__", function.__defaults__
        yield ".__kwdefaults__", function.__kwdefaults__
        yield from ((f".{name}", function.__globals__[name]) for name in _names(code) if name in function.__globals__)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if type(inner) is CodeType:
            yield from _names(inner)
