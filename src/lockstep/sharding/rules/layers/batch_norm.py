"""BatchNorm over the whole batch.

In training, the forward pass all-gathers each shard's mean and variance, and the backward pass all-reduces two sums for
each channel. batch_norm_kernels.py has that arithmetic. In eval mode each shard normalises its own rows.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from lockstep.sharding.communication.collectives import for_each_shard, local_shards_of
from lockstep.sharding.lines import user_line
from lockstep.sharding.plans import Plan, Rewrite, ShardedSpec, TensorSpec
from lockstep.sharding.rules.layers import batch_norm_kernels as kernels
from lockstep.sharding.rules.layers.batch_norm_kernels import Settings
from lockstep.sharding.rules.table import TensorFunction, first_sharded, keeping_placement, rule
from lockstep.sharding.tensor import Context, LocalShards, Sharded, from_local


@rule("batch_norm")
def batch_norm(
    func: TensorFunction,
    input: TensorSpec,
    weight: TensorSpec | None,
    bias: TensorSpec | None,
    running_mean: TensorSpec | None,
    running_var: TensorSpec | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
    /,
) -> Plan:
    if not isinstance(input, ShardedSpec) or input.shard_dim == 1:  # dimension 1 has the channels
        return None
    if first_sharded(weight, bias, running_mean, running_var) is not None:
        return None
    if training:
        return Rewrite(partial(_training, func))
    if input.partition.min_extent == 0:
        return Rewrite(_eval_by_formula)
    return keeping_placement(func, input)


def _eval_by_formula(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    var: Tensor,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    """For when a shard has no rows. torch's kernel would leave the weights out of that shard's graph."""
    shape = (-1, *[1] * (x.ndim - 2))  # one value for each channel
    scale = (var + eps).rsqrt() * (1 if weight is None else weight)
    scaled = (x - mean.view(shape)) * scale.view(shape)
    shift = 0 if bias is None else bias.view(shape)
    return (scaled + shift).to(x.dtype)


def _training(
    func: TensorFunction,
    x: Sharded,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    partition = x.partition
    mesh = partition.mesh

    # With `sync_batchnorm=false`, each shard is normalised by its own statistics.
    if partition.min_extent > 1 and not mesh.batch.model.per_shard_norms.isdisjoint((id(weight), id(running_mean))):
        statistics = [_updated_by_first_shard(each, mesh.devices) for each in (running_mean, running_var)]
        options = (True, momentum, eps, cudnn_enabled)
        shards = for_each_shard(mesh, func, x.local_shards, weight, bias, *statistics, *options)
        return from_local(shards, x.shard_dim, partition)

    mesh.sync.check_unsealed()
    mesh.batch.model.agreed.update((id(weight), id(bias)))  # their gradients come out of our own all-reduce

    # The fused kernels are CUDA's alone. They divide by each shard's count, and keep counts in the statistics' dtype.
    wide_dtype = torch.promote_types(x.dtype, torch.float32)
    is_wide = all(each is None or each.dtype == wide_dtype for each in (weight, bias, running_mean, running_var))
    is_fused = all(shard.is_cuda for shard in x.local_shards) and is_wide and partition.min_extent > 0 and eps > 0

    count_per_row = x.shape.numel() // (x.shape[1] * partition.length)
    settings = Settings(x.shard_dim, partition, count_per_row, running_mean, running_var, momentum, eps, is_fused)
    shards = list(_BatchNorm.apply(settings, weight, bias, *x.local_shards))
    return from_local(shards, x.shard_dim, partition)


def _updated_by_first_shard(statistic: Tensor | None, devices: Sequence[torch.device]) -> LocalShards | None:
    """A running statistic for each local shard. As under DistributedDataParallel, all but the first get copies."""
    if statistic is None:
        return None
    if not statistic.is_inference():
        torch.autograd.graph.increment_version(statistic)  # so that drift.py sends it to the other ranks
    copies = [statistic.to(device, copy=True) for device in devices[1:]]
    return LocalShards([statistic.data, *copies])


class _BatchNorm(torch.autograd.Function):
    """Takes and gives the local shards.

    A channel's `dispersion` is the inverse of its standard deviation for the fused kernels, and else its variance.
    """

    @staticmethod
    def forward(
        ctx: Context, settings: Settings, weight: Tensor | None, bias: Tensor | None, *shards: Tensor
    ) -> tuple[Tensor, ...]:
        mesh = settings.partition.mesh
        ctx.line = user_line() if mesh.peers else ""  # for the error if the ranks are not at the same collective
        forward = kernels.fused_forward if settings.is_fused else kernels.portable_forward
        mean, dispersion, results = forward(settings, weight, bias, shards, ctx.line)
        ctx.save_for_backward(weight, mean, dispersion, *shards)
        ctx.settings = settings
        ctx.op_hash = mesh.sync.note_backward_collective()
        return tuple(results)

    @staticmethod
    def backward(ctx: Context, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        weight, mean, dispersion, *shards = ctx.saved_tensors
        settings: Settings = ctx.settings
        settings.partition.mesh.sync.begin_op(ctx.op_hash)
        if torch.is_grad_enabled():
            results = _differentiable_backward(settings, weight, shards, gradients)
        elif settings.is_fused:
            results = kernels.fused_backward(settings, weight, mean, dispersion, shards, gradients, ctx.line)
        else:
            results = kernels.portable_backward(settings, weight, mean, dispersion, shards, gradients, ctx.line)
        are_needed = ctx.needs_input_grad[1:]
        return None, *[result if is_needed else None for result, is_needed in zip(results, are_needed, strict=True)]


def _differentiable_backward(
    settings: Settings, weight: Tensor | None, shards: list[Tensor], gradients: Sequence[Tensor]
) -> list[Tensor]:
    """The gradients of the weight, the bias and each shard, by the formula on sharded tensors.

    Autograd can record that, for a gradient of a gradient, as in a gradient penalty.
    """
    order = range(shards[0].ndim)
    x = from_local(shards, settings.shard_dim, settings.partition, order)
    gradient = from_local(list(gradients), settings.shard_dim, settings.partition, order)
    dims = [0, *range(2, x.ndim)]  # all but the channels
    centred = x - x.mean(dims, True)
    scale = (centred.square().mean(dims, True) + settings.eps).rsqrt()
    normalized = centred * scale
    grad_weight = (gradient * normalized).sum(dims, True)
    grad_bias = gradient.sum(dims, True)
    if weight is not None:
        scale = scale * weight.view(scale.shape)
    grad_x = (gradient - (grad_bias + normalized * grad_weight) / settings.count_per_channel) * scale
    grad_shards = local_shards_of(grad_x, settings.shard_dim, settings.partition)
    return [grad_weight.flatten(), grad_bias.flatten(), *grad_shards]
