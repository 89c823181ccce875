"""Reductions that also work along the shard dimension, as `sum` and `amax`.

There each shard reduces its own rows, and a collective combines the shards' small results into a replicated tensor.
Along other dimensions nothing is communicated, as in along_dims.py.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from lockstep.sharding.communication import transport
from lockstep.sharding.communication.collectives import all_gather, all_reduce
from lockstep.sharding.communication.transport import GatherSpec
from lockstep.sharding.dispatch import by_rule
from lockstep.sharding.plans import Plan, Rewrite, ShardedSpec, TensorSpec
from lockstep.sharding.rules.along_dims import along_other_dims
from lockstep.sharding.rules.pointwise import pointwise
from lockstep.sharding.rules.table import Dims, TensorFunction, dims_of, rewrite, rule
from lockstep.sharding.tensor import Sharded, from_local

Reduce = Callable[[Tensor, list[int], bool], Tensor]  # takes a tensor, `dims` and `keepdim`


def _reduced_dims(x: TensorSpec | Tensor, dim: Dims) -> list[int] | None:
    """As `dims_of`, but a reduction that names no dimension takes all."""
    if dim is None or dim in ((), []):
        return list(range(x.ndim))
    return dims_of(x, dim)


@rule("sum", is_mean=False)
@rule("mean", is_mean=True)
def sum_or_mean(
    func: TensorFunction,
    input: TensorSpec,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    axis: Dims = None,
    is_mean: bool,
) -> Plan:
    if axis is not None:  # NumPy's name
        dim = axis
    dims = _reduced_dims(input, dim)
    if not isinstance(input, ShardedSpec) or not dims:
        return None
    if input.shard_dim not in dims:
        return along_other_dims(func, input, dims, keepdim)

    def over_shards(x: Sharded, *_: object, **__: object) -> Tensor:
        result_dtype = func(x.local_shards[0].new_empty(0), dtype=dtype).dtype  # autocast has a say in it
        # A narrow dtype could overflow or round in the shards' terms, where torch's own kernel would not.
        least = torch.float32 if result_dtype.is_floating_point else torch.int64
        wide_dtype = torch.promote_types(result_dtype, least)
        shards: list[Tensor] = x.local_shards
        if dtype is not None:
            shards = [shard.to(dtype) for shard in shards]
        result = all_reduce(x.partition.mesh, [shard.sum(dims, keepdim, dtype=wide_dtype) for shard in shards])
        if is_mean:
            result = result / math.prod(x.shape[d] for d in dims)
        return result.to(result_dtype)

    return Rewrite(over_shards)


@rule("amax amin", ties_share_gradient=True)
@rule("any all logsumexp special_logsumexp", ties_share_gradient=False)
def two_stage_reduction(
    func: TensorFunction, input: TensorSpec, dim: Dims = None, keepdim: bool = False, *, ties_share_gradient: bool
) -> Plan:
    """For a reduction that can be applied to its own results: the maximum is the maximum of the shards' maxima."""
    dims = _reduced_dims(input, dim)
    if not isinstance(input, ShardedSpec) or not dims:
        return None
    if dim in ((), []) or input.shape.numel() == 0:  # these functions differ in what they make of that
        return None
    if input.shard_dim not in dims:
        return along_other_dims(func, input, dims, keepdim)

    def over_shards(input: Sharded, dim: Dims = None, keepdim: bool = False) -> Tensor:
        if ties_share_gradient and input.requires_grad and torch.is_grad_enabled():
            return NotImplemented  # equal maxima would have to be counted over all shards
        return _in_two_stages(func, input, dim, keepdim)

    return Rewrite(over_shards)


def _in_two_stages(reduce: Reduce, x: Sharded, dim: Dims, keepdim: bool) -> Tensor:
    """Reduce each shard to one row, gather those rows, and reduce them. Returns NotImplemented if `x` is empty."""
    dims = _reduced_dims(x, dim)
    if not dims or x.numel() == 0:
        return NotImplemented
    other_dims = [d for d in dims if d != x.shard_dim]
    shards = []
    for shard in x.local_shards:
        if shard.shape[x.shard_dim] > 0:
            shards.append(reduce(shard, dims, True))
        else:
            # A shard without rows gives a result without rows. The extra dimension keeps the list of dimensions from
            # being empty, which would mean all.
            shards.append(reduce(shard.unsqueeze(-1), [*other_dims, -1], True).squeeze(-1))
    partition = x.partition.mesh.partition(tuple(min(extent, 1) for extent in x.partition.extents))
    rows = all_gather(from_local(shards, x.shard_dim, partition, range(x.ndim)))
    return reduce(rows, dims, keepdim)


