"""Mends the ways in which DTensors silently fail code that was written for one device.

Hooks and callbacks see each parameter and gradient as a DTensor. During a run under fsdp:

- `weight.norm().item()` gives the norm of the weight, and not that of this rank's slice.
- `randn_like(weight)` and `weight.normal_()` draw what one device draws.
- An operation that needs the other ranks is an error if only some ranks run it, and not a hang.
- `torch.save` of a slice is an error.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, partialmethod
from typing import NoReturn

import numpy as np
import torch
import torch.distributed._functional_collectives as functional_collectives
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from lockstep.distributed.group import Group
from lockstep.patches import patch

aten = torch.ops.aten

_READS = ("item", "tolist", "numpy", "__float__", "__int__", "__bool__")

# Draws that take only a shape from the tensor.
_DRAWS_IN_PLACE = (aten.normal_.default, aten.uniform_.default, aten.bernoulli_.float, aten.exponential_.default)
_DRAWS_LIKE = (aten.rand_like.default, aten.randn_like.default, aten.randint_like.default, aten.randint_like.low_dtype)

# What DTensors call. Each release of torch has some of these names.
_COLLECTIVES = (
    "all_reduce",
    "all_gather_tensor",
    "all_gather_single",
    "reduce_scatter_tensor",
    "reduce_scatter_single",
)


class SliceError(RuntimeError):
    """Code has used a DTensor in a way that only a whole tensor allows."""


def install(group: Group, undo: ExitStack) -> None:
    """Patch DTensor until `undo` is closed."""
    for method in _READS:
        patch(DTensor, method, partialmethod(_read_whole, method), undo)
    patch(DTensor, "__reduce_ex__", _refuse_to_pickle, undo)

    dispatcher = DTensor._op_dispatcher
    draws = dict.fromkeys((*_DRAWS_IN_PLACE, *_DRAWS_LIKE), _draw_whole)
    patch(dispatcher, "_custom_op_handlers", dispatcher._custom_op_handlers | draws, undo)

    for name in _COLLECTIVES:
        if name in vars(functional_collectives):
            collective = getattr(functional_collectives, name)
            patch(functional_collectives, name, partial(_checked_collective, group, collective), undo)


def _read_whole(tensor: DTensor, method: str, **options: object) -> object:
    # `torch.tensor([norm])` asks for the number with all subclasses turned off, so turn them on again.
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.Python, False):
        whole = tensor.detach().full_tensor()  # type: ignore[attr-defined]
        values = getattr(whole, method)(**options)
    if isinstance(values, np.ndarray):  # a write to this copy would be lost
        values.flags.writeable = False
    return values


def _draw_whole(operator: Callable[..., Tensor], args: tuple[DTensor, ...], kwargs: dict[str, object]) -> Tensor:
    """Every rank draws the whole from its generator, which is the same on all, and keeps its slice."""
    like, *other_args = args
    whole = operator(torch.empty(like.shape, dtype=like.dtype, device=like.device), *other_args, **kwargs)
    drawn = DTensor.from_local(whole, like.device_mesh, [Replicate()])
    if like.placements[0].is_shard():
        drawn = drawn.redistribute(placements=like.placements)
    if operator in _DRAWS_IN_PLACE:
        return like.copy_(drawn)
    return drawn


def _refuse_to_pickle(tensor: DTensor, protocol: int) -> NoReturn:
    raise SliceError("it would be saved as this rank's slice alone, where trainer.save_checkpoint saves it whole")


def _checked_collective(group: Group, collective: Callable[..., Tensor], /, *args: object, **kwargs: object) -> Tensor:
    """Run a collective after an exchange, which raises if the other ranks are doing something else."""
    group.barrier("a computation on a weight or a gradient, which under fsdp takes every rank")
    return collective(*args, **kwargs)
