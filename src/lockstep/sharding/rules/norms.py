"""BatchNorm over the whole batch, with one collective forward and one backward."""

from typing import Any

import torch
from torch import Tensor

from lockstep.sharding import moves
from lockstep.sharding.rules.table import on_parts, rule
from lockstep.sharding.tensor import Parts, Sharded, sharded
from lockstep.sharding.world import Cut, user_line


@rule("instance_norm")
def instance_norm(func: Any, input: Any, weight: Any, bias: Any, mean: Any, var: Any, own: bool, *rest: Any) -> Any:
    """Running statistics are means over the batch, so updating them runs whole."""
    if type(input) is not Sharded or input.axis != 0 or (own and mean is not None) or not input.cut.fewest:
        return NotImplemented
    copies = [None if each is None else each.clone() for each in (mean, var)]
    return on_parts(func, input, weight, bias, *copies, own, *rest)


@rule("batch_norm")
def batch_norm(
    func: Any,
    input: Any,
    weight: Any,
    bias: Any,
    mean: Any,
    var: Any,
    training: bool,
    momentum: float,
    eps: float,
    cudnn: bool,
) -> Any:
    x = input
    if type(x) is not Sharded or x.axis == 1 or any(type(each) is Sharded for each in (weight, bias, mean, var)):
        return NotImplemented
    if not training:
        return (
            on_parts(func, x, weight, bias, mean, var, False, momentum, eps, cudnn)
            if x.cut.fewest
            else _plain(x, weight, bias, mean, var, eps)
        )
    world = x.cut.world
    if x.cut.fewest > 1 and not world.per_shard_norms.isdisjoint((id(weight), id(mean))):
        # As under torch's DistributedDataParallel, the first shard's running statistics count.
        own = [
            None if e is None else Parts([e, *(e.to(home, copy=True) for home in world.devices[1:])])
            for e in (mean, var)
        ]
        torch.autograd.graph.increment_version(
            [each for each in (mean, var) if each is not None and not each.is_inference()]
        )
        return on_parts(
            func,
            x,
            weight,
            bias,
            *[None if e is None else Parts(t.data for t in e) for e in own],
            True,
            momentum,
            eps,
            cudnn,
        )
    if world.weights:
        world.weights.agreed.update((id(weight), id(bias)))
    return sharded(
        list(_BatchNorm.apply((x.axis, x.cut, mean, var, momentum, eps), weight, bias, *x.parts)), x.axis, x.cut
    )


def _plain(x: Tensor, weight: Any, bias: Any, mean: Tensor, var: Tensor, eps: float) -> Tensor:
    """For parts without rows, on which torch's kernel leaves the weights out of the graph."""
    shape = (-1, *[1] * (x.ndim - 2))
    scale = (var + eps).rsqrt() * (1 if weight is None else weight)
    return ((x - mean.view(shape)) * scale.view(shape) + (0 if bias is None else bias.view(shape))).to(x.dtype)


