"""Functions that draw random numbers, as `dropout` and `randn_like`.

Each shard gets its rows of the draw that one device would make, and the generator ends where it would there. On a GPU
a shard can often draw its own rows alone: see Note [A shard's own draws]. Otherwise every rank draws the whole, and
keeps its rows.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from lockstep.sharding import strides
from lockstep.sharding.communication.collectives import scatter
from lockstep.sharding.draws import own_draws
from lockstep.sharding.plans import Plan, Rewrite, ShardedSpec, TensorSpec
from lockstep.sharding.rules.table import TensorFunction, first_sharded, rewrite, rule, unchanged
from lockstep.sharding.tensor import Context, Sharded, from_local

# Drawing the whole


def _empty_whole(x: Sharded) -> Tensor:
    """An uninitialised tensor that lies in memory as the whole of `x` would. That decides which number goes where."""
    whole_strides = x.strides or strides.dense(x.shape, range(x.ndim))
    offset = 0 if x.is_cpu else _misalignment(x)
    size = 0
    if x.numel() > 0:
        size = offset + strides.extent(x.shape, whole_strides)
    return torch.empty(size, dtype=x.dtype, device=x.device).as_strided(x.shape, whole_strides, offset)


def _misalignment(x: Sharded) -> int:
    """How many elements past an aligned address the whole would start.

    A GPU's dropout takes several elements at once only if they are aligned, and draws another mask if they are not.
    """
    if x.source is None:
        return 0
    return int(_as_meta(x).storage_offset()) % (own_draws.VECTOR_BYTES // x.itemsize)


def _as_meta(x: Sharded) -> Tensor:
    """The whole as a meta tensor, made by the same chain of views, so that it has the same offset."""
    if x.source is not None:
        return x.source.replay(_as_meta(x.source.base))
    whole_strides = x.strides or strides.dense(x.shape, range(x.ndim))
    return torch.empty_strided(x.shape, whole_strides, device="meta")


def _split_like(x: Sharded, drawn: Tensor, dtype: torch.dtype | None = None) -> Sharded:
    """A whole draw, split as `x` is. The shards are copies, so that the backward pass does not hold on to the whole."""
    if dtype is None:
        dtype = drawn.dtype
    shards = [shard.to(dtype, copy=True) for shard in scatter(drawn, x.shard_dim, x.partition)]
    return from_local(shards, x.shard_dim, x.partition, strides.order_of(drawn.stride()))


# Dropout


@rule("dropout", in_place=False, by_channel=False)
@rule("dropout_", in_place=True, by_channel=False)
@rule("feature_dropout", in_place=False, by_channel=True)
@rule("feature_dropout_", in_place=True, by_channel=True)
def dropout(
    func: TensorFunction, input: ShardedSpec, p: float, train: bool, *, in_place: bool, by_channel: bool
) -> Plan:
    """Takes the path that torch would take, since each uses the generator in its own way."""
    if not train or p == 0:
        return Rewrite(unchanged)
    has_fused_kernel = not in_place and not by_channel and input.device.type == "cuda"
    if has_fused_kernel and 0 < p < 1 and input.shape.numel() > 0:
        return Rewrite(lambda input, p, train: fused_dropout(torch.native_dropout, input, p, train)[0])

    def by_mask(input: Sharded, p: float, train: bool) -> Tensor:
        if by_channel:  # one number for each channel of each sample, which is small enough to draw whole
            shape = input.shape[:2] + (1,) * (input.ndim - 2)
            mask = func(input.new_ones(shape), p, train)
        elif not 0 < p < 1:  # torch gives zeros, or its error
            mask = func(input.new_ones(input.shape), p, train)
        elif input.is_cpu:
            # torch's own steps, of which only the draw is on the whole. It draws these flags as int32 in any case.
            keeps = torch.empty_like(_empty_whole(input), dtype=torch.int32).bernoulli_(1 - p)
            mask = _split_like(input, keeps, input.dtype).div_(1 - p)
        else:
            mask = torch.empty_like(input).bernoulli_(1 - p).div_(1 - p)
        if in_place:
            return input.mul_(mask)
        return input * mask

    return Rewrite(by_mask)


@rewrite("native_dropout")
def fused_dropout(
    func: Callable[..., tuple[Tensor, Tensor]], input: Sharded, p: float, train: bool | None
) -> tuple[Tensor, Tensor]:
    """A GPU's dropout. Returns the result, and the mask of the elements that are kept."""
    if not (input.is_cuda and train and 0 < p < 1 and input.numel() > 0):
        return NotImplemented
    input.partition.mesh.sync.check_unsealed()

    def draw_mask(blank: Tensor) -> Tensor:
        return func(blank, p, train)[1]

    keeps = None
    if _misalignment(input) == 0:
        keeps = own_draws.draw("native_dropout", draw_mask, input, input.dtype)
    if keeps is None:
        keeps = _split_like(input, draw_mask(_empty_whole(input)))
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
    def backward(ctx: Context, gradient: Tensor) -> tuple[Tensor, None, None]:
        [mask] = ctx.saved_tensors
        return _Masked.apply(gradient, mask, ctx.scale), None, None


# Filling a tensor


@rewrite("rand_like", kernel="uniform_")
@rewrite("randn_like", kernel="normal_")
@rewrite("randint_like", kernel=None)
def draw_like(
    func: TensorFunction,
    input: Tensor,
    *args: object,
    kernel: str | None,
    requires_grad: bool = False,
    **kwargs: object,
) -> Tensor:
    """`kernel` is the method that draws the same numbers in place, with which a shard can draw its own rows."""
    if not isinstance(input, Sharded) or any(type(each) is Sharded for each in (*args, *kwargs.values())):
        return NotImplemented
    drawn = None
    if kernel is not None and kwargs.keys() <= {"dtype", "device"}:
        example = func(input.local_shards[0].new_empty(0), **kwargs)  # shows the result's dtype and device
        if example.device == input.device:
            drawn = own_draws.draw(kernel, getattr(Tensor, kernel), input, example.dtype)
    if drawn is None:
        drawn = _split_like(input, func(_empty_whole(input), *args, **kwargs))
    return drawn.requires_grad_(requires_grad)


@rule("normal_ uniform_ bernoulli_ random_ exponential_ log_normal_ cauchy_ geometric_")
def draw_in_place(func: TensorFunction, input: TensorSpec, *args: object, **kwargs: object) -> Plan:
    if not isinstance(input, ShardedSpec) or first_sharded(*args, *kwargs.values()) is not None:
        return None
    return Rewrite(partial(_draw_in_place, func))


def _draw_in_place(func: TensorFunction, input: Sharded, *args: object, **kwargs: object) -> Tensor:
    def fill(blank: Tensor) -> Tensor:
        return func(blank, *args, **kwargs)

    drawn: Tensor | None = None
    # A shard cannot draw its own rows with another generator, or with a tensor of probabilities.
    if all(each is None or isinstance(each, int | float) for each in (*args, *kwargs.values())):
        drawn = own_draws.draw(func.__name__, fill, input, input.dtype)
    if drawn is None:
        drawn = fill(_empty_whole(input))
    return input.copy_(drawn)
