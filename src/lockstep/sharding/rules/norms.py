"""BatchNorm over the whole batch, with one collective forward and one backward."""

from typing import Any

import torch
from torch import Tensor

from lockstep.sharding import collectives, transport
from lockstep.sharding.lines import user_line
from lockstep.sharding.mesh import Partition
from lockstep.sharding.rules.table import on_local_shards, rule
from lockstep.sharding.tensor import LocalShards, Sharded, from_local
from lockstep.sharding.transport import GatherSpec


@rule("instance_norm")
def instance_norm(func: Any, input: Any, weight: Any, bias: Any, mean: Any, var: Any, own: bool, *rest: Any) -> Any:
    """Running statistics are means over the batch, so updating them runs whole."""
    if type(input) is not Sharded or input.shard_dim != 0 or (own and mean is not None) or not input.partition.fewest:
        return NotImplemented
    copies = [None if each is None else each.clone() for each in (mean, var)]
    return on_local_shards(func, input, weight, bias, *copies, own, *rest)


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
    if type(x) is not Sharded or x.shard_dim == 1 or any(type(each) is Sharded for each in (weight, bias, mean, var)):
        return NotImplemented
    if not training:
        return (
            on_local_shards(func, x, weight, bias, mean, var, False, momentum, eps, cudnn)
            if x.partition.fewest
            else _plain(x, weight, bias, mean, var, eps)
        )
    mesh = x.partition.mesh
    if x.partition.fewest > 1 and not mesh.batch.model.per_shard_norms.isdisjoint((id(weight), id(mean))):
        # As under torch's DistributedDataParallel, the first shard's running statistics count.
        own = [
            None if e is None else LocalShards([e, *(e.to(home, copy=True) for home in mesh.devices[1:])])
            for e in (mean, var)
        ]
        torch.autograd.graph.increment_version(
            [each for each in (mean, var) if each is not None and not each.is_inference()]
        )
        return on_local_shards(
            func,
            x,
            weight,
            bias,
            *[None if e is None else LocalShards(t.data for t in e) for e in own],
            True,
            momentum,
            eps,
            cudnn,
        )
    mesh.batch.model.agreed.update((id(weight), id(bias)))
    return from_local(
        list(_BatchNorm.apply((x.shard_dim, x.partition, mean, var, momentum, eps), weight, bias, *x.local_shards)),
        x.shard_dim,
        x.partition,
    )


def _plain(x: Tensor, weight: Any, bias: Any, mean: Tensor, var: Tensor, eps: float) -> Tensor:
    """For shards without rows, on which torch's kernel leaves the weights out of the graph."""
    shape = (-1, *[1] * (x.ndim - 2))
    scale = (var + eps).rsqrt() * (1 if weight is None else weight)
    return ((x - mean.view(shape)) * scale.view(shape) + (0 if bias is None else bias.view(shape))).to(x.dtype)


