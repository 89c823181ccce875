"""Random numbers. Each shard gets its rows of the draw that one device would make. See Note [A shard's own draws]."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from lockstep.sharding import strides
from lockstep.sharding.communication.collectives import scatter
from lockstep.sharding.draws import own_draws
from lockstep.sharding.plans import Plan, Rewrite, ShardedSpec, TensorSpec
from lockstep.sharding.rules.table import first_sharded, rewrite, rule, unchanged
from lockstep.sharding.tensor import Context, Sharded, from_local

_KERNELS = {"rand_like": "uniform_", "randn_like": "normal_"}


def _blank(x: Sharded, make: Callable = torch.empty) -> Tensor:
    """A replicated tensor that lies in memory as `x` would, since that decides which number goes where."""
    steps = x.strides or strides.dense(x.shape, range(x.ndim))
    start = 0 if x.is_cpu else _misalignment(x)
    size = start + strides.extent(x.shape, steps) if x.numel() else 0
    return make(size, dtype=x.dtype, device=x.device).as_strided(x.shape, steps, start)


def _misalignment(x: Sharded) -> int:
    """In elements. A GPU's dropout takes several at once only if they start at a round address."""
    if x.source is None:
        return 0
    return int(_as_meta(x).storage_offset()) % (own_draws.VECTOR_BYTES // x.itemsize)


def _as_meta(x: Sharded) -> Tensor:
    if x.source is not None:
        return x.source.replay(_as_meta(x.source.base))
    return torch.empty_strided(x.shape, x.strides or strides.dense(x.shape, range(x.ndim)), device="meta")


def _own_rows(drawn: Tensor, x: Sharded, dtype: torch.dtype | None = None) -> Sharded:
    """Of a whole draw. They are copies, so that the backward pass does not hold on to all of it."""
    shards = [shard.to(dtype or drawn.dtype, copy=True) for shard in scatter(drawn, x.shard_dim, x.partition)]
    return from_local(shards, x.shard_dim, x.partition, strides.order_of(drawn.stride()))


@rule("dropout dropout_ feature_dropout feature_dropout_")
def dropout(func: Callable, input: ShardedSpec, p: float, train: bool) -> Plan:
    if not train or p == 0:
        return Rewrite(unchanged)
    if func.__name__ == "dropout" and input.device.type == "cuda" and 0 < p < 1 and input.shape.numel():
        return Rewrite(lambda input, p, train: fused_dropout(torch.native_dropout, input, p, train)[0])
    return Rewrite(partial(_dropout_by_mask, func))


def _dropout_by_mask(func: Callable, input: Sharded, p: float, train: bool) -> Tensor:
    if func.__name__.startswith("dropout") and input.is_cpu and 0 < p < 1:
        # torch's own steps, less those on the whole. It draws these flags as int32 in any case.
        keeps = torch.empty_like(_blank(input), dtype=torch.int32).bernoulli_(1 - p)
        mask = _own_rows(keeps, input, input.dtype).div_(1 - p)
    elif func.__name__.startswith("dropout") and 0 < p < 1:
        mask = torch.empty_like(input).bernoulli_(1 - p).div_(1 - p)
    else:  # one number for each channel of each sample
        channels = input.shape[:2] + (1,) * (input.ndim - 2) if func.__name__.startswith("feature") else input.shape
        mask = func(input.new_ones(channels), p, train)
    return input.mul_(mask) if func.__name__.endswith("_") else input * mask


@rewrite("native_dropout")
def fused_dropout(func: Callable, input: Sharded, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if not (input.is_cuda and train and 0 < p < 1 and input.numel()):
        return NotImplemented
    input.partition.mesh.sync.check_unsealed()

    def fill(blank: Tensor) -> Tensor:
        return func(blank, p, train)[1]

    keeps = None if _misalignment(input) else own_draws.draw("native_dropout", fill, input, input.dtype)
    if keeps is None:
        keeps = _own_rows(fill(_blank(input)), input)
    pairs = zip(input.local_shards, keeps.local_shards, strict=True)
    shards = [_Masked.apply(shard, mask, 1 / (1 - p)) for shard, mask in pairs]
    order = strides.order_of(keeps.stride())
    return from_local(shards, input.shard_dim, input.partition, order), keeps


class _Masked(torch.autograd.Function):
    """`x * mask * scale` in one kernel. Like a GPU's dropout, it does not round the scale to half precision."""

    @staticmethod
    def forward(ctx: Context, x: Tensor, mask: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(mask)
        ctx.scale = scale
        return torch.ops.aten.native_dropout_backward.default(x, mask, scale)

    @staticmethod
    def backward(ctx: Context, gradient: Tensor) -> tuple:
        return _Masked.apply(gradient, *ctx.saved_tensors, ctx.scale), None, None


@rewrite("rand_like randn_like randint_like")
def draw_like(func: Callable, input: Tensor, *args: object, requires_grad: bool = False, **kwargs: object) -> Tensor:
    if not isinstance(input, Sharded) or any(type(each) is Sharded for each in (*args, *kwargs.values())):
        return NotImplemented
    drawn = None
    if func.__name__ in _KERNELS and kwargs.keys() <= {"dtype", "device"}:
        like = func(input.local_shards[0].new_empty(0), **kwargs)
        kernel = _KERNELS[func.__name__]
        if like.device == input.device:
            drawn = own_draws.draw(kernel, getattr(Tensor, kernel), input, like.dtype)
    if drawn is None:
        drawn = _own_rows(func(_blank(input), *args, **kwargs), input)
    return drawn.requires_grad_(requires_grad)


@rule("normal_ uniform_ bernoulli_ random_ exponential_ log_normal_ cauchy_ geometric_")
def draw_in_place(func: Callable, input: TensorSpec, *args: object, **kwargs: object) -> Plan:
    if not isinstance(input, ShardedSpec) or first_sharded(*args, *kwargs.values()) is not None:
        return None
    return Rewrite(partial(_draw_in_place, func))


def _draw_in_place(func: Callable, input: Sharded, *args: object, **kwargs: object) -> Tensor:
    def fill(blank: Tensor) -> Tensor:
        return func(blank, *args, **kwargs)

    is_plain = all(each is None or isinstance(each, int | float) for each in (*args, *kwargs.values()))  # no generator
    drawn = own_draws.draw(func.__name__, fill, input, input.dtype) if is_plain else None
    return input.copy_(fill(_blank(input)) if drawn is None else drawn)
