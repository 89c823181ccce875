"""Turns replicated tensors into sharded ones: a batch when it arrives, and other tensors when they reach a layer.

That changes where work is done, and never its result.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor

from lockstep import trees
from lockstep.sharding import aliases, batch_state, strides, transforms, views
from lockstep.sharding.communication import collectives
from lockstep.sharding.mesh import Mesh
from lockstep.sharding.tensor import Sharded, from_local, in_custom_function

WORTH_SPLITTING = 2**24  # multiplications in a layer whose input has nothing to do with the batch's size
_LAYERS = (nn.Linear, nn.modules.conv._ConvNd, nn.Embedding)
_HOOK_KEY = -1  # torch counts its own from 0


def split(mesh: Mesh, x: Tensor, number: int = 0, is_mirrored: bool = True) -> Tensor:
    """Return a copy that is sharded along its first dimension, or the tensor itself if it cannot be sharded.

    number: tells the copies of one call apart.
    is_mirrored: the caller goes on using `x`, and may write to it. See Note [Writes without a version].
    """
    if type(x) is Sharded and x.replicated is not None:
        x = x.replicated
    if type(x) not in (Tensor, FakeTensor) or x.layout != torch.strided or x.is_nested:
        return x
    if x.ndim == 0 or x.shape[0] < 2 or torch._C._functorch.is_functorch_wrapped_tensor(x):
        return x

    partition = mesh.even(x.shape[0])
    order: Sequence[int] = range(x.ndim)
    if not x.is_contiguous() and 0 not in x.stride():
        order = strides.order_of(x.stride())
    if mesh.sync.is_sealed:  # a size may be a symbol, which has no hash
        mesh.sync.begin_op(number)
    else:
        mesh.sync.begin_op(number, *x.shape)
    shards = [shard.clone() for shard in collectives.scatter(x, 0, partition)]
    result = from_local(shards, 0, partition, order)
    if is_mirrored and torch.is_grad_enabled():
        mesh.batch.mirrors.release_unshared()
        mesh.batch.mirrors.add_shards(x, result.local_shards, 0, partition)
        result.is_mirror = True
    return result


def split_batch(mesh: Mesh, data: trees.Tree) -> trees.Tree:
    """Split the batch's tensors that have a row for each sample. Any others are split at their first layer."""
    tensors = trees.leaves(Tensor, data)
    rows = mesh.batch.rows
    replacements: dict[int, Tensor] = {}  # by the id of the batch's tensor

    # Tensors that share memory must still do so afterwards. See aliases.py.
    for group in aliases.sharing_memory(tensors):
        common = None
        if group[0].shape[:1] == (rows,):
            common = aliases.common_base(group)
        if common is None:
            replacements.update({id(x): x for x in group})
            continue
        base = split(mesh, common.base, len(replacements), is_mirrored=False)
        for x, place in zip(group, common.places, strict=True):
            replacements[id(x)] = place.of(base)

    for x in tensors:
        is_replicated = type(x) is not Sharded or x.replicated is not None
        if id(x) not in replacements and is_replicated and x.shape[:1] == (rows,):
            replacements[id(x)] = split(mesh, x, len(replacements), is_mirrored=False)
    return trees.map_leaves(Tensor, lambda x: replacements.get(id(x), x), data)


def layers_of(model: nn.Module) -> list[nn.Module]:
    """Return the model's layers at which a replicated input may be split."""
    return [layer for layer in model.modules() if isinstance(layer, _LAYERS)]


@contextmanager
def splitting_at(layers: list[nn.Module]) -> Iterator[None]:
    """Split the replicated inputs of these layers: a GAN's noise, say, or the result of a call that had no rule.

    The hooks are there only meanwhile, so that a callback can script or copy the model as the user wrote it.
    """
    hook_tables = [layer._forward_pre_hooks for layer in layers]
    for hooks in hook_tables:
        hooks[_HOOK_KEY] = _split_input  # far quicker than registering it anew for each step
    try:
        yield
    finally:
        for hooks in hook_tables:
            hooks.pop(_HOOK_KEY, None)


def _split_input(layer: nn.Module, args: tuple[object, ...]) -> tuple[object, ...] | None:
    """A forward pre-hook. Dynamo traces it, and puts the call of `split_if_worth` into its graph."""
    mesh = batch_state.current
    if mesh is None or not args:
        return None
    x = args[0]
    if not isinstance(x, Tensor) or (type(x) is Sharded and x.replicated is None):
        return None
    # With fewer dimensions than this, the input is a single sample.
    batched_ndim = len(getattr(layer, "kernel_size", ())) + 2
    if isinstance(layer, nn.Embedding):
        batched_ndim = 1
    if mesh.batch.in_per_shard or x.ndim < batched_ndim or x.is_nested:
        return None
    width = getattr(layer, "out_features", getattr(layer, "out_channels", 0))
    return split_if_worth(x, width), *args[1:]


@torch.compiler.allow_in_graph
def split_if_worth(x: Tensor, width: int) -> Tensor:
    """Split a layer's input if it is large, or as long as a whole number of batches.

    `width` is the layer's number of output features, and 0 for an embedding.
    """
    mesh = batch_state.current
    if mesh is None or mesh.batch.in_per_shard or transforms.are_active(mesh) or in_custom_function():
        return x
    if type(x) is Sharded and (x.replicated is None or views.stays_sharded(x)):
        return x
    if isinstance(x, FakeTensor) and not mesh.sync.is_sealed:  # Dynamo only wants the result's shape
        return x
    if not width:  # an embedding's input may be positions, which are the same for all samples
        is_worth = x.shape[0] == mesh.batch.rows
    else:
        is_large = x.shape[0] >= mesh.shard_count and x.numel() * width > WORTH_SPLITTING
        is_worth = is_large or x.shape[0] % max(mesh.batch.rows, 1) == 0
    return split(mesh, x) if is_worth else x
