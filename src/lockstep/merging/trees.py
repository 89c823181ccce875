"""Nested values: taking them apart, putting them together in their own classes, and comparing them."""

import copy
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from enum import Enum
from numbers import Number
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lockstep.merging.marks import Mark, bare

NUMERIC = (Tensor, np.ndarray, Number, np.bool_)
_LEAVES = (*NUMERIC, str, bytes, Mark, Enum, ModuleType, type(None))
DEEPEST = 12  # objects can refer to each other in a circle

# What rounding can do to a result, relative to its size. A float64 model may still compute its loss in float32.
ROUNDING = {torch.float64: 5e-7, torch.float32: 2e-5, torch.float16: 1e-3, torch.bfloat16: 4e-3}
MARGIN = 50  # up to this many times as much, a gap may or may not be rounding
_SMALL = 0.01  # a value below this may be what is left of larger ones that cancelled


def fields(value: Any) -> Mapping | None:
    """The named parts of a dict, named tuple, dataclass or plain object."""
    if isinstance(value, _LEAVES):
        return None
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple):
        return value._asdict() if hasattr(value, "_fields") else None  # type: ignore[union-attr]
    if callable(value) or hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        return None
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return getattr(value, "__dict__", None) or None


def with_fields(template: Any, parts: dict) -> Any:
    if type(template) is dict:
        return parts
    if isinstance(template, tuple):
        return type(template)(**parts)
    if isinstance(template, Mapping) and not isinstance(template, MutableMapping):
        return parts
    twin = copy.copy(template)
    for name, value in parts.items():
        if isinstance(twin, MutableMapping):
            twin[name] = value
        else:
            object.__setattr__(twin, name, value)  # it may be frozen
    return twin


def map_leaves(function: Callable[[Any], Any], value: Any, depth: int = DEEPEST) -> Any:
    """Containers are copied. Other objects are copied only if something in them changes."""
    if isinstance(value, _LEAVES) or depth == 0:
        return function(value)
    if (parts := fields(value)) is not None:
        mapped = {bare(name): map_leaves(function, part, depth - 1) for name, part in parts.items()}
        if isinstance(value, dict) or any(mapped[name] is not part for name, part in parts.items()):
            return with_fields(value, mapped)
        return value
    if isinstance(value, list | tuple):
        return type(value)([map_leaves(function, item, depth - 1) for item in value])
    return function(value)


def leaves(value: Any, depth: int = DEEPEST) -> Iterator[Any]:
    if (parts := fields(value)) is not None and depth:
        value = list(parts.values())
    if isinstance(value, list | tuple) and depth:
        for item in value:
            yield from leaves(item, depth - 1)
    else:
        yield value


def gap(found: Any, wanted: Any, rounding: float, depth: int = DEEPEST) -> float:
    """How far apart two values are, in units of what rounding explains. Infinite if their forms differ."""
    found, wanted = bare(found), bare(wanted)
    if found is wanted or depth == 0:
        return 0.0
    if isinstance(found, NUMERIC) and isinstance(wanted, NUMERIC):
        return _numeric_gap(found, wanted, rounding)
    if type(found) is not type(wanted):
        return math.inf
    if (ours := fields(found)) is not None and (theirs := fields(wanted)) is not None:
        if ours.keys() != theirs.keys():
            return math.inf
        found, wanted = [ours[name] for name in theirs], list(theirs.values())
    if isinstance(found, list | tuple):
        if len(found) != len(wanted):
            return math.inf
        pairs = zip(found, wanted, strict=True)
        return max((gap(*pair, rounding, depth - 1) for pair in pairs), default=0.0)
    with suppress(Exception):  # any class's idea of equality
        return 0.0 if np.all(found == wanted) else math.inf
    return math.inf


def _numeric_gap(found: Any, wanted: Any, rounding: float) -> float:
    if type(found) is type(wanted) is float and math.isfinite(found - wanted):
        return abs(found - wanted) / max(abs(wanted), _SMALL) / rounding
    if isinstance(found, int) and isinstance(wanted, int):
        return 0.0 if found == wanted else math.inf
    if any(isinstance(each, np.ndarray) and each.dtype.kind not in "biufc" for each in (found, wanted)):
        return gap(np.asarray(found).tolist(), np.asarray(wanted).tolist(), rounding)
    found, wanted = (
        each.detach().to_dense().cpu() if isinstance(each, Tensor) else torch.from_numpy(np.array(each))
        for each in (found, wanted)
    )
    if found.shape != wanted.shape:
        return math.inf
    differ = (found != wanted) & ~(found.isnan() & wanted.isnan())
    if not differ.any():
        return 0.0
    if not (wanted.is_floating_point() or wanted.is_complex()):
        return differ.float().mean().item() * MARGIN / 0.01  # rounding may flip an argmax here and there
    scale = max(wanted[wanted.isfinite()].abs().max().item() if wanted.isfinite().any() else 0, _SMALL)
    largest = (found[differ] - wanted[differ]).abs().max().nan_to_num(math.inf, math.inf).item()
    return largest / scale / max(rounding, ROUNDING.get(wanted.dtype, 0))
