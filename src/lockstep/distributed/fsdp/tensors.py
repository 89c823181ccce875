"""Converts between DTensors, of which each rank has a slice, and the plain tensors that a checkpoint holds."""

import math

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from lockstep.distributed.group import Group


def slice_of(whole: Tensor, group: Group) -> Tensor:
    """This rank's rows, as FSDP2 cuts them. The last ranks may get fewer, or none."""
    rows = math.ceil(len(whole) / group.size)
    return whole[group.rank * rows : (group.rank + 1) * rows]


@torch.no_grad()
def all_gather(tensor: DTensor, group: Group, device: torch.device) -> Tensor:
    """A DTensor's whole value on `device`, in memory of its own. All ranks must call this together."""
    moved = tensor.detach().to(device)
    assert isinstance(moved, DTensor)
    with group.collective(moved.to_local()):
        return moved.full_tensor().clone()


def sliced_like(value: Tensor, parameter: Tensor, group: Group) -> DTensor:
    """A plain tensor as a DTensor that is sliced as `parameter` is. Nothing is communicated.

    `value` is the parameter's values, gradient or optimizer state. If it has another shape, every rank keeps all of it.
    """
    assert isinstance(parameter, DTensor)
    mesh = parameter.device_mesh
    if value.shape != parameter.shape or not parameter.placements[0].is_shard():
        return DTensor.from_local(value.to(parameter.device, copy=True).contiguous(), mesh, [Replicate()])
    local = slice_of(value, group).to(parameter.device, copy=True).contiguous()
    return DTensor.from_local(local, mesh, parameter.placements, shape=parameter.shape, stride=parameter.stride())