@rule("max", without_dim=torch.amax)
@rule("min", without_dim=torch.amin)
def max_or_min(
    func: TensorFunction,
    input: TensorSpec,
    dim: TensorSpec | int | None = None,
    keepdim: bool = False,
    *,
    without_dim: TensorFunction,
) -> Plan:
    """These are three functions in one: `max(x, y)`, `max(x)` and `max(x, dim)`."""
    if isinstance(dim, TensorSpec):
        return pointwise(func, input, dim)
    if dim is None:
        return Rewrite(partial(by_rule, without_dim))
    return along_other_dims(func, input, dim, keepdim)


@rule("linalg_vector_norm")
def vector_norm(
    func: TensorFunction,
    x: TensorSpec,
    ord: object = 2,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Plan:
    plan = along_other_dims(func, x, dim, keepdim)
    if plan is not None or not isinstance(x, ShardedSpec):
        return plan
    # For these orders, the norm of the shards' norms has the whole's value and gradient.
    if not isinstance(ord, int | float) or not 1 <= ord < math.inf:
        return None

    def norm(tensor: Tensor, dims: list[int], keepdim: bool) -> Tensor:
        return func(tensor, ord, dims, keepdim)

    def over_shards(x: Sharded, *_: object, **__: object) -> Tensor:
        if dtype is not None:
            x = by_rule(Tensor.to, x, dtype)
        return _in_two_stages(norm, x, dim, keepdim)

    return Rewrite(over_shards)


@rewrite("linalg_norm")
def linalg_norm(
    _: TensorFunction, input: Tensor, ord: object = None, dim: Dims = None, keepdim: bool = False
) -> Tensor:
    """Along one dimension it is a vector norm. Otherwise it may be a matrix norm."""
    if type(dim) is not int or isinstance(ord, str):
        return NotImplemented
    if ord is None:
        ord = 2
    return torch.linalg.vector_norm(input, ord, dim, keepdim)


@rule("var", is_std=False, with_mean=False)
@rule("std", is_std=True, with_mean=False)
@rule("var_mean", is_std=False, with_mean=True)
@rule("std_mean", is_std=True, with_mean=True)
def var_or_std(
    func: TensorFunction,
    input: TensorSpec,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    is_std: bool,
    with_mean: bool,
) -> Plan:
    dims = _reduced_dims(input, dim)
    if not isinstance(input, ShardedSpec) or not dims or not input.dtype.is_floating_point:
        return None
    if input.shard_dim not in dims:
        if input.partition.min_extent == 0:
            return None
        return along_other_dims(func, input, dims, keepdim)

    if correction is None:
        correction = 0 if unbiased is False else 1
    degrees_of_freedom = math.prod(input.shape[d] for d in dims) - correction
    is_half = input.dtype.itemsize < 4  # the steps below would each round, where torch's kernel rounds once
    if degrees_of_freedom <= 0 or is_half:
        return None

    def over_shards(x: Sharded, *_: object, **__: object) -> Tensor | tuple[Tensor, Tensor]:
        mean = x.mean(dims, True)
        if is_std:  # as a norm, whose gradient at zero is zero like torch's
            result = torch.linalg.vector_norm(x - mean, 2, dims, keepdim) / math.sqrt(degrees_of_freedom)
        else:
            result = (x - mean).square().sum(dims, keepdim) / degrees_of_freedom
        if with_mean:
            return result, mean.view(result.shape)
        return result

    return Rewrite(over_shards)


@rewrite("bincount")
def bincount(func: TensorFunction, input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """Sum the shards' counts, padded to the length of the longest."""
    if not isinstance(input, Sharded) or weights is not None or input.ndim != 1:
        return NotImplemented
    mesh = input.partition.mesh
    counts = [func(shard, minlength=minlength) for shard in input.local_shards]
    lengths = transport.all_gather_numbers(mesh, [[len(each)] for each in counts], input.device)
    [longest] = max(lengths)
    return all_reduce(mesh, [functional.pad(each, (0, longest - len(each))) for each in counts])


@rewrite("", torch.unique, Tensor.unique)
def unique(
    _: TensorFunction,
    input: Sharded,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Tensor:
    """Gather only each shard's unique values."""
    if return_inverse or return_counts or dim is not None or input.is_floating_point():
        return NotImplemented
    mesh = input.partition.mesh
    local_values = [shard.unique() for shard in input.local_shards]
    lengths = transport.all_gather_numbers(mesh, [[len(each)] for each in local_values], input.device)
    partition = mesh.partition(tuple(length for [length] in lengths))
    [values] = transport.all_gather([GatherSpec(local_values, 0, partition)])
    return values.unique()
