"""Layers that treat each sample alone."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lockstep.sharding.collectives import for_each_shard, local_shards_of
from lockstep.sharding.rules.table import first_sharded, on_local_shards, rule
from lockstep.sharding.tensor import LocalShards, Sharded, from_local


def by_sample(names: str, inner: int | Callable[..., int], *more: Any, needs_rows: bool = False) -> None:
    """Declare functions of the last `inner` dimensions of their first argument. Other tensors are their weights."""

    @rule(names, *more)
    def run(func: Any, input: Any, *args: Any, **kwargs: Any) -> Any:
        if type(input) is not Sharded or (needs_rows and not input.partition.fewest):
            return NotImplemented
        if input.shard_dim >= input.ndim - (inner if isinstance(inner, int) else inner(input, *args, **kwargs)):
            return NotImplemented
        return on_local_shards(func, input, *args, **kwargs)


def _all_but_first(x: Tensor, *_: Any, **__: Any) -> int:
    return x.ndim - 1


by_sample("tril triu tril_ triu_", 2)
by_sample("pixel_shuffle pixel_unshuffle", 3, needs_rows=True)
by_sample("layer_norm rms_norm", lambda _, normalized_shape, *__, **___: len(normalized_shape))
by_sample(
    "pad constant_pad_nd", lambda x, pad, mode="constant", *_, **__: len(pad) // 2 + (mode not in ("constant", 0))
)
by_sample("group_norm prelu channel_shuffle", _all_but_first)
by_sample("im2col", 3, needs_rows=True)
for _n in (1, 2, 3):
    _pools = (
        getattr(functional, f"{kind}max_pool{_n}d{end}") for kind in ("", "adaptive_") for end in ("", "_with_indices")
    )
    by_sample(f"conv{_n}d conv_transpose{_n}d avg_pool{_n}d adaptive_avg_pool{_n}d max_pool{_n}d", _n + 1, *_pools)
    by_sample(f"upsample_nearest{_n}d _upsample_nearest_exact{_n}d", _n + 1)
by_sample("upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d", _all_but_first)
by_sample("_upsample_bilinear2d_aa _upsample_bicubic2d_aa", _all_but_first)


@rule("linear")
def linear(func: Any, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if type(input) is not Sharded or input.shard_dim == input.ndim - 1:
        return NotImplemented
    if bias is not None and bias.ndim >= weight.ndim:  # it broadcasts, and may have a row for each sample
        return NotImplemented
    return on_local_shards(func, input, weight, bias)


@rule("", functional.embedding)
def embedding(func: Any, input: Any, weight: Tensor, **kwargs: Any) -> Any:
    """`max_norm` changes the weights, and `scale_grad_by_freq` counts over the batch."""
    if type(input) is not Sharded or kwargs.get("max_norm") is not None or kwargs.get("scale_grad_by_freq"):
        return NotImplemented
    return on_local_shards(func, input, weight, **kwargs)


@rule("one_hot")
def one_hot(func: Any, input: Sharded, num_classes: int = -1) -> Any:
    return on_local_shards(func, input, int(input.max()) + 1 if num_classes == -1 else num_classes)


@rule("bucketize")
def bucketize(func: Any, input: Any, boundaries: Tensor, **kwargs: Any) -> Any:
    return on_local_shards(func, input, boundaries, **kwargs) if type(input) is Sharded else NotImplemented


@rule("grid_sampler")
def grid_sample(func: Any, input: Tensor, grid: Tensor, *args: Any) -> Any:
    x = first_sharded(input, grid)
    if x.shard_dim != 0 or len(input) != len(grid):
        return NotImplemented
    return from_local(
        for_each_shard(
            x.partition.mesh, func, local_shards_of(input, 0, x.partition), local_shards_of(grid, 0, x.partition), *args
        ),
        0,
        x.partition,
    )


@rule("affine_grid_generator")
def affine_grid(func: Any, theta: Sharded, size: Any, align_corners: bool) -> Any:
    if theta.shard_dim != 0 or size[0] != len(theta) or not theta.partition.fewest:
        return NotImplemented
    return on_local_shards(lambda shard: func(shard, [len(shard), *size[1:]], align_corners), theta)


def _roi_align(func: Any, input: Any, rois: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The first column of `rois` names a picture. Each shard pools the regions of its own pictures."""
    if type(input) is not Sharded or input.shard_dim != 0 or not input.partition.in_order or len(rois) < 2:
        return NotImplemented
    partition, mesh = input.partition, input.partition.mesh
    rois = rois.clone() if type(rois) is not Sharded else local_shards_of(rois, None, partition)[0]
    edges = torch.tensor(partition.extents, device=rois.device).cumsum(0)
    owners = torch.bucketize(rois[:, 0].long(), edges, right=True)
    if not bool((owners.diff() >= 0).all()) or int(owners[-1]) >= mesh.shard_count or rois.requires_grad:
        return NotImplemented
    new = mesh.partition(tuple(owners.bincount(minlength=mesh.shard_count).tolist()))
    own = [
        each - each.new_tensor([start, 0, 0, 0, 0])
        for each, start in zip(new.local_slices(rois, 0), partition.starts, strict=True)
    ]
    return from_local(
        for_each_shard(mesh, func, input.local_shards, LocalShards(own), *args, **kwargs), 0, new, range(4)
    )


def add_torchvision() -> None:
    """Its operators exist only once it has been imported."""
    if hasattr(torch.ops.torchvision, "roi_align"):
        rule("", torch.ops.torchvision.roi_align)(_roi_align)
