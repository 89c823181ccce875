"""Between sliced tensors and the ordinary ones that a checkpoint holds."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, partialmethod
from typing import Any

import numpy as np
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
_aten = torch.ops.aten
# Draws that take only a shape from the tensor.
_FILLS = (_aten.normal_.default, _aten.uniform_.default, _aten.bernoulli_.float, _aten.exponential_.default)
_DRAWS_LIKE = (
    _aten.rand_like.default,
    _aten.randn_like.default,
    _aten.randint_like.default,
    _aten.randint_like.low_dtype,
)


class SliceError(RuntimeError):
    """Code has used a DTensor in a way that only a whole tensor allows."""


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
    """Mends the ways in which DTensors silently fail code that was written for one device. Meanwhile:

    - `weight.norm().item()` gives the norm of the weight, and not that of this rank's slice.
    - `randn_like(weight)` and `weight.normal_()` draw what one device draws.
    - An operation that talks to the other ranks is an error on rank 0 alone, and not a hang.
    - `torch.save` of a slice is an error.
    """

    def read(tensor: Any, method: str, **options: Any) -> Any:
        # `torch.tensor([norm])` asks for the number with all subclasses turned off.
        with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.Python, False):
            values = getattr(tensor.detach().full_tensor(), method)(**options)
        if isinstance(values, np.ndarray):  # a write to this copy would be lost
            values.flags.writeable = False
        return values

    def draw(op_call: Any, args: tuple, kwargs: dict) -> DTensor:
        like, *others = args
        drawn = op_call(torch.empty(like.shape, dtype=like.dtype, device=like.device), *others, **kwargs)
        own = DTensor.from_local(drawn, like.device_mesh, [Replicate()])
        if like.placements[0].is_shard():
            own = own.redistribute(placements=like.placements)
        return like.copy_(own) if op_call in _FILLS else own

    def refuse_to_pickle(tensor: Any, protocol: int) -> None:
        raise SliceError("it would be saved as this rank's slice alone, where trainer.save_checkpoint saves it whole")

    def announced(collective: Callable, *args: Any, **kwargs: Any) -> Any:
        group.all_gather_object("a computation on a weight or a gradient, which under fsdp takes every rank")
        return collective(*args, **kwargs)

    def replace(owner: Any, name: str, value: Any) -> None:
        stack.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    with ExitStack() as stack:
        for method in ("item", "tolist", "numpy", "__float__", "__int__", "__bool__"):
            replace(DTensor, method, partialmethod(read, method))
        replace(DTensor, "__reduce_ex__", refuse_to_pickle)
        handlers = DTensor._op_dispatcher._custom_op_handlers
        for operator in (*_FILLS, *_DRAWS_LIKE):
            handlers[operator] = draw
            stack.callback(handlers.pop, operator, None)
        for name in _COLLECTIVES & vars(functional).keys():
            replace(functional, name, partial(announced, getattr(functional, name)))
        yield
