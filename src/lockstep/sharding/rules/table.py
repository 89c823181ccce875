"""How to write a rule: the decorators that register one, and the plans that many rules share.

A rule gets the function that was called and then the call's arguments, with a `TensorSpec` in place of each tensor.
That of a sharded tensor is a `ShardedSpec`, which also has a `shard_dim` and a `partition`. The rule returns a plan, or
None to have the call run on the whole batch, which is always right. See Note [Rules and plans] in plans.py.

    @rule("pixel_shuffle")
    def pixel_shuffle(func: TensorFunction, input: TensorSpec, upscale_factor: int) -> Plan:
        if not isinstance(input, ShardedSpec) or input.shard_dim >= input.ndim - 3:
            return None  # the function mixes the last three dimensions
        if input.partition.min_extent == 0:
            return None  # torch refuses a shard without rows
        return keeping_placement(func, input)

Keep in mind:

- Give the parameters torch's names, since a call may pass them by keyword. A call that does not fit the signature runs
  whole, so leave out the arguments that the rule cannot handle.
- At least one tensor is sharded, but it may be any of them, along any dimension.
- A shard may have one row or none. `partition.min_extent` is the number of rows of the shortest.
- All ranks must choose the same plan, and it is cached. So decide by the arguments alone, and never by a local shard.
- Write no backward pass. Autograd records the work on the shards, and sums the gradients of the other tensors.
- Return None for arguments that torch would refuse. The whole call then raises torch's own error.

`@rule` takes the names of torch's built-in functions and methods, separated by spaces. If no plan below fits, return an
`OnShards` of your own. For a function that moves the shard dimension, give it `output=Placement(new_dim, partition)`.
Where the work takes several calls or depends on values, use `@rewrite`, which gets the real tensors.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from types import FunctionType
from typing import TypeGuard, TypeVar

import torch
from torch import Tensor

from lockstep.sharding.calls import TorchFunction
from lockstep.sharding.plan_cache import RULES, accepts
from lockstep.sharding.plans import OnShards, Placement, Plan, Rewrite, ShardedSpec, TensorSpec

TensorFunction = Callable[..., Tensor]  # a torch function whose result a rule may take for a tensor
Dims = int | Sequence[int] | None

RuleT = TypeVar("RuleT", bound=Callable[..., Plan])
RewriteT = TypeVar("RewriteT", bound=TorchFunction)

_BUILT_IN_MODULES = ("_VariableFunctions", "_nn", "_special", "_linalg", "_fft")
_NAMESPACES = (*(getattr(torch._C, name) for name in _BUILT_IN_MODULES), Tensor, torch)


# Registering


def rule(names: str = "", *more: TorchFunction, **constants: object) -> Callable[[RuleT], RuleT]:
    """Register the decorated function as a rule. It replaces any earlier rule for the same functions.

    names: built-in functions and methods, separated by spaces. "sum" means both `torch.sum` and `Tensor.sum`. Those of
        `torch.fft`, `torch.linalg` and `torch.special` have a prefix, as in "linalg_vector_norm".
    more: other functions, given as themselves, such as an ATen operator or one of torch's Python functions.
    constants: keyword arguments for the rule, for functions that share it but differ in a detail:

        @rule("sum", is_mean=False)
        @rule("mean", is_mean=True)
        def sum_or_mean(func, input, ..., *, is_mean): ...
    """

    def register(function: RuleT) -> RuleT:
        registered = partial(function, **constants)
        for func in (*functions(names), *more):
            RULES[func] = registered
        return function

    return register


def rewrite(names: str = "", *more: TorchFunction, **constants: object) -> Callable[[RewriteT], RewriteT]:
    """Register the decorated function as the `Rewrite` of every call that fits its signature. Arguments as for `rule`.

    It runs at each call, with the function that was called and then the real arguments, and returns the result. It may
    return NotImplemented before it has changed anything, and the call then runs whole. All ranks must do so alike.
    """

    def register(function: RewriteT) -> RewriteT:
        @rule(names, *more)
        def plan(func: TensorFunction, /, *args: object, **kwargs: object) -> Plan:
            if not accepts(function, func, *args, **constants, **kwargs):
                return None
            return Rewrite(partial(function, func, **constants))

        return function

    return register


def functions(names: str) -> list[TorchFunction]:
    """torch's built-in functions and methods of these names.

    Its Python functions, as most of `torch.nn.functional`, need no rule, since they end up calling these.
    """
    missing = [name for name in names.split() if not _built_ins_named(name)]
    if missing:  # or a typo would only make a function slow, and nobody would notice
        raise LookupError(f"A rule names {', '.join(missing)}, and torch has no such built-in function or method.")
    return [func for name in names.split() for func in _built_ins_named(name)]


def existing(names: Iterable[str]) -> str:
    """Of names that were made from a pattern, those that torch has, in the form that `rule` takes."""
    return " ".join(name for name in names if _built_ins_named(name))


def _built_ins_named(name: str) -> list[TorchFunction]:
    is_operator = name.startswith("__")  # some of those are written in Python, as `__rsub__` is
    found = []
    for namespace in _NAMESPACES:
        func = getattr(namespace, name, None)
        if callable(func) and (is_operator or type(func) is not FunctionType):
            found.append(func)
    return found


# Reading the arguments


def first_sharded(*values: object) -> ShardedSpec | None:
    """The first of these arguments that is a sharded tensor. Most rules split the others as it is split."""
    return next((x for x in values if isinstance(x, ShardedSpec)), None)


def has_rows_of(x: ShardedSpec, other: TensorSpec) -> bool:
    """Whether `other` can be split as `x` is: it has as many dimensions, and is as long in the shard dimension."""
    return other.ndim == x.ndim and other.shape[x.shard_dim] == x.partition.length


def is_int(value: object) -> TypeGuard[int]:
    """Whether it is an integer, or the symbol that stands for a size while code is compiled for any length."""
    return type(value) is int or type(value) is torch.SymInt


def dims_of(x: TensorSpec | Tensor, dim: object) -> list[int] | None:
    """A `dim` argument as a list of dimensions of `x`, none of them negative. None if torch would refuse it."""
    dims = [dim] if type(dim) is int else dim
    if not isinstance(dims, list | tuple):
        return None
    if not all(type(d) is int and -x.ndim <= d < x.ndim for d in dims):
        return None
    return [d % x.ndim for d in dims]


def size_from_end(x: TensorSpec | Tensor, from_end: int) -> int:
    """`x.shape[-from_end]`, or 1 if `x` has too few dimensions, as in broadcasting."""
    return x.shape[-from_end] if x.ndim >= from_end else 1


# Common plans


def keeping_placement(func: TorchFunction, x: ShardedSpec) -> OnShards:
    """Each shard gets its rows of `x` and all of the other tensors. The result is split as `x` is."""
    return OnShards(func, {x: x.placement}, x.placement)


def row_by_row(func: TorchFunction, x: ShardedSpec, tensors: Iterable[TensorSpec]) -> OnShards:
    """Each shard gets its rows of all these tensors, which are split as `x` is. So is the result."""
    return OnShards(func, dict.fromkeys(tensors, x.placement), x.placement)


def broadcasting(func: TorchFunction, *values: object) -> OnShards | None:
    """The plan for a function whose tensors broadcast against each other in the shard dimension, as those of `add`."""
    sharded = [each for each in values if isinstance(each, ShardedSpec)]
    if not sharded:
        return None
    x = sharded[0]
    if x.partition.owner is not None:  # in `x[0] - x`, the result should be split as the batch is, and not as its row
        x = max(sharded, key=lambda each: each.ndim)
    from_end = x.ndim - x.shard_dim
    inputs = broadcast_placements(x, from_end, values)
    if inputs is None:
        return None
    return OnShards(func, inputs, Placement(-from_end, x.partition))


def broadcast_placements(x: ShardedSpec, from_end: int, values: Iterable[object]) -> dict[TensorSpec, Placement] | None:
    """A plan's `inputs` for the tensors among `values`, whose dimension `-from_end` broadcasts against the rows of `x`.

    One that is as long there is split as `x` is. One of length 1 is left out, so each shard gets all of it. Returns
    None if one has another length, or is sparse.
    """
    inputs = {}
    for value in values:
        if not isinstance(value, TensorSpec):
            continue
        length = size_from_end(value, from_end)
        if value.strides is None or length not in (1, x.partition.length):
            return None
        if length != 1:
            inputs[value] = Placement(value.ndim - from_end, x.partition)
    return inputs


def unchanged(input: Tensor, *_: object, **__: object) -> Tensor:
    """`Rewrite(unchanged)` is the plan for a call that returns its input, as dropout does in eval mode."""
    return input