def _normalized(part: Tensor, weight: Any, bias: Any, mean: Any, var: Any, eps: float) -> Tensor:
    """With given statistics. That is one fused kernel, on any device."""
    weight, bias, mean, var = (None if e is None else e.to(part.device, mean.dtype) for e in (weight, bias, mean, var))
    return torch.native_batch_norm(part, weight, bias, mean, var, False, 0.0, eps)[0] if part.numel() else part.clone()


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: tuple, weight: Any, bias: Any, *parts: Tensor) -> tuple:
        axis, cut, running_mean, running_var, momentum, eps = settings
        world, first = cut.world, parts[0]
        wide, channels = torch.promote_types(first.dtype, torch.float32), first.shape[1]
        own = [
            torch.stack(torch.batch_norm_update_stats(part.to(wide), None, None, 0.0))[None]
            if part.numel()
            else part.new_zeros((1, 2, channels), dtype=wide)
            for part in parts
        ]
        ctx.line = user_line() if world.peers else ""
        world.meet(line=ctx.line)
        means, variances = moves.collect([(own, 0, world.even(world.shards), None)])[0].unbind(1)
        shares = _shares(cut, means)
        mean = (shares * means).sum(0)
        var = (shares * (variances + (means - mean).square())).sum(0)
        count = cut.length * first.shape[:axis].numel() * first.shape[axis + 1 :].numel() // channels
        if running_mean is not None:  # through `data`, since torch's own kernel leaves their versions alone too
            running_mean.data.lerp_(mean.to(running_mean.dtype), momentum)
            running_var.data.lerp_((var * (count / (count - 1))).to(running_var.dtype), momentum)
        ctx.save_for_backward(weight, mean, var, *parts)
        ctx.settings, ctx.origin = (axis, cut, count, eps), world.origin
        world.trail = hash((world.trail, world.origin))
        return tuple(_normalized(part, weight, bias, mean, var, eps) for part in parts)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple:
        (weight, mean, var, *parts), (axis, cut, count, eps) = ctx.saved_tensors, ctx.settings
        cut.world.origin = ctx.origin
        if torch.is_grad_enabled():
            results = _differentiable_backward(parts, gradients, weight, axis, cut, eps)
        else:
            terms = [_sums(*each, mean, var, eps) for each in zip(gradients, parts, strict=True)]
            for_weight, for_bias = moves.total(cut.world, terms, ctx.line)
            scale = (var + eps).rsqrt() * (1 if weight is None else weight)
            slope, shift = -scale * for_weight / count, -scale * for_bias / count
            scale = scale.view(-1, *[1] * (parts[0].ndim - 2))
            results = [for_weight, for_bias]
            for part, gradient in zip(parts, gradients, strict=True):
                results.append(
                    _normalized(part, slope, shift, mean, var, eps).addcmul_(gradient, scale.to(part.device))
                )
        return None, *[each if needed else None for each, needed in zip(results, ctx.needs_input_grad[1:], strict=True)]


def _shares(cut: Cut, like: Tensor) -> Tensor:
    """Each shard's share of the rows. It is kept, since a copy to a GPU makes the host wait."""
    kept = vars(cut).setdefault("shares", {})
    if (key := (like.device, like.dtype)) not in kept:
        kept[key] = like.new_tensor(cut.extents)[:, None] / cut.length
    return kept[key]


def _sums(gradient: Tensor, part: Tensor, mean: Tensor, var: Tensor, eps: float) -> Tensor:
    """This part's terms of the gradients of the weight and the bias."""
    mean, var = mean.to(part.device), var.to(part.device)
    if not part.numel():
        return mean.new_zeros(2, len(mean))
    arguments = (torch.ones_like(mean), None, None, mean, (var + eps).rsqrt(), True, eps, [False, True, True])
    return torch.stack(torch.ops.aten.native_batch_norm_backward.default(gradient, part, *arguments)[1:])


def _differentiable_backward(parts: list, gradients: tuple, weight: Any, axis: int, cut: Cut, eps: float) -> list:
    """For a gradient of a gradient, as in a gradient penalty."""
    order = range(parts[0].ndim)
    x, gradient = sharded(parts, axis, cut, order), sharded(list(gradients), axis, cut, order)
    dims = [0, *range(2, x.ndim)]
    centred = x - x.mean(dims, True)
    scale = (centred.square().mean(dims, True) + eps).rsqrt()
    normalized = centred * scale
    for_weight, for_bias = (gradient * normalized).sum(dims, True), gradient.sum(dims, True)
    scale = scale if weight is None else scale * weight.view(scale.shape)
    for_x = (gradient - (for_bias + normalized * for_weight) * (x.shape[1] / x.numel())) * scale
    return [for_weight.flatten(), for_bias.flatten(), *moves.parts_of(for_x, axis, cut)]
