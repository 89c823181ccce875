"""BatchNorm's passes in training, on the local shards, with one collective in each.

There are two sets: the fused kernels of torch's SyncBatchNorm, and portable ones that every device has. In both, the
forward pass returns the whole batch's statistics and each shard's result. The backward pass returns the gradients of
the weight, of the bias and of each shard. `line` is the user's line, for the error if the ranks are out of step.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep.sharding.communication import transport
from lockstep.sharding.mesh import Partition

aten = torch.ops.aten


class Settings(NamedTuple):
    """The arguments of one call that need no gradient."""

    shard_dim: int
    partition: Partition
    count_per_row: int  # how many values of one channel a row has
    running_mean: Tensor | None
    running_var: Tensor | None
    momentum: float
    eps: float
    is_fused: bool

    @property
    def count_per_channel(self) -> int:
        """How many values of one channel the whole batch has."""
        return self.count_per_row * self.partition.length


def _rows_per_shard(partition: Partition) -> Tensor:
    return torch.tensor(partition.extents, dtype=torch.int32, device="cpu")


def _on_device_of(shard: Tensor, *tensors: Tensor | None) -> list[Tensor | None]:
    return [None if each is None else each.to(shard.device) for each in tensors]


# The kernels of SyncBatchNorm


def fused_forward(
    settings: Settings, weight: Tensor | None, bias: Tensor | None, shards: Sequence[Tensor], line: str
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Returns the mean, the inverse of the standard deviation, and the results."""
    partition = settings.partition
    shards = [_dense(shard) for shard in shards]
    local_statistics = [torch.cat(torch.batch_norm_stats(shard, settings.eps)) for shard in shards]
    means, inverse_stds = transport.all_gather_terms(partition.mesh, local_statistics, line).chunk(2, 1)
    counts = partition.table(_rows_per_shard, means.device) * means.new_full((), settings.count_per_row)
    mean, inverse_std = torch.batch_norm_gather_stats_with_counts(
        means,  # in place of the input, of which the kernel takes only the dtype
        means,
        inverse_stds,
        settings.running_mean,
        settings.running_var,
        settings.momentum,
        settings.eps,
        counts,
    )
    results = []
    for shard in shards:
        arguments = _on_device_of(shard, weight, bias, mean, inverse_std)
        results.append(aten.batch_norm_elemt.default(shard, *arguments, settings.eps))
    return mean, inverse_std, results


def fused_backward(
    settings: Settings,
    weight: Tensor | None,
    mean: Tensor,
    inverse_std: Tensor,
    shards: Sequence[Tensor],
    gradients: Sequence[Tensor],
    line: str,
) -> list[Tensor]:
    partition = settings.partition
    arguments_by_shard = []  # both kernels begin with these
    terms = []
    for gradient, shard in zip(gradients, shards, strict=True):
        arguments = (_dense(gradient), _dense(shard), *_on_device_of(shard, mean, inverse_std, weight))
        arguments_by_shard.append(arguments)
        sums = aten.batch_norm_backward_reduce.default(*arguments, True, False, False)
        terms.append(torch.cat(sums[:2]))
    # In torch's names: the sums of the gradient, and of the gradient times `x - mean`.
    sum_dy, sum_dy_xmu = transport.all_reduce(partition.mesh, terms, line).chunk(2)
    counts = partition.table(_rows_per_shard, mean.device) * settings.count_per_row

    grad_shards = []
    for shard, arguments in zip(shards, arguments_by_shard, strict=True):
        totals = _on_device_of(shard, sum_dy, sum_dy_xmu, counts)
        grad_shards.append(torch.batch_norm_backward_elemt(*arguments, *totals))  # type: ignore[arg-type]
    return [sum_dy_xmu * inverse_std, sum_dy, *grad_shards]


def _dense(x: Tensor) -> Tensor:
    """`x` in a memory format that the fused kernels take."""
    if x.is_contiguous(memory_format=torch.channels_last) or x.is_contiguous(memory_format=torch.channels_last_3d):
        return x
    return x.contiguous()


