"""What rules are written with. See Note [Rules and plans].

A rule takes the function and then its arguments, under torch's names for them. A call that does not fit the rule's
signature runs whole.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from types import FunctionType
from typing import TypeVar

import torch
from torch import Tensor

from lockstep.sharding.planning import RULES, Rule, accepts
from lockstep.sharding.plans import OnShards, Placement, Plan, Rewrite, ShardedSpec, TensorSpec

Function = TypeVar("Function", bound=Callable)
Dims = int | Sequence[int] | None

_HOMES = (*(getattr(torch._C, name) for name in ("_VariableFunctions", "_nn", "_special", "_linalg", "_fft")), Tensor)


def functions(names: str) -> list[Callable]:
    """torch's built-in functions and methods of these names. Its Python functions end up calling those."""
    missing = [name for name in names.split() if not _named(name)]
    if missing:  # or a slip of the pen would only make a function slow, and nobody would notice
        raise LookupError(f"A rule names {', '.join(missing)}, and torch has no such built-in function or method.")
    return [each for name in names.split() for each in _named(name)]


def existing(names: Iterable[str]) -> str:
    """Those that `functions` accepts, of names that a pattern has made."""
    return " ".join(name for name in names if _named(name))


def _named(name: str) -> list[Callable]:
    found = [getattr(home, name, None) for home in (*_HOMES, torch)]
    is_operator = name.startswith("__")  # some of those are written in Python
    return [each for each in found if callable(each) and (is_operator or type(each) is not FunctionType)]


def rule(names: str = "", *more: Callable) -> Callable[[Rule], Rule]:
    """Declare the rule for the functions of these names, and for `more`."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys((*functions(names), *more), function))
        return function

    return register


def rewrite(names: str = "", *more: Callable) -> Callable[[Function], Function]:
    """Declare a function that is the `Rewrite` of every call that fits its signature. It gets the real tensors."""

    def register(function: Function) -> Function:
        @rule(names, *more)
        def plan(func: Callable, /, *args: object, **kwargs: object) -> Plan:
            return Rewrite(partial(function, func)) if accepts(function, func, *args, **kwargs) else None

        return function

    return register


def first_sharded(*values: object) -> ShardedSpec | None:
    return next((x for x in values if isinstance(x, ShardedSpec)), None)


def keeping_placement(func: Callable, x: ShardedSpec) -> OnShards:
    """For a function that treats the rows of `x` alone, and leaves the shard dimension where it is."""
    return OnShards(func, {x: x.placement}, x.placement)


def unchanged(input: Tensor, *_: object, **__: object) -> Tensor:
    """The `Rewrite` of a call that has nothing to do."""
    return input


def broadcast(x: ShardedSpec, back: int, values: Iterable[object]) -> dict[TensorSpec, Placement] | None:
    """How to split tensors that broadcast against one which is split as `x` is, along dimension `-back`."""
    inputs = {}
    for value in values:
        if not isinstance(value, TensorSpec):
            continue
        length = value.shape[-back] if value.ndim >= back else 1
        if value.strides is None or length not in (1, x.partition.length):
            return None
        if length != 1:
            inputs[value] = Placement(value.ndim - back, x.partition)
    return inputs


def broadcasting(run: Callable, *values: object) -> OnShards | None:
    """For a function whose tensors broadcast against each other, as far as the shard dimension is concerned."""
    sharded = [each for each in values if isinstance(each, ShardedSpec)]
    if not sharded:
        return None
    x = sharded[0]
    if x.partition.owner is not None:  # in `x[0] - x`, the result should be spread as the batch is
        x = max(sharded, key=lambda each: each.ndim)
    back = x.ndim - x.shard_dim
    inputs = broadcast(x, back, values)
    return None if inputs is None else OnShards(run, inputs, Placement(-back, x.partition))


def is_int(value: object) -> bool:
    """While code is compiled for any length, a size is a symbol."""
    return type(value) is int or type(value) is torch.SymInt


def dims_of(x: TensorSpec | Tensor, dim: object) -> list[int] | None:
    """Counted from the front. None if torch would refuse them."""
    dims = [dim] if type(dim) is int else dim
    if not isinstance(dims, list | tuple) or not all(type(d) is int and -x.ndim <= d < x.ndim for d in dims):
        return None
    return [d % x.ndim for d in dims]
