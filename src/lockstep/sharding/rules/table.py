"""What rules are written with.

A rule takes the function and then its arguments, under torch's names for them. A call that does not fit the rule's
signature runs whole, and so does one for which the rule returns NotImplemented.
"""

from collections.abc import Callable, Iterable, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from lockstep.sharding.collectives import for_each_shard, local_shards_of
from lockstep.sharding.dispatch import RULES
from lockstep.sharding.mesh import Partition
from lockstep.sharding.tensor import Sharded, from_local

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
    found: list[Any] = [getattr(home, name, None) for home in (*_HOMES, torch)]
    is_operator = name.startswith("__")  # some of those are written in Python
    return [each for each in found if callable(each) and (is_operator or type(each) is not FunctionType)]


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


def wrapped(results: list[Any], shard_dim: int, partition: Partition) -> Any:
    """From each shard's tensor or tuple of tensors."""
    if isinstance(results[0], Tensor):
        return from_local(results, shard_dim, partition)
    return type(results[0])([from_local(list(shards), shard_dim, partition) for shards in zip(*results, strict=True)])


def on_local_shards(func: Callable, x: Sharded, /, *args: Any, **kwargs: Any) -> Any:
    """For a function that treats the rows of `x` alone, and leaves the shard dimension where it is."""
    results = for_each_shard(x.partition.mesh, func, x.local_shards, *args, **kwargs)
    return x if results[0] is x.local_shards[0] else wrapped(results, x.shard_dim, x.partition)


def broadcast(x: Sharded, back: int, values: Sequence[Any]) -> list[Any] | None:
    """The values as arguments for `for_each_shard`, where tensors broadcast against dimension `-back` of `x`."""
    partition, aligned = x.partition, []
    for value in values:
        if type(value) is Sharded and value.partition is partition and value.ndim - value.shard_dim == back:
            aligned.append(value.local_shards)
        elif not isinstance(value, Tensor):
            aligned.append(value)
        elif value.layout != torch.strided or (value.ndim >= back and value.shape[-back] not in (1, partition.length)):
            return None
        else:
            is_cut = value.ndim >= back and value.shape[-back] != 1
            aligned.append(local_shards_of(value, value.ndim - back if is_cut else None, partition))
    return aligned


def dims_of(x: Tensor, dim: Any) -> list[int] | None:
    """Counted from the front. None if torch would refuse them."""
    dims = [dim] if type(dim) is int else dim
    if not isinstance(dims, list | tuple) or not all(type(d) is int and -x.ndim <= d < x.ndim for d in dims):
        return None
    return [d % x.ndim for d in dims]
