"""What a function under `per_shard` says about its scalars. Anywhere else these calls change no value."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from lockstep.sharding import batch_state, lifetime
from lockstep.sharding.lifetime import NeedsWhole
from lockstep.sharding.tensor import natively


class Total(NamedTuple):
    """One shard's term of a value. With a `weight` the value is a mean over that many things, and else a sum."""

    value: Any
    weight: float | None


class Formula(NamedTuple):
    """A call on such values. It is made again once the shards' terms have been combined."""

    function: Any
    args: tuple
    kwargs: dict


class Declared(Tensor):
    """Stands for a value of the whole batch, which is not known until every shard has run."""

    recipe: Total | Formula

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        with natively():
            result = func(*args, **kwargs or {})
            if isinstance(result, torch.Size | torch.dtype | torch.device):
                return result
            mixes = any(type(x) is Tensor and x.ndim for x in tree_leaves((args, kwargs)))
        if mixes or not isinstance(result, Tensor):
            raise NeedsWhole("it needs the value of a mean_over, summed or batch_sum, which only the whole batch has")
        recipe = Formula(func, *tree_map_only(Declared, lambda x: x.recipe, (args, kwargs or {})))
        return _declared(result, recipe)


def _declared(value: Tensor, recipe: Total | Formula) -> Declared:
    result = value if type(value) is Declared else value.detach().clone().as_subclass(Declared)
    result.recipe = recipe
    return result


def _is_inside() -> bool:
    return batch_state.current is not None and batch_state.current.batch.in_per_shard


def _total(value: Any, count: Any) -> Any:
    if not _is_inside() or type(value) is Declared:
        return value
    value = torch.as_tensor(value)
    return _declared(value, Total(value, None if count is None else float(count)))


def mean_over(mean: Tensor, count: Tensor | float) -> Tensor:
    """Inside `per_shard`, declare that a value is a mean over `count` things, such as boxes. Go on with the result."""
    return _total(mean, count)


def summed(total: Tensor) -> Tensor:
    """Inside `per_shard`, declare that a value is a sum over the samples. Go on with the result."""
    return _total(total, None)


def batch_sum(value: Tensor) -> Tensor:
    """Inside `per_shard`, a tensor or number added up over the shards. It is differentiable."""
    return _total(value, None)


def gather_rows(rows: Tensor) -> Tensor:
    """The same values as a replicated tensor, which one rank alone may then read. Gradients flow through it."""
    if _is_inside():
        raise NeedsWhole("it calls gather_rows")
    return rows if batch_state.current is None and torch.compiler.is_compiling() else lifetime.to_replicated(rows)
