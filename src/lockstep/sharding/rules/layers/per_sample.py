"""Layers that treat each sample alone, as `linear` and `conv2d`.

Each shard runs the layer on its own rows, with all of the weights, and the result is split as the input is. The forward
pass communicates nothing. In the backward pass the weights' gradients are summed over the shards, which needs no code
here: the dispatcher replicates every tensor that a plan does not split.
"""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor
from torch.nn import functional

from lockstep.sharding.calls import TorchFunction
from lockstep.sharding.plans import Plan, Rewrite, ShardedSpec, TensorSpec
from lockstep.sharding.rules.table import TensorFunction, first_sharded, keeping_placement, row_by_row, rule


def per_sample(
    names: str, *more: TorchFunction, inner_dims: int | Callable[..., int], needs_rows: bool = False
) -> None:
    """Register functions that mix only the last dimensions of their first argument. Other tensors are their weights.

    names, more: as for `rule`.
    inner_dims: how many dimensions they mix, as 3 for the channels, height and width of `conv2d`. If that depends on
        the call, a function of its arguments.
    needs_rows: torch refuses a shard without rows.
    """

    @rule(names, *more)
    def plan(func: TensorFunction, input: TensorSpec, *args: object, **kwargs: object) -> Plan:
        if not isinstance(input, ShardedSpec):
            return None
        if needs_rows and input.partition.min_extent == 0:
            return None
        count = inner_dims if isinstance(inner_dims, int) else inner_dims(input, *args, **kwargs)
        if input.shard_dim >= input.ndim - count:
            return None
        return keeping_placement(func, input)


def _all_but_first(x: TensorSpec, *_: object, **__: object) -> int:
    return x.ndim - 1


def _normalized_dims(x: TensorSpec, normalized_shape: Sequence[int] | int, *_: object, **__: object) -> int:
    return len(normalized_shape) if isinstance(normalized_shape, Sequence) else 1


def _padded_dims(x: TensorSpec, pad: Sequence[int], mode: object = "constant", *_: object, **__: object) -> int:
    """In `constant_pad_nd` the third argument is the value, and not a mode."""
    if mode in ("constant", 0):
        return len(pad) // 2
    return len(pad) // 2 + 1  # modes that read the tensor take the channels too


per_sample("tril triu tril_ triu_", inner_dims=2)
per_sample("pixel_shuffle pixel_unshuffle im2col", inner_dims=3, needs_rows=True)
per_sample("layer_norm rms_norm", inner_dims=_normalized_dims)
per_sample("pad constant_pad_nd", inner_dims=_padded_dims)
per_sample("group_norm prelu channel_shuffle", inner_dims=_all_but_first)
per_sample("upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d", inner_dims=_all_but_first)
per_sample("_upsample_bilinear2d_aa _upsample_bicubic2d_aa", inner_dims=_all_but_first)

for _n in (1, 2, 3):  # these mix the channels and `_n` dimensions of space
    per_sample(f"conv{_n}d conv_transpose{_n}d", inner_dims=_n + 1)
    per_sample(f"avg_pool{_n}d adaptive_avg_pool{_n}d max_pool{_n}d", inner_dims=_n + 1)
    per_sample(f"upsample_nearest{_n}d _upsample_nearest_exact{_n}d", inner_dims=_n + 1)
    for _pool in (f"max_pool{_n}d", f"adaptive_max_pool{_n}d"):  # in `functional` these are Python functions
        per_sample("", getattr(functional, _pool), getattr(functional, f"{_pool}_with_indices"), inner_dims=_n + 1)


@rule("linear")
def linear(func: TensorFunction, input: TensorSpec, weight: TensorSpec, bias: TensorSpec | None = None) -> Plan:
    if not isinstance(input, ShardedSpec) or input.shard_dim == input.ndim - 1:
        return None
    if bias is not None and bias.ndim >= weight.ndim:  # it broadcasts, and may have a row for each sample
        return None
    return keeping_placement(func, input)


@rule("", functional.embedding)
def embedding(func: TensorFunction, input: TensorSpec, weight: TensorSpec, **options: object) -> Plan:
    if not isinstance(input, ShardedSpec):
        return None
    # `max_norm` changes the weights, and `scale_grad_by_freq` counts over the batch.
    if options.get("max_norm") is not None or options.get("scale_grad_by_freq"):
        return None
    return keeping_placement(func, input)


@rule("one_hot")
def one_hot(func: TensorFunction, input: ShardedSpec, num_classes: int = -1) -> Plan:
    def with_classes_of_whole_batch(input: Tensor, num_classes: int = -1) -> Tensor:
        return func(input, max(int(input.max()), 0) + 1)

    if num_classes == -1:
        return Rewrite(with_classes_of_whole_batch)
    return keeping_placement(func, input)


@rule("bucketize")
def bucketize(func: TensorFunction, input: object, boundaries: TensorSpec, **options: object) -> Plan:
    if not isinstance(input, ShardedSpec):
        return None
    return keeping_placement(func, input)


@rule("grid_sampler")
def grid_sample(func: TensorFunction, input: TensorSpec, grid: TensorSpec, *options: object) -> Plan:
    x = first_sharded(input, grid)
    if x is None or x.shard_dim != 0 or input.shape[0] != grid.shape[0]:
        return None
    return row_by_row(func, x, (input, grid))


@rule("affine_grid_generator")
def affine_grid(func: TensorFunction, theta: ShardedSpec, size: Sequence[int], align_corners: bool) -> Plan:
    if theta.shard_dim != 0 or size[0] != theta.shape[0] or theta.partition.min_extent == 0:
        return None

    def with_local_size(theta: Tensor, size: Sequence[int], align_corners: bool) -> Tensor:
        return func(theta, [len(theta), *size[1:]], align_corners)

    return keeping_placement(with_local_size, theta)


@rule("instance_norm")
def instance_norm(
    func: TensorFunction,
    input: TensorSpec,
    weight: TensorSpec | None,
    bias: TensorSpec | None,
    running_mean: TensorSpec | None,
    running_var: TensorSpec | None,
    use_input_stats: bool,
    *options: object,
) -> Plan:
    if not isinstance(input, ShardedSpec) or input.shard_dim != 0 or input.partition.min_extent == 0:
        return None
    if use_input_stats and running_mean is not None:  # it would update them with means over the batch
        return None
    return keeping_placement(partial(_with_copied_statistics, func), input)


def _with_copied_statistics(
    func: TensorFunction,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    *options: object,
) -> Tensor:
    """torch writes the mean over the rows back to the running statistics, even when it has not changed them."""
    if running_mean is not None:
        running_mean = running_mean.clone()
    if running_var is not None:
        running_var = running_var.clone()
    return func(input, weight, bias, running_mean, running_var, *options)
