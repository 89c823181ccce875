"""Functions that work along some dimensions. Along the shard dimension, the shards' results are combined."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from lockstep.sharding.communication import transport
from lockstep.sharding.communication.collectives import all_gather, all_reduce
from lockstep.sharding.communication.transport import GatherSpec
from lockstep.sharding.dispatch import by_rule
from lockstep.sharding.plans import OnShards, Placement, Plan, Rewrite, ShardedSpec, TensorSpec
from lockstep.sharding.rules.pointwise import pointwise
from lockstep.sharding.rules.table import Dims, dims_of, first_sharded, rewrite, rule
from lockstep.sharding.tensor import Sharded, from_local


def beside_shard_dim(func: Callable, x: object, dim: object, keepdim: object = True) -> Plan:
    """For a function that works along `dim`, and without `keepdim` drops it."""
    if not isinstance(x, ShardedSpec):
        return None
    dims = dims_of(x, dim)
    placement = _placement_beside(x, dims) if dims else None
    if not dims or placement is None:
        return None
    dropped = 0 if keepdim else sum(d < placement.shard_dim for d in dims)
    return OnShards(func, {x: placement}, Placement(placement.shard_dim - dropped, placement.partition))


def _placement_beside(x: ShardedSpec, dims: list[int]) -> Placement | None:
    """A tensor that one shard owns can be split along any dimension. See Note [Rows that one shard owns]."""
    if x.shard_dim not in dims:
        return x.placement
    other = next((dim for dim, size in enumerate(x.shape) if size > 1 and dim not in dims), None)
    if x.partition.owner is None or other is None or not x.shape.numel():
        return None
    return Placement(other, x.partition.mesh.held_by(x.partition.owner, x.shape[other]))


def along(
    names: str, at: int, default: Dims = None, keyword: str = "dim", drops: bool = False, needs_rows: bool = False
) -> None:
    """Declare functions whose argument number `at` names the dimensions that they work along.

    drops: those are not in the result, unless the next argument, `keepdim`, says so.
    needs_rows: torch refuses a shard without rows.
    """

    @rule(names)
    def plan(func: Callable, input: TensorSpec, *args: object, **kwargs: object) -> Plan:
        if kwargs.keys() & {"axis", "keepdims"}:  # NumPy's names
            return None
        if needs_rows and isinstance(input, ShardedSpec) and not input.partition.fewest:
            return None
        dim = args[at - 1] if len(args) >= at else kwargs.get(keyword, default)
        keepdim = args[at] if len(args) > at else kwargs.get("keepdim", False)
        return beside_shard_dim(func, input, dim, keepdim if drops else True)


along("softmax log_softmax special_softmax special_log_softmax _safe_softmax cumsum cumprod logcumsumexp", 1)
along("cummax cummin", 1)
along("argmax argmin prod nansum nanmean median mode count_nonzero", 1, drops=True)
along("sort argsort glu", 1, -1)
along("topk", 2, -1)
along("kthvalue", 2, -1, drops=True)
along("roll", 2, keyword="dims")
along("fft_fft fft_ifft fft_rfft fft_irfft", 2, -1, needs_rows=True)
along("fft_fft2 fft_ifft2 fft_rfft2 fft_irfft2", 2, (-2, -1), needs_rows=True)


@rule("flip")
def flip(func: Callable, input: TensorSpec, dims: Dims) -> Plan:
    return beside_shard_dim(func, input, dims)


@rule("diff")
def diff(
    func: Callable,
    input: TensorSpec,
    n: int = 1,
    dim: int = -1,
    prepend: TensorSpec | None = None,
    append: TensorSpec | None = None,
) -> Plan:
    tensors = [each for each in (input, prepend, append) if each is not None]
    x = first_sharded(*tensors)
    if x is None or not n or dims_of(x, dim) in (None, [x.shard_dim]):
        return None
    if any(each.ndim != x.ndim or each.shape[x.shard_dim] != x.partition.length for each in tensors):
        return None
    return OnShards(func, dict.fromkeys(tensors, x.placement), x.placement)


@rule("cosine_similarity")
def cosine_similarity(func: Callable, x1: TensorSpec, x2: TensorSpec, dim: int = 1, eps: float = 1e-8) -> Plan:
    x = first_sharded(x1, x2)
    plan = beside_shard_dim(func, x, dim, keepdim=False)
    if x is None or not isinstance(plan, OnShards) or x1.shape != x2.shape:
        return None
    return plan._replace(inputs=dict.fromkeys((x1, x2), plan.inputs[x]))


def _all_dims(x: TensorSpec | Tensor, dim: object) -> list[int] | None:
    return list(range(x.ndim)) if dim is None or dim in ((), []) else dims_of(x, dim)


@rule("sum mean")
def total(
    func: Callable,
    input: TensorSpec,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    axis: Dims = None,
) -> Plan:
    dims = _all_dims(input, dim if axis is None else axis)
    if not isinstance(input, ShardedSpec) or not dims:
        return None
    if input.shard_dim not in dims:
        return beside_shard_dim(func, input, dims, keepdim)
    return Rewrite(lambda x, *_, **__: _total_over_shards(func, x, dims, keepdim, dtype))


def _total_over_shards(func: Callable, x: Sharded, dims: list[int], keepdim: bool, dtype: torch.dtype | None) -> Tensor:
    kind = func(x.local_shards[0].new_empty(0), dtype=dtype).dtype  # autocast has a say in it
    wide = torch.promote_types(kind, torch.float32 if kind.is_floating_point else torch.int64)
    shards = x.local_shards if dtype is None else [shard.to(dtype) for shard in x.local_shards]
    result = all_reduce(x.partition.mesh, [shard.sum(dims, keepdim, dtype=wide) for shard in shards])
    if func.__name__ == "mean":
        result = result / math.prod(x.shape[d] for d in dims)
    return result.to(kind)


def _in_two_stages(reduce: Callable[[Tensor, list[int], bool], Tensor], x: Sharded, dim: Dims, keepdim: bool) -> Tensor:
    """For a `reduce(x, dims, keepdim)` that gives the same when it is applied to the results of the shards."""
    dims = _all_dims(x, dim)
    if not dims or not x.numel():
        return NotImplemented
    others = [d for d in dims if d != x.shard_dim]
    shards = []
    for shard in x.local_shards:
        if shard.shape[x.shard_dim]:
            shards.append(reduce(shard, dims, True))
        else:  # a shard without rows gives a result without rows
            shards.append(reduce(shard.unsqueeze(-1), [*others, -1], True).squeeze(-1))
    partition = x.partition.mesh.partition(tuple(min(extent, 1) for extent in x.partition.extents))
    return reduce(all_gather(from_local(shards, x.shard_dim, partition, range(x.ndim))), dims, keepdim)


@rule("amax amin any all logsumexp special_logsumexp")
def extreme(func: Callable, input: TensorSpec, dim: Dims = None, keepdim: bool = False) -> Plan:
    dims = _all_dims(input, dim)
    if not isinstance(input, ShardedSpec) or dim in ((), []) or not dims or not input.shape.numel():
        return None
    if input.shard_dim not in dims:
        return beside_shard_dim(func, input, dims, keepdim)
    return Rewrite(partial(_extreme_over_shards, func))


def _extreme_over_shards(func: Callable, input: Sharded, dim: Dims = None, keepdim: bool = False) -> Tensor:
    if func.__name__ in ("amax", "amin") and input.requires_grad and torch.is_grad_enabled():
        return NotImplemented  # equal maxima share the gradient, and so need to be counted over all shards
    return _in_two_stages(func, input, dim, keepdim)


@rule("max min")
def max_or_min(func: Callable, input: TensorSpec, dim: TensorSpec | int | None = None, keepdim: bool = False) -> Plan:
    if isinstance(dim, TensorSpec):
        return pointwise(func, input, dim)
    if dim is None:
        return Rewrite(partial(by_rule, getattr(torch, f"a{func.__name__}")))
    return beside_shard_dim(func, input, dim, keepdim)


@rule("linalg_vector_norm")
def norm(
    func: Callable,
    x: TensorSpec,
    ord: object = 2,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Plan:
    plan = beside_shard_dim(func, x, dim, keepdim)
    if plan is not None or not isinstance(x, ShardedSpec):
        return plan
    if not isinstance(ord, int | float) or not 1 <= ord < math.inf:
        return None

    def over_shards(x: Sharded, *_: object, **__: object) -> Tensor:
        wide = x if dtype is None else by_rule(Tensor.to, x, dtype)
        return _in_two_stages(lambda shard, dims, keep: func(shard, ord, dims, keep), wide, dim, keepdim)

    return Rewrite(over_shards)


@rewrite("linalg_norm")
def linalg_norm(_: Callable, input: Tensor, ord: object = None, dim: Dims = None, keepdim: bool = False) -> Tensor:
    if type(dim) is not int or isinstance(ord, str):
        return NotImplemented
    return torch.linalg.vector_norm(input, 2 if ord is None else ord, dim, keepdim)


@rule("var std var_mean std_mean")
def spread(
    func: Callable,
    input: TensorSpec,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Plan:
    dims = _all_dims(input, dim)
    if not isinstance(input, ShardedSpec) or not dims or not input.dtype.is_floating_point:
        return None
    if input.shard_dim not in dims:
        return beside_shard_dim(func, input, dims, keepdim) if input.partition.fewest else None
    if correction is None:
        correction = 0 if unbiased is False else 1
    count = math.prod(input.shape[d] for d in dims) - correction
    if count <= 0 or input.dtype.itemsize < 4:
        return None

    def over_shards(x: Sharded, *_: object, **__: object) -> Tensor | tuple[Tensor, Tensor]:
        mean = x.mean(dims, True)
        if func.__name__.startswith("std"):  # as a norm, whose gradient at zero is zero like torch's
            result = torch.linalg.vector_norm(x - mean, 2, dims, keepdim) / math.sqrt(count)
        else:
            result = (x - mean).square().sum(dims, keepdim) / count
        return (result, mean.view(result.shape)) if func.__name__.endswith("_mean") else result

    return Rewrite(over_shards)


@rewrite("bincount")
def bincount(func: Callable, input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    if not isinstance(input, Sharded) or weights is not None or input.ndim != 1:
        return NotImplemented
    mesh = input.partition.mesh
    counts = [func(shard, minlength=minlength) for shard in input.local_shards]
    [length] = max(transport.all_gather_numbers(mesh, [[len(each)] for each in counts], input.device))
    return all_reduce(mesh, [torch.nn.functional.pad(each, (0, length - len(each))) for each in counts])


@rewrite("", torch.unique, Tensor.unique)
def unique(
    _: Callable,
    input: Sharded,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Tensor:
    if return_inverse or return_counts or dim is not None or input.is_floating_point():
        return NotImplemented
    mesh = input.partition.mesh
    own = [shard.unique() for shard in input.local_shards]
    counts = transport.all_gather_numbers(mesh, [[len(each)] for each in own], input.device)
    [values] = transport.all_gather([GatherSpec(own, 0, mesh.partition(tuple(count for [count] in counts)))])
    return values.unique()
