"""torchvision's operators. They exist only once it has been imported, so each run registers them at its start."""

import torch
from torch import Tensor

from lockstep.sharding.communication.collectives import for_each_shard, full_tensor
from lockstep.sharding.rules.table import TensorFunction, rewrite
from lockstep.sharding.tensor import LocalShards, Sharded, from_local


def add_torchvision() -> None:
    if hasattr(torch.ops.torchvision, "roi_align"):
        rewrite("", torch.ops.torchvision.roi_align)(_roi_align)


def _roi_align(func: TensorFunction, input: Tensor, rois: Tensor, *args: object, **kwargs: object) -> Tensor:
    """Each shard pools the regions of its own pictures. A row of `rois` is a picture's number and then a box."""
    if not isinstance(input, Sharded) or input.shard_dim != 0 or not input.partition.in_order or len(rois) < 2:
        return NotImplemented
    pictures = input.partition
    mesh = pictures.mesh
    rois = full_tensor(rois)
    shard_ends = torch.tensor(pictures.extents, device=rois.device).cumsum(0)
    owners = torch.bucketize(rois[:, 0].long(), shard_ends, right=True)
    is_sorted_by_shard = bool((owners.diff() >= 0).all())
    if not is_sorted_by_shard or int(owners[-1]) >= mesh.shard_count or rois.requires_grad:
        return NotImplemented

    regions = mesh.partition(tuple(owners.bincount(minlength=mesh.shard_count).tolist()))
    local_rois = LocalShards()  # which number the pictures from the shard's first
    for shard, first_picture in zip(regions.local_slices(rois, 0), pictures.starts, strict=True):
        local_rois.append(shard - shard.new_tensor([first_picture, 0, 0, 0, 0]))
    shards = for_each_shard(mesh, func, input.local_shards, local_rois, *args, **kwargs)
    return from_local(shards, 0, regions, range(4))
