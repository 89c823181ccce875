"""Layers that treat each sample alone."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from lockstep.sharding.communication.collectives import for_each_shard, full_tensor
from lockstep.sharding.plans import OnShards, Placement, Plan, Rewrite, ShardedSpec, TensorSpec
from lockstep.sharding.rules.table import first_sharded, keeping_placement, rewrite, rule
from lockstep.sharding.tensor import LocalShards, Sharded, from_local


def by_sample(names: str, inner: int | Callable[..., int], *more: Callable, needs_rows: bool = False) -> None:
    """Declare functions of the last `inner` dimensions of their first argument. Other tensors are their weights.

    inner: a number, or a function of the call's arguments. needs_rows: torch refuses a shard without rows.
    """

    @rule(names, *more)
    def plan(func: Callable, input: TensorSpec, *args: object, **kwargs: object) -> Plan:
        if not isinstance(input, ShardedSpec) or (needs_rows and not input.partition.fewest):
            return None
        count = inner if isinstance(inner, int) else inner(input, *args, **kwargs)
        return keeping_placement(func, input) if input.shard_dim < input.ndim - count else None


def _all_but_first(x: TensorSpec, *_: object, **__: object) -> int:
    return x.ndim - 1


def _normalized(x: TensorSpec, normalized_shape: Sequence[int] | int, *_: object, **__: object) -> int:
    return len(normalized_shape) if isinstance(normalized_shape, Sequence) else 1


def _padded(x: TensorSpec, pad: Sequence[int], mode: object = "constant", *_: object, **__: object) -> int:
    """Modes that read the tensor take the channels too. In `constant_pad_nd`, the third argument is the value."""
    return len(pad) // 2 + (mode not in ("constant", 0))


by_sample("tril triu tril_ triu_", 2)
by_sample("pixel_shuffle pixel_unshuffle", 3, needs_rows=True)
by_sample("layer_norm rms_norm", _normalized)
by_sample("pad constant_pad_nd", _padded)
by_sample("group_norm prelu channel_shuffle", _all_but_first)
by_sample("im2col", 3, needs_rows=True)
for _n in (1, 2, 3):
    _pools = [f"{kind}max_pool{_n}d{ending}" for kind in ("", "adaptive_") for ending in ("", "_with_indices")]
    by_sample(f"conv{_n}d conv_transpose{_n}d avg_pool{_n}d adaptive_avg_pool{_n}d", _n + 1)
    by_sample(f"max_pool{_n}d", _n + 1, *(getattr(functional, name) for name in _pools))
    by_sample(f"upsample_nearest{_n}d _upsample_nearest_exact{_n}d", _n + 1)
by_sample("upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d", _all_but_first)
by_sample("_upsample_bilinear2d_aa _upsample_bicubic2d_aa", _all_but_first)


@rule("linear")
def linear(func: Callable, input: TensorSpec, weight: TensorSpec, bias: TensorSpec | None = None) -> Plan:
    if not isinstance(input, ShardedSpec) or input.shard_dim == input.ndim - 1:
        return None
    if bias is not None and bias.ndim >= weight.ndim:  # it broadcasts, and may have a row for each sample
        return None
    return keeping_placement(func, input)


@rule("", functional.embedding)
def embedding(func: Callable, input: TensorSpec, weight: TensorSpec, **options: object) -> Plan:
    """`max_norm` changes the weights, and `scale_grad_by_freq` counts over the batch."""
    if not isinstance(input, ShardedSpec) or options.get("max_norm") is not None or options.get("scale_grad_by_freq"):
        return None
    return keeping_placement(func, input)


@rule("one_hot")
def one_hot(func: Callable, input: ShardedSpec, num_classes: int = -1) -> Plan:
    if num_classes == -1:
        return Rewrite(lambda input, num_classes=-1: func(input, max(int(input.max()), 0) + 1))
    return keeping_placement(func, input)


@rule("bucketize")
def bucketize(func: Callable, input: object, boundaries: TensorSpec, **options: object) -> Plan:
    return keeping_placement(func, input) if isinstance(input, ShardedSpec) else None


@rule("grid_sampler")
def grid_sample(func: Callable, input: TensorSpec, grid: TensorSpec, *options: object) -> Plan:
    x = first_sharded(input, grid)
    if x is None or x.shard_dim != 0 or input.shape[0] != grid.shape[0]:
        return None
    return OnShards(func, {input: x.placement, grid: x.placement}, x.placement)


@rule("affine_grid_generator")
def affine_grid(func: Callable, theta: ShardedSpec, size: Sequence[int], align_corners: bool) -> Plan:
    if theta.shard_dim != 0 or size[0] != theta.shape[0] or not theta.partition.fewest:
        return None

    def run(theta: Tensor, size: Sequence[int], align_corners: bool) -> Tensor:
        return func(theta, [len(theta), *size[1:]], align_corners)

    return keeping_placement(run, theta)


@rule("instance_norm")
def instance_norm(
    func: Callable,
    input: TensorSpec,
    weight: TensorSpec | None,
    bias: TensorSpec | None,
    running_mean: TensorSpec | None,
    running_var: TensorSpec | None,
    use_input_stats: bool,
    *options: object,
) -> Plan:
    if not isinstance(input, ShardedSpec) or input.shard_dim != 0 or not input.partition.fewest:
        return None
    if use_input_stats and running_mean is not None:  # it would update them with means over the batch
        return None
    return OnShards(partial(_with_copied_statistics, func), {input: input.placement}, Placement(0, input.partition))


def _with_copied_statistics(func: Callable, input: Tensor, *args: Tensor | None) -> Tensor:
    """torch writes the mean over the rows back to them, even when it has not changed them."""
    weight, bias, running_mean, running_var, *options = args
    copies = [None if each is None else each.clone() for each in (running_mean, running_var)]
    return func(input, weight, bias, *copies, *options)


def _roi_align(func: Callable, input: Tensor, rois: Tensor, *args: object, **kwargs: object) -> Tensor:
    """The first column of `rois` names a picture. Each shard pools the regions of its own pictures."""
    if not isinstance(input, Sharded) or input.shard_dim != 0 or not input.partition.in_order or len(rois) < 2:
        return NotImplemented
    pictures = input.partition
    mesh = pictures.mesh
    rois = full_tensor(rois)
    edges = torch.tensor(pictures.extents, device=rois.device).cumsum(0)
    owners = torch.bucketize(rois[:, 0].long(), edges, right=True)
    if not bool((owners.diff() >= 0).all()) or int(owners[-1]) >= mesh.shard_count or rois.requires_grad:
        return NotImplemented
    regions = mesh.partition(tuple(owners.bincount(minlength=mesh.shard_count).tolist()))
    own_rois = LocalShards()
    for shard, first_picture in zip(regions.local_slices(rois, 0), pictures.starts, strict=True):
        own_rois.append(shard - shard.new_tensor([first_picture, 0, 0, 0, 0]))
    return from_local(for_each_shard(mesh, func, input.local_shards, own_rois, *args, **kwargs), 0, regions, range(4))


def add_torchvision() -> None:
    """Its operators exist only once it has been imported."""
    if hasattr(torch.ops.torchvision, "roi_align"):
        rewrite("", torch.ops.torchvision.roi_align)(_roi_align)