def _normalized(shard: Tensor, weight: Any, bias: Any, mean: Any, var: Any, eps: float) -> Tensor:
    """With given statistics. That is one fused kernel, on any device."""
    weight, bias, mean, var = (None if e is None else e.to(shard.device, mean.dtype) for e in (weight, bias, mean, var))
    return (
        torch.native_batch_norm(shard, weight, bias, mean, var, False, 0.0, eps)[0] if shard.numel() else shard.clone()
    )


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: tuple, weight: Any, bias: Any, *shards: Tensor) -> tuple:
        shard_dim, partition, running_mean, running_var, momentum, eps = settings
        mesh, first = partition.mesh, shards[0]
        wide, channels = torch.promote_types(first.dtype, torch.float32), first.shape[1]
        own = [
            torch.stack(torch.batch_norm_update_stats(shard.to(wide), None, None, 0.0))[None]
            if shard.numel()
            else shard.new_zeros((1, 2, channels), dtype=wide)
            for shard in shards
        ]
        ctx.line = user_line() if mesh.peers else ""
        mesh.sync.check_in_sync(line=ctx.line)
        means, variances = transport.all_gather([GatherSpec(own, 0, mesh.even(mesh.shard_count))])[0].unbind(1)
        shares = _shares(partition, means)
        mean = (shares * means).sum(0)
        var = (shares * (variances + (means - mean).square())).sum(0)
        count = partition.length * first.shape[:shard_dim].numel() * first.shape[shard_dim + 1 :].numel() // channels
        if running_mean is not None:  # through `data`, since torch's own kernel leaves their versions alone too
            running_mean.data.lerp_(mean.to(running_mean.dtype), momentum)
            running_var.data.lerp_((var * (count / (count - 1))).to(running_var.dtype), momentum)
        ctx.save_for_backward(weight, mean, var, *shards)
        ctx.settings = (shard_dim, partition, count, eps)
        ctx.op_hash = mesh.sync.note_backward_collective()
        return tuple(_normalized(shard, weight, bias, mean, var, eps) for shard in shards)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple:
        (weight, mean, var, *shards), (shard_dim, partition, count, eps) = ctx.saved_tensors, ctx.settings
        partition.mesh.sync.begin_op(ctx.op_hash)
        if torch.is_grad_enabled():
            results = _differentiable_backward(shards, gradients, weight, shard_dim, partition, eps)
        else:
            terms = [_sums(*each, mean, var, eps) for each in zip(gradients, shards, strict=True)]
            for_weight, for_bias = transport.all_reduce(partition.mesh, terms, ctx.line)
            scale = (var + eps).rsqrt() * (1 if weight is None else weight)
            slope, shift = -scale * for_weight / count, -scale * for_bias / count
            scale = scale.view(-1, *[1] * (shards[0].ndim - 2))
            results = [for_weight, for_bias]
            for shard, gradient in zip(shards, gradients, strict=True):
                results.append(
                    _normalized(shard, slope, shift, mean, var, eps).addcmul_(gradient, scale.to(shard.device))
                )
        return None, *[each if needed else None for each, needed in zip(results, ctx.needs_input_grad[1:], strict=True)]


def _shares(partition: Partition, like: Tensor) -> Tensor:
    """Each shard's share of the rows. It is kept, since a copy to a GPU makes the host wait."""
    cached = vars(partition).setdefault("shares", {})
    if (key := (like.device, like.dtype)) not in cached:
        cached[key] = like.new_tensor(partition.extents)[:, None] / partition.length
    return cached[key]


def _sums(gradient: Tensor, shard: Tensor, mean: Tensor, var: Tensor, eps: float) -> Tensor:
    """This shard's terms of the gradients of the weight and the bias."""
    mean, var = mean.to(shard.device), var.to(shard.device)
    if not shard.numel():
        return mean.new_zeros(2, len(mean))
    arguments = (torch.ones_like(mean), None, None, mean, (var + eps).rsqrt(), True, eps, [False, True, True])
    return torch.stack(torch.ops.aten.native_batch_norm_backward.default(gradient, shard, *arguments)[1:])


def _differentiable_backward(
    shards: list, gradients: tuple, weight: Any, shard_dim: int, partition: Partition, eps: float
) -> list:
    """For a gradient of a gradient, as in a gradient penalty."""
    order = range(shards[0].ndim)
    x, gradient = (
        from_local(shards, shard_dim, partition, order),
        from_local(list(gradients), shard_dim, partition, order),
    )
    dims = [0, *range(2, x.ndim)]
    centred = x - x.mean(dims, True)
    scale = (centred.square().mean(dims, True) + eps).rsqrt()
    normalized = centred * scale
    for_weight, for_bias = (gradient * normalized).sum(dims, True), gradient.sum(dims, True)
    scale = scale if weight is None else scale * weight.view(scale.shape)
    for_x = (gradient - (for_bias + normalized * for_weight) * (x.shape[1] / x.numel())) * scale
    return [for_weight.flatten(), for_bias.flatten(), *collectives.local_shards_of(for_x, shard_dim, partition)]
