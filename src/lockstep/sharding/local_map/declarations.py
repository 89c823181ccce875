"""What a function under `per_shard` says about its scalars: that one is a sum, or a mean over so many things.

Outside `per_shard` these calls change no value.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from lockstep.sharding import batch_state, lifetime
from lockstep.sharding.lifetime import NeedsWhole
from lockstep.sharding.tensor import natively

Value = TypeVar("Value", bound=Tensor | float)


class Total(NamedTuple):
    """One shard's term of a value. With a `weight` the value is a mean over that many things, and else a sum."""

    value: object  # a tensor, or its Slot in an outline
    weight: float | None


class Formula(NamedTuple):
    """A call on declared values, such as `mean.sqrt()`. It is made again once the shards' terms are combined."""

    function: Callable[..., object]
    args: tuple[object, ...]
    kwargs: dict[str, object]


class Declared(Tensor):
    """Stands for a value of the whole batch, which is not known until every shard has run.

    Its `recipe` says how to compute that value. A torch function on it gives another `Declared`, with a longer recipe.
    """

    recipe: Total | Formula

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: tuple[type, ...],
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        with natively():
            result = func(*args, **kwargs)
            if isinstance(result, torch.Size | torch.dtype | torch.device):
                return result
            meets_rows = any(type(x) is Tensor and x.ndim for x in tree_leaves((args, kwargs)))
        if meets_rows or not isinstance(result, Tensor):
            raise NeedsWhole("it needs the value of a mean_over or summed, which only the whole batch has")
        args, kwargs = tree_map_only(Declared, lambda x: x.recipe, (args, kwargs))
        return _with_recipe(result, Formula(func, args, kwargs))


def _with_recipe(value: Tensor, recipe: Total | Formula) -> Declared:
    if type(value) is not Declared:
        value = value.detach().clone().as_subclass(Declared)
    value.recipe = recipe
    return value


def _in_per_shard() -> bool:
    return batch_state.current is not None and batch_state.current.batch.in_per_shard


def _declare(value: Value, count: Tensor | float | None) -> Value | Tensor:
    if not _in_per_shard() or type(value) is Declared:
        return value
    term = torch.as_tensor(value)
    weight = None if count is None else float(count)
    return _with_recipe(term, Total(term, weight))


def mean_over(mean: Tensor, count: Tensor | float) -> Tensor:
    """Inside `per_shard`, declare that a value is a mean over `count` things, such as boxes. Go on with the result."""
    return _declare(mean, count)


def summed(total: Value) -> Value | Tensor:
    """Inside `per_shard`, declare that a tensor or a number is a sum over the samples. Go on with the result."""
    return _declare(total, None)


def gather_rows(rows: Tensor) -> Tensor:
    """The same values as a replicated tensor, which one rank alone may then read. Gradients flow through it."""
    if _in_per_shard():
        raise NeedsWhole("it calls gather_rows")
    if batch_state.current is None and torch.compiler.is_compiling():
        return rows  # nothing is sharded, and the call below would break the graph
    return lifetime.to_replicated(rows)
