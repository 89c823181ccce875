"""BatchNorm over the whole batch, with one collective forward and one backward."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep.sharding.communication import collectives, transport
from lockstep.sharding.communication.collectives import for_each_shard
from lockstep.sharding.lines import user_line
from lockstep.sharding.mesh import Partition
from lockstep.sharding.plans import Plan, Rewrite, ShardedSpec, TensorSpec
from lockstep.sharding.rules.table import first_sharded, keeping_placement, rule
from lockstep.sharding.tensor import Context, LocalShards, Sharded, from_local

aten = torch.ops.aten


@rule("batch_norm")
def batch_norm(
    func: Callable,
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
    if not isinstance(input, ShardedSpec) or input.shard_dim == 1:
        return None
    if first_sharded(weight, bias, running_mean, running_var) is not None:
        return None
    if training:
        return Rewrite(partial(_training, func))
    return keeping_placement(func, input) if input.partition.fewest else Rewrite(_by_formula)


def _by_formula(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    var: Tensor,
    _: bool,
    __: float,
    eps: float,
    *___: bool,
) -> Tensor:
    """In eval mode, for shards without rows, on which torch's kernel leaves the weights out of the graph."""
    shape = (-1, *[1] * (x.ndim - 2))
    scale = (var + eps).rsqrt() * (1 if weight is None else weight)
    return ((x - mean.view(shape)) * scale.view(shape) + (0 if bias is None else bias.view(shape))).to(x.dtype)


class _Settings(NamedTuple):
    shard_dim: int
    partition: Partition
    per_row: int  # values of one channel
    running_mean: Tensor | None
    running_var: Tensor | None
    momentum: float
    eps: float
    is_fused: bool  # it runs on the kernels of torch's SyncBatchNorm

    @property
    def per_channel(self) -> int:
        return self.per_row * self.partition.length