# Kernels that every device has


def portable_forward(
    settings: Settings, weight: Tensor | None, bias: Tensor | None, shards: Sequence[Tensor], line: str
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Returns the mean, the variance, and the results."""
    partition = settings.partition
    wide_dtype = torch.promote_types(shards[0].dtype, torch.float32)
    local_statistics = []
    for shard in shards:
        if shard.numel() > 0:
            local_statistics.append(torch.stack(torch.batch_norm_update_stats(shard.to(wide_dtype), None, None, 0.0)))
        else:
            local_statistics.append(shard.new_zeros((2, shard.shape[1]), dtype=wide_dtype))
    means, variances = transport.all_gather_terms(partition.mesh, local_statistics, line).unbind(1)

    # The whole's variance is the mean of the shards' variances, plus the variance of their means.
    shares = partition.table(_rows_per_shard, means.device).to(wide_dtype)[:, None] / partition.length
    mean = (shares * means).sum(0)
    var = (shares * (variances + (means - mean).square())).sum(0)

    if settings.running_mean is not None and settings.running_var is not None:
        unbiased_var = var * (settings.count_per_channel / (settings.count_per_channel - 1))
        # Through `data`, since torch's own kernel leaves their versions alone too.
        settings.running_mean.data.lerp_(mean.to(settings.running_mean.dtype), settings.momentum)
        settings.running_var.data.lerp_(unbiased_var.to(settings.running_var.dtype), settings.momentum)
    return mean, var, [_normalized(shard, weight, bias, mean, var, settings.eps) for shard in shards]


def portable_backward(
    settings: Settings,
    weight: Tensor | None,
    mean: Tensor,
    var: Tensor,
    shards: Sequence[Tensor],
    gradients: Sequence[Tensor],
    line: str,
) -> list[Tensor]:
    inverse_std = (var + settings.eps).rsqrt()
    terms = [_local_sums(gradient, shard, mean, inverse_std) for gradient, shard in zip(gradients, shards, strict=True)]
    grad_weight, grad_bias = transport.all_reduce(settings.partition.mesh, terms, line)

    # The input's gradient is `gradient * scale + normalized * slope + shift`. The last two terms come through the
    # statistics, and have the form of a BatchNorm with that weight and bias.
    scale = inverse_std if weight is None else inverse_std * weight
    slope = -scale * grad_weight / settings.count_per_channel
    shift = -scale * grad_bias / settings.count_per_channel
    scale = scale.view(-1, *[1] * (shards[0].ndim - 2))
    results = [grad_weight, grad_bias]
    for shard, gradient in zip(shards, gradients, strict=True):
        through_statistics = _normalized(shard, slope, shift, mean, var, settings.eps)
        results.append(through_statistics.addcmul_(gradient, scale.to(shard.device)))
    return results


def _normalized(
    shard: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, var: Tensor, eps: float
) -> Tensor:
    """BatchNorm with given statistics. That is one kernel, on any device."""
    if shard.numel() == 0:
        return shard.clone()
    if weight is not None:
        weight = weight.to(mean.dtype)
    if bias is not None:
        bias = bias.to(mean.dtype)
    weight, bias, local_mean, local_var = _on_device_of(shard, weight, bias, mean, var)
    return torch.native_batch_norm(shard, weight, bias, local_mean, local_var, False, 0.0, eps)[0]


def _local_sums(gradient: Tensor, shard: Tensor, mean: Tensor, inverse_std: Tensor) -> Tensor:
    """This shard's terms of the gradients of the weight and the bias, as two rows."""
    mean = mean.to(shard.device)
    inverse_std = inverse_std.to(shard.device)
    if shard.numel() == 0:
        return mean.new_zeros(2, len(mean))
    weight = torch.ones_like(mean)
    wanted = [False, True, True]  # of the gradients of the input, the weight and the bias
    _, grad_weight, grad_bias = aten.native_batch_norm_backward.default(
        gradient, shard, weight, None, None, mean, inverse_std, True, 0.0, wanted
    )
    return torch.stack([grad_weight, grad_bias])
