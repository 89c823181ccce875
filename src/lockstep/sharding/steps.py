"""The settings under which a step runs, and the cutting of ordinary tensors."""

from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager, nullcontext
from copy import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor

from lockstep.messages import UsageError
from lockstep.sharding import lifetime, moves, strides, transforms
from lockstep.sharding import world as worlds
from lockstep.sharding.tensor import Sharded, in_function, sharded
from lockstep.sharding.world import World

WORTH_CUTTING = 2**24  # multiplications in a layer whose input has nothing to do with the batch's size
_LAYERS = (nn.Linear, nn.modules.conv._ConvNd, nn.Embedding)
_HOOK_KEY = -1  # torch counts its own from 0


@contextmanager
def stepping(world: World) -> Iterator[None]:
    """Meanwhile all ranks run the same code, so rules apply."""
    if world.in_step:
        yield
        return
    outer, worlds.current, world.in_step = worlds.current, world, True
    try:
        with (
            torch.autograd.set_multithreading_enabled(False),  # threads would reorder the collectives
            # A compiler fuses the work of the parts that a process holds, so the bits would depend on who holds them.
            torch.compiler.set_stance("force_eager") if world.ordered else nullcontext(),
            torch.jit.optimized_execution(False),  # a fused kernel would read the wrapper's memory, and it has none
        ):
            yield
    finally:
        worlds.current, world.in_step, world.inside = outer, False, False
    world.held = lifetime.alive(world) if world.peers else {}
    lent, world.lent = world.lent, []
    for now, before, line in lent:
        if not torch.equal(now.nan_to_num(), before.nan_to_num()):
            raise UsageError(
                f"The TorchScript code at {line} writes to a view of a tensor. Pass it lockstep.gather_rows(tensor)."
            )


def split(world: World, x: Tensor, number: int = 0) -> Tensor:
    """A copy that is cut along its first dimension. That changes where work is done, and never its result."""
    if type(x) is Sharded and x.kept is not None:
        x = x.kept
    if type(x) not in (Tensor, FakeTensor) or x.layout != torch.strided or x.is_nested or not x.ndim or len(x) < 2:
        return x
    if torch._C._functorch.is_functorch_wrapped_tensor(x):
        return x
    cut = world.even(len(x))
    order = range(x.ndim) if x.is_contiguous() or 0 in x.stride() else strides.order_of(x.stride())
    world.origin = hash((number, *x.shape))
    return sharded([part.clone() for part in moves.cut_up(x, 0, cut)], 0, cut, order)


def map_tensors(function: Callable[[Tensor], Tensor], data: Any) -> Any:
    """Over lists, tuples and mappings. Those in which nothing changes stay the same objects."""
    if isinstance(data, Tensor):
        return function(data)
    if isinstance(data, MutableMapping | list):
        keys = list(data) if isinstance(data, MutableMapping) else range(len(data))
        changed = {key: new for key in keys if (new := map_tensors(function, old := data[key])) is not old}
        data = copy(data) if changed else data
        for key, value in changed.items():
            data[key] = value
    elif type(data) is tuple or hasattr(data, "_fields"):
        items = map_tensors(function, given := list(data))
        return data if items is given else tuple(items) if type(data) is tuple else type(data)(*items)
    return data


def layers_of(model: nn.Module) -> list[nn.Module]:
    return [layer for layer in model.modules() if isinstance(layer, _LAYERS)]


@contextmanager
def cutting_at(layers: list[nn.Module]) -> Iterator[None]:
    """Work that began whole, like a GAN's noise, or has become whole, spreads over the devices at the next layer.

    The hooks are there only meanwhile, so that a callback can script or copy the model as the user wrote it.
    """
    tables: list[Any] = [layer._forward_pre_hooks for layer in layers]
    for hooks in tables:
        hooks[_HOOK_KEY] = _cut_input  # far quicker than registering it anew for each step
    try:
        yield
    finally:
        for hooks in tables:
            hooks.pop(_HOOK_KEY, None)


def _cut_input(layer: Any, args: tuple) -> tuple | None:
    world = worlds.current
    if world is None or not args or (type(x := args[0]) is Sharded and x.kept is None) or not isinstance(x, Tensor):
        return None
    width = getattr(layer, "out_features", getattr(layer, "out_channels", 0))
    least = 1 if isinstance(layer, nn.Embedding) else len(getattr(layer, "kernel_size", ())) + 2
    return None if world.inside or x.ndim < least else (cut_if_worth(x, width), *args[1:])


@torch.compiler.allow_in_graph
def cut_if_worth(x: Tensor, width: int) -> Tensor:
    """`width` is the layer's, and 0 for an embedding."""
    world = worlds.current
    if world is None or world.inside or transforms.are_active(world) or in_function():
        return x
    if isinstance(x, FakeTensor) and not world.sealed:  # Dynamo only wants the result's shape
        return x
    if not width:  # positions are the same for all samples, and are not cut
        return split(world, x) if len(x) == world.rows else x
    is_large = x.numel() * width > WORTH_CUTTING and len(x) >= world.shards
    return split(world, x) if is_large or len(x) % max(world.rows, 1) == 0 else x
