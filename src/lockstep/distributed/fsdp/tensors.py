"""Between sliced tensors and the ordinary ones that a checkpoint holds."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, partialmethod
from typing import Any

import torch
import torch.distributed._functional_collectives as functional
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from lockstep.distributed.group import Group

# What DTensors call, in any release of torch.
_COLLECTIVES = {
    "all_reduce",
    "all_gather_tensor",
    "all_gather_single",
    "reduce_scatter_tensor",
    "reduce_scatter_single",
}


def slice_of(whole: Tensor, group: Group) -> Tensor:
    """This rank's rows, as FSDP2 cuts them."""
    rows = -(-len(whole) // group.size)
    return whole[group.rank * rows : (group.rank + 1) * rows]


@torch.no_grad()
def whole(tensor: Any, group: Group, device: torch.device) -> Tensor:
    """A DTensor's values, in memory of their own. All ranks must call this together."""
    tensor = tensor.detach().to(device)
    with group.collective(tensor.to_local()):
        return tensor.full_tensor().clone()


def sliced_like(value: Tensor, parameter: Any, group: Group) -> DTensor:
    """This rank's part of a parameter's values, or of an optimizer's state for it."""
    is_sliced = value.shape == parameter.shape and parameter.placements[0].is_shard()
    local = (slice_of(value, group) if is_sliced else value).to(parameter.device, copy=True).contiguous()
    return (
        from_local(local, parameter) if is_sliced else DTensor.from_local(local, parameter.device_mesh, [Replicate()])
    )


def from_local(local: Tensor, like: Any) -> DTensor:
    return DTensor.from_local(local, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())


@contextmanager
def guarded(group: Group) -> Iterator[None]:
    """Mends two ways in which DTensors fail code that was written for one device.

    `weight.norm().item()` silently gives the norm of this rank's slice; meanwhile it gives the weight's. And many
    operations talk to the other ranks, so they hang on rank 0 alone; meanwhile that is an error.
    """

    def read(tensor: Any, method: str) -> Any:
        return getattr(tensor.detach().full_tensor(), method)()

    def announced(collective: Callable, *args: Any, **kwargs: Any) -> Any:
        group.exchange("a computation on a weight or a gradient, which under fsdp takes every rank")
        return collective(*args, **kwargs)

    def replace(owner: Any, name: str, value: Any) -> None:
        stack.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    with ExitStack() as stack:
        for method in ("item", "tolist", "__float__", "__int__", "__bool__"):
            replace(DTensor, method, partialmethod(read, method))
        for name in _COLLECTIVES & vars(functional).keys():
            replace(functional, name, partial(announced, getattr(functional, name)))
        yield
