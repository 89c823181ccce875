"""The settings under which a step runs, and the cutting of replicated tensors."""

from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager, nullcontext
from copy import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor

from lockstep.messages import UsageError
from lockstep.sharding import aliases, batch_state, lifetime, strides, transforms, views
from lockstep.sharding.communication import collectives
from lockstep.sharding.mesh import Mesh
from lockstep.sharding.tensor import Sharded, from_local, in_function

WORTH_CUTTING = 2**24  # multiplications in a layer whose input has nothing to do with the batch's size
_LAYERS = (nn.Linear, nn.modules.conv._ConvNd, nn.Embedding)
_HOOK_KEY = -1  # torch counts its own from 0


@contextmanager
def stepping(mesh: Mesh) -> Iterator[None]:
    """Meanwhile all ranks run the same code, so rules apply."""
    if mesh.batch.in_step:
        yield
        return
    outer = batch_state.current
    batch_state.current = mesh
    mesh.batch.in_step = True
    try:
        with (
            torch.autograd.set_multithreading_enabled(False),  # threads would reorder the collectives
            # A compiler fuses the work of the shards that a process holds, so the bits would depend on who holds them.
            torch.compiler.set_stance("force_eager") if mesh.ordered else nullcontext(),
            torch.jit.optimized_execution(False),  # a fused kernel would read the wrapper's memory, and it has none
        ):
            yield
    finally:
        batch_state.current = outer
        mesh.batch.in_step = False
        mesh.batch.in_per_shard = False
    mesh.batch.held = lifetime.alive(mesh) if mesh.peers else {}
    lent = mesh.batch.lent
    mesh.batch.lent = []
    for now, before, line in lent:
        if not torch.equal(now.nan_to_num(), before.nan_to_num()):
            raise UsageError(
                f"The TorchScript code at {line} writes to a view of a tensor. Pass it lockstep.gather_rows(tensor)."
            )


def split(mesh: Mesh, x: Tensor, number: int = 0, is_mirrored: bool = True) -> Tensor:
    """A copy that is sharded along its first dimension. That changes where work is done, and never its result.

    number: tells the copies of one call apart. is_mirrored: the caller goes on using `x`, and may write to it.
    """
    if type(x) is Sharded and x.replicated is not None:
        x = x.replicated
    if type(x) not in (Tensor, FakeTensor) or x.layout != torch.strided or x.is_nested or not x.ndim or x.shape[0] < 2:
        return x
    if torch._C._functorch.is_functorch_wrapped_tensor(x):
        return x
    partition = mesh.even(x.shape[0])
    order = range(x.ndim) if x.is_contiguous() or 0 in x.stride() else strides.order_of(x.stride())
    mesh.sync.begin_op(number, *(() if mesh.sync.is_sealed else x.shape))  # a symbol has no hash
    result = from_local([shard.clone() for shard in collectives.scatter(x, 0, partition)], 0, partition, order)
    if is_mirrored and torch.is_grad_enabled():
        mesh.batch.mirrors.release_unshared()
        mesh.batch.mirrors.add_shards(x, result.local_shards, 0, partition)
        result.is_mirror = True
    return result


def split_batch(mesh: Mesh, data: Any) -> Any:
    """Split the tensors that have a row for each sample. Any others are split at their first layer."""
    tensors: list[Tensor] = []
    map_tensors(lambda x: tensors.append(x) or x, data)  # type: ignore[func-returns-value]
    done: dict[int, Tensor] = {}
    for group in aliases.sharing_memory(tensors):
        found = aliases.common_base(group) if group[0].shape[:1] == (mesh.batch.rows,) else None
        if found is None:
            done |= {id(x): x for x in group}
        else:
            base = split(mesh, found[0], len(done), is_mirrored=False)
            done |= {id(x): place.of(base) for x, place in zip(group, found[1], strict=True)}
    for x in tensors:
        is_whole = type(x) is not Sharded or x.replicated is not None
        if id(x) not in done and is_whole and x.shape[:1] == (mesh.batch.rows,):
            done[id(x)] = split(mesh, x, len(done), is_mirrored=False)
    return map_tensors(lambda x: done.get(id(x), x), data)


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
    mesh = batch_state.current
    x = args[0] if args else None
    if mesh is None or not isinstance(x, Tensor) or (type(x) is Sharded and x.replicated is None):
        return None
    width = getattr(layer, "out_features", getattr(layer, "out_channels", 0))
    least = 1 if isinstance(layer, nn.Embedding) else len(getattr(layer, "kernel_size", ())) + 2
    if mesh.batch.in_per_shard or x.ndim < least or x.is_nested:
        return None
    return cut_if_worth(x, width), *args[1:]


@torch.compiler.allow_in_graph
def cut_if_worth(x: Tensor, width: int) -> Tensor:
    """`width` is the layer's, and 0 for an embedding."""
    mesh = batch_state.current
    if mesh is None or mesh.batch.in_per_shard or transforms.are_active(mesh) or in_function():
        return x
    if type(x) is Sharded and (x.replicated is None or views.stays_split(x)):
        return x
    if isinstance(x, FakeTensor) and not mesh.sync.is_sealed:  # Dynamo only wants the result's shape
        return x
    if not width:  # positions are the same for all samples, and are not cut
        return split(mesh, x) if x.shape[0] == mesh.batch.rows else x
    is_large = x.shape[0] >= mesh.shard_count and x.numel() * width > WORTH_CUTTING
    return split(mesh, x) if is_large or x.shape[0] % max(mesh.batch.rows, 1) == 0 else x