def _training(
    func: Callable,
    x: Sharded,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    _: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    partition = x.partition
    mesh = partition.mesh
    if partition.fewest > 1 and not mesh.batch.model.per_shard_norms.isdisjoint((id(weight), id(running_mean))):
        statistics = [_of_first_shard(each, mesh.devices) for each in (running_mean, running_var)]
        options = (True, momentum, eps, cudnn_enabled)
        shards = for_each_shard(mesh, func, x.local_shards, weight, bias, *statistics, *options)
        return from_local(shards, x.shard_dim, partition)

    mesh.sync.check_unsealed()
    mesh.batch.model.agreed.update((id(weight), id(bias)))
    # Those kernels are CUDA's alone. They divide by each shard's count, and keep counts in the statistics' dtype.
    wide = torch.promote_types(x.dtype, torch.float32)
    is_wide = all(each is None or each.dtype == wide for each in (weight, bias, running_mean, running_var))
    is_fused = all(shard.is_cuda for shard in x.local_shards) and is_wide and partition.fewest > 0 and eps > 0
    per_row = x.shape.numel() // (x.shape[1] * partition.length)
    settings = _Settings(x.shard_dim, partition, per_row, running_mean, running_var, momentum, eps, is_fused)
    return from_local(list(_BatchNorm.apply(settings, weight, bias, *x.local_shards)), x.shard_dim, partition)


def _of_first_shard(statistic: Tensor | None, devices: Sequence[torch.device]) -> LocalShards | None:
    """As under torch's DistributedDataParallel, the first shard's running statistics count. The others get copies."""
    if statistic is None:
        return None
    if not statistic.is_inference():
        torch.autograd.graph.increment_version(statistic)  # so that drift.py shares it
    return LocalShards([statistic.data, *(statistic.to(device, copy=True) for device in devices[1:])])


class _BatchNorm(torch.autograd.Function):
    """The `spread` of a channel is the inverse of its deviation for the fused kernels, and otherwise its variance."""

    @staticmethod
    def forward(
        ctx: Context, settings: _Settings, weight: Tensor | None, bias: Tensor | None, *shards: Tensor
    ) -> tuple:
        mesh = settings.partition.mesh
        ctx.line = user_line() if mesh.peers else ""
        run = _fused_forward if settings.is_fused else _forward
        mean, spread, results = run(settings, weight, bias, shards, ctx.line)
        ctx.save_for_backward(weight, mean, spread, *shards)
        ctx.settings = settings
        ctx.op_hash = mesh.sync.note_backward_collective()
        return tuple(results)

    @staticmethod
    def backward(ctx: Context, *gradients: Tensor) -> tuple:
        weight, mean, spread, *shards = ctx.saved_tensors
        settings: _Settings = ctx.settings
        settings.partition.mesh.sync.begin_op(ctx.op_hash)
        if torch.is_grad_enabled():
            results = _differentiable_backward(settings, weight, shards, gradients)
        else:
            run = _fused_backward if settings.is_fused else _backward
            results = run(settings, weight, mean, spread, shards, gradients, ctx.line)
        return None, *[each if needed else None for each, needed in zip(results, ctx.needs_input_grad[1:], strict=True)]


def _extents(partition: Partition) -> Tensor:
    return torch.tensor(partition.extents, dtype=torch.int32, device="cpu")


def _beside(shard: Tensor, *tensors: Tensor | None) -> list:
    return [None if each is None else each.to(shard.device) for each in tensors]


# By the kernels of SyncBatchNorm


def _fused_forward(
    settings: _Settings, weight: Tensor | None, bias: Tensor | None, shards: Sequence[Tensor], line: str
) -> tuple[Tensor, Tensor, list[Tensor]]:
    shards = [_dense(shard) for shard in shards]
    own = [torch.cat(torch.batch_norm_stats(shard, settings.eps)) for shard in shards]
    means, spreads = transport.all_gather_terms(settings.partition.mesh, own, line).chunk(2, 1)
    counts = settings.partition.table(_extents, means.device) * means.new_full((), settings.per_row)
    running = (settings.running_mean, settings.running_var, settings.momentum)
    # Of its first argument, this kernel takes only the dtype.
    mean, spread = torch.batch_norm_gather_stats_with_counts(means, means, spreads, *running, settings.eps, counts)
    results = [aten.batch_norm_elemt.default(x, *_beside(x, weight, bias, mean, spread), settings.eps) for x in shards]
    return mean, spread, results


def _fused_backward(
    settings: _Settings,
    weight: Tensor | None,
    mean: Tensor,
    spread: Tensor,
    shards: Sequence[Tensor],
    gradients: Sequence[Tensor],
    line: str,
) -> list[Tensor]:
    arguments = [
        (_dense(gradient), _dense(x), *_beside(x, mean, spread, weight))
        for gradient, x in zip(gradients, shards, strict=True)
    ]
    terms = [torch.cat(aten.batch_norm_backward_reduce.default(*own, True, False, False)[:2]) for own in arguments]
    total, product = transport.all_reduce(settings.partition.mesh, terms, line).chunk(2)
    counts = settings.partition.table(_extents, mean.device) * settings.per_row
    for_shards = [torch.batch_norm_backward_elemt(*own, *_beside(own[1], total, product, counts)) for own in arguments]
    return [product * spread, total, *for_shards]


def _dense(x: Tensor) -> Tensor:
    formats = (torch.channels_last, torch.channels_last_3d)
    return x if any(x.is_contiguous(memory_format=each) for each in formats) else x.contiguous()


# By kernels that every device has


def _forward(
    settings: _Settings, weight: Tensor | None, bias: Tensor | None, shards: Sequence[Tensor], line: str
) -> tuple[Tensor, Tensor, list[Tensor]]:
    wide = torch.promote_types(shards[0].dtype, torch.float32)
    own = []
    for shard in shards:
        if shard.numel():
            own.append(torch.stack(torch.batch_norm_update_stats(shard.to(wide), None, None, 0.0)))
        else:
            own.append(shard.new_zeros((2, shard.shape[1]), dtype=wide))
    means, variances = transport.all_gather_terms(settings.partition.mesh, own, line).unbind(1)
    shares = settings.partition.table(_extents, means.device).to(wide)[:, None] / settings.partition.length
    mean = (shares * means).sum(0)
    var = (shares * (variances + (means - mean).square())).sum(0)
    if settings.running_mean is not None and settings.running_var is not None:
        unbiased = var * (settings.per_channel / (settings.per_channel - 1))
        # Through `data`, since torch's own kernel leaves their versions alone too.
        settings.running_mean.data.lerp_(mean.to(settings.running_mean.dtype), settings.momentum)
        settings.running_var.data.lerp_(unbiased.to(settings.running_var.dtype), settings.momentum)
    return mean, var, [_normalized(shard, weight, bias, mean, var, settings.eps) for shard in shards]


def _backward(
    settings: _Settings,
    weight: Tensor | None,
    mean: Tensor,
    var: Tensor,
    shards: Sequence[Tensor],
    gradients: Sequence[Tensor],
    line: str,
) -> list[Tensor]:
    inverse_std = (var + settings.eps).rsqrt()
    terms = [_sums(*each, mean, inverse_std) for each in zip(gradients, shards, strict=True)]
    for_weight, for_bias = transport.all_reduce(settings.partition.mesh, terms, line)
    scale = inverse_std if weight is None else inverse_std * weight
    slope = -scale * for_weight / settings.per_channel
    shift = -scale * for_bias / settings.per_channel
    scale = scale.view(-1, *[1] * (shards[0].ndim - 2))
    results = [for_weight, for_bias]
    for shard, gradient in zip(shards, gradients, strict=True):
        through_statistics = _normalized(shard, slope, shift, mean, var, settings.eps)
        results.append(through_statistics.addcmul_(gradient, scale.to(shard.device)))
    return results


def _normalized(
    shard: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, var: Tensor, eps: float
) -> Tensor:
    """With given statistics. That is one kernel, on any device."""
    if not shard.numel():
        return shard.clone()
    weight, bias = (None if each is None else each.to(mean.dtype) for each in (weight, bias))
    weight, bias, mean, var = _beside(shard, weight, bias, mean, var)
    return torch.native_batch_norm(shard, weight, bias, mean, var, False, 0.0, eps)[0]


def _sums(gradient: Tensor, shard: Tensor, mean: Tensor, inverse_std: Tensor) -> Tensor:
    """This shard's terms of the gradients of the weight and the bias."""
    mean, inverse_std = _beside(shard, mean, inverse_std)
    if not shard.numel():
        return mean.new_zeros(2, len(mean))
    arguments = (torch.ones_like(mean), None, None, mean, inverse_std, True, 0.0, [False, True, True])
    return torch.stack(aten.native_batch_norm_backward.default(gradient, shard, *arguments)[1:])


def _differentiable_backward(
    settings: _Settings, weight: Tensor | None, shards: list[Tensor], gradients: Sequence[Tensor]
) -> list[Tensor]:
    """For a gradient of a gradient, as in a gradient penalty."""
    placement = (settings.shard_dim, settings.partition, range(shards[0].ndim))
    x = from_local(shards, *placement)
    gradient = from_local(list(gradients), *placement)
    dims = [0, *range(2, x.ndim)]
    centred = x - x.mean(dims, True)
    scale = (centred.square().mean(dims, True) + settings.eps).rsqrt()
    normalized = centred * scale
    for_weight = (gradient * normalized).sum(dims, True)
    for_bias = gradient.sum(dims, True)
    if weight is not None:
        scale = scale * weight.view(scale.shape)
    for_x = (gradient - (for_bias + normalized * for_weight) / settings.per_channel) * scale
    for_shards = collectives.local_shards_of(for_x, settings.shard_dim, settings.partition)
    return [for_weight.flatten(), for_bias.flatten(), *for_shards]
