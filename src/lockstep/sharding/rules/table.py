"""What rules are written with.

A rule takes the function and then its arguments, under torch's names for them. A call that does not fit the rule's
signature runs whole, and so does one for which the rule returns NotImplemented.
"""

from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from lockstep.sharding.dispatch import RULES
from lockstep.sharding.moves import each, parts_of
from lockstep.sharding.tensor import Sharded, sharded
from lockstep.sharding.world import Cut

_HOMES = (*(getattr(torch._C, name) for name in ("_VariableFunctions", "_nn", "_special", "_linalg", "_fft")), Tensor)


def functions(names: str) -> list[Any]:
    """torch's built-in functions and methods of these names. Its Python functions end up calling those."""
    found = [getattr(home, name, None) for name in names.split() for home in (*_HOMES, torch)]
    operators = [getattr(Tensor, name, None) for name in names.split() if name.startswith("__")]
    return [each for each in found if callable(each) and (type(each) is not FunctionType or each in operators)]


def rule(names: str = "", *more: Any) -> Callable:
    def register(function: Callable) -> Callable:
        RULES.update(dict.fromkeys((*functions(names), *more), function))
        return function

    return register


def first_sharded(*values: Any) -> Any:
    for x in values:
        if type(x) is Sharded:
            return x
    return None


def wrapped(results: list[Any], axis: int, cut: Cut) -> Any:
    """From each shard's tensor or tuple of tensors."""
    if isinstance(results[0], Tensor):
        return sharded(results, axis, cut)
    return type(results[0])([sharded(list(parts), axis, cut) for parts in zip(*results, strict=True)])


def on_parts(func: Callable, x: Sharded, /, *args: Any, **kwargs: Any) -> Any:
    """For a function that treats the rows of `x` alone, and leaves the axis where it is."""
    results = each(x.cut.world, func, x.parts, *args, **kwargs)
    return x if results[0] is x.parts[0] else wrapped(results, x.axis, x.cut)


def broadcast(x: Sharded, back: int, values: Sequence[Any]) -> list[Any] | None:
    """The values as arguments for `each`, where tensors broadcast against dimension `-back` of `x`."""
    cut, aligned = x.cut, []
    for value in values:
        if type(value) is Sharded and value.cut is cut and value.ndim - value.axis == back:
            aligned.append(value.parts)
        elif not isinstance(value, Tensor):
            aligned.append(value)
        elif value.layout != torch.strided or (value.ndim >= back and value.shape[-back] not in (1, cut.length)):
            return None
        else:
            is_cut = value.ndim >= back and value.shape[-back] != 1
            aligned.append(parts_of(value, value.ndim - back if is_cut else None, cut))
    return aligned


def dims_of(x: Tensor, dim: Any) -> list[int] | None:
    """Counted from the front. None if torch would refuse them."""
    dims = [dim] if type(dim) is int else dim
    if not isinstance(dims, list | tuple) or not all(type(d) is int and -x.ndim <= d < x.ndim for d in dims):
        return None
    return [d % x.ndim for d in dims]
