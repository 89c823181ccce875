"""How values pass between replicated tensors and shards. This is all that `dp` and `ddp` do differently.

Note [Collectives]: there are two pairs, and in each, one is the other's backward pass.

    all_reduce   a term from each shard -> their sum     replicate   a replicated tensor -> the same for each shard
    all_gather   the shards -> the whole                 scatter     a replicated tensor -> its local shards

So every replicated tensor has its true value and its true gradient on every rank. Hooks, `autograd.grad`, clipping and
manual optimisation need no code of ours. In one process each is a sum, a `cat` or a copy to another GPU.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._functorch import is_batchedtensor, is_legacy_batchedtensor

from lockstep.messages import UsageError
from lockstep.sharding import strides
from lockstep.sharding.communication import transport
from lockstep.sharding.communication.transport import GatherSpec
from lockstep.sharding.lines import user_line
from lockstep.sharding.memory import has_plain_memory
from lockstep.sharding.mesh import Mesh, Partition
from lockstep.sharding.replicas.mirrors import Copy
from lockstep.sharding.tensor import Context, Join, LocalShards, Sharded, in_function, open_shards


def all_reduce(mesh: Mesh, terms: Sequence[Tensor], line: str = "") -> Tensor:
    return _AllReduce.apply(mesh, line, *terms)


def _note_operand(mesh: Mesh, x: Tensor | None, line: str = "") -> None:
    if mesh.batch.operands is not None and x is not None and not mesh.sync.is_sealed:
        mesh.batch.operands.note(x, mesh.sync.op_hash, line)


def replicate(mesh: Mesh, x: Tensor) -> LocalShards:
    _note_operand(mesh, x)
    is_tracked = x.requires_grad and torch.is_grad_enabled()
    if not (is_tracked or mesh.spans_devices):
        return LocalShards([x] * len(mesh.local_ids))
    weights = mesh.batch.model.weights
    if weights is not None and (replicas := weights.replicate(x)) is not None:
        return replicas
    if is_tracked:
        copies = LocalShards(_Replicate.apply(mesh, x))
    elif isinstance(x, nn.Parameter) and has_plain_memory(x):  # of a model that is not the module's
        with torch.inference_mode(False):  # they outlast this call
            return LocalShards([mesh.batch.model.copies.on(x, device) for device in mesh.devices_for(x.device)])
    else:
        copies = LocalShards([x.to(device) for device in mesh.devices_for(x.device)])
    if mesh.spans_devices and torch.is_grad_enabled():
        mesh.batch.mirrors.add_replicas(x, copies)
    return copies


def all_gather(x: Sharded, value: Tensor | None = None) -> Tensor:
    """A whole copy. `value` is that copy, if it has been gathered already."""
    return _gathered(gather_spec(x), value)


def scatter(x: Tensor, dim: int, partition: Partition) -> LocalShards:
    _note_operand(partition.mesh, x)
    if x.requires_grad and torch.is_grad_enabled():
        shards = LocalShards(_Scatter.apply(x, dim, partition))
    else:
        shards = LocalShards(partition.local_slices(x, dim))
    has_copies = partition.mesh.spans_devices or not partition.in_order
    if has_copies and torch.is_grad_enabled():
        partition.mesh.batch.mirrors.add_shards(x, shards, dim, partition)
    return shards


def gather_spec(x: Sharded) -> GatherSpec:
    return GatherSpec(x.local_shards, x.shard_dim, x.partition, strides.order_of(x.strides) if x.strides else None)


def full_tensor(x: Any) -> Any:
    """A sharded tensor's whole value, for reading. Any other value is returned as it is."""
    if type(x) is not Sharded:
        return x
    if x.link_is_stale and not in_function() and x.replicated is None:
        open_shards(x)
    if x.replicated is not None:
        return x.replicated
    x.partition.mesh.sync.extend_op(x.op_hash)
    whole = all_gather(x)
    if torch.is_grad_enabled() and has_plain_memory(whole):
        _note_gathered(x, whole)
    return whole


def _note_gathered(x: Sharded, whole: Tensor) -> None:
    """Autograd may save the copy. See Note [Writes without a version]."""
    steps: list[Callable] = []
    while x.source is not None:
        steps.insert(0, x.source._replace(base=None).replay)  # type: ignore[arg-type]  # or the root would hold itself
        x = x.source.base
    x.gathered = [*(each for each in x.gathered if each.storage() is not None), Copy.of(whole, *steps)]


def local_shards_of(x: Any, dim: int | None, partition: Partition) -> Any:
    """The local shards of any tensor, along `dim`. With `dim=None`, each shard gets all of it."""
    if type(x) is Sharded:
        is_alike = x.shard_dim == dim and (x.partition is partition or x.partition.runs == partition.runs)
        if is_alike and x.replicated is None:
            return x.local_shards
        has_same_owner = partition.owner is not None and partition.owner == x.partition.owner
        if has_same_owner and dim is not None and x.replicated is None:
            return _split_anew(x, dim, partition)
        x = full_tensor(x)
    if not isinstance(x, Tensor):
        return x
    return replicate(partition.mesh, x) if dim is None else scatter(x, dim, partition)


def _split_anew(x: Sharded, dim: int, partition: Partition) -> LocalShards:
    """Along another dimension. One shard has all of the tensor either way, so only the empty ones change."""
    empty_shape = list(x.shape)
    empty_shape[dim] = 0
    pairs = zip(partition.mesh.local_ids, x.local_shards, strict=True)
    return LocalShards(
        shard if shard_id == partition.owner else shard.reshape(empty_shape) for shard_id, shard in pairs
    )


def for_each_shard(mesh: Mesh, func: Callable, /, *args: Any, **kwargs: Any) -> list[Any]:
    """Call a function for each local shard. It gets its own item of any `LocalShards`, and all of other arguments."""
    columns = [replicate(mesh, full_tensor(x)) if isinstance(x, Tensor) else x for x in args]
    if kwargs:
        named = {key: replicate(mesh, full_tensor(x)) if isinstance(x, Tensor) else x for key, x in kwargs.items()}
        return [
            func(
                *[x[at] if type(x) is LocalShards else x for x in columns],
                **{key: x[at] if type(x) is LocalShards else x for key, x in named.items()},
            )
            for at in range(len(mesh.local_ids))
        ]
    return [func(*[x[at] if type(x) is LocalShards else x for x in columns]) for at in range(len(mesh.local_ids))]


def filled(gradients: Sequence[Tensor | None], mesh: Mesh) -> list[Tensor] | None:
    """The shards' gradients, with zeros for those that have none. None if no shard has one."""
    if len(gradients) == 1:
        return None if gradients[0] is None else [gradients[0]]
    some = next((gradient for gradient in gradients if gradient is not None), None)
    if some is None:
        return None
    return [torch.zeros_like(some, device=mesh.device) if each is None else each for each in gradients]


def refuse_batched(gradient: Tensor | None) -> None:
    """A collective cannot carry vmap's hidden dimension."""
    if gradient is not None and (is_batchedtensor(gradient) or is_legacy_batchedtensor(gradient)):
        raise UsageError(f"The backward pass at {user_line()} runs under vmap. Loop over its gradients instead.")


def _before_shards(mesh: Mesh, gradient: Tensor | None) -> None:
    """Every gradient reaches the shards this way."""
    refuse_batched(gradient)
    mesh.batch.before_backward()


def _gradient_shards(gradient: Tensor, dim: int, partition: Partition) -> LocalShards:
    _before_shards(partition.mesh, gradient)
    if type(gradient) is Sharded and gradient.link_is_stale and gradient.replicated is None:
        open_shards(gradient)
    return local_shards_of(gradient, dim, partition)


Join.local_shards_of = staticmethod(_gradient_shards)
Join.full_tensor = staticmethod(full_tensor)


def _gathered(spec: GatherSpec, value: Tensor | None, line: str = "") -> Tensor:
    if value is None:
        [value] = transport.all_gather([spec], line)
    if spec.local_shards[0].requires_grad and torch.is_grad_enabled():
        return _AllGather.apply([value], spec.shard_dim, spec.partition, *spec.local_shards)
    return value


def _note_place(ctx: Context, mesh: Mesh) -> None:
    """Remember the forward pass's place, by which ranks know that they are at the same one on the way back."""
    ctx.mesh = mesh
    ctx.op_hash = mesh.sync.note_backward_collective()
    ctx.line = user_line() if mesh.peers else ""


def _line_for_gradient(mesh: Mesh) -> str:
    """A replicated gradient meets the shards where no line of the user's runs."""
    return "" if mesh.batch.operands is None else f"the gradient of {user_line()}"


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, mesh: Mesh, line: str, *terms: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.mesh = mesh
        ctx.line = _line_for_gradient(mesh)
        return transport.all_reduce(mesh, terms, line)

    @staticmethod
    def backward(ctx: Context, gradient: Tensor | None) -> tuple:
        _before_shards(ctx.mesh, gradient)
        _note_operand(ctx.mesh, gradient, ctx.line)
        if gradient is None:
            return None, None, *[None] * len(ctx.mesh.local_ids)
        return None, None, *replicate(ctx.mesh, full_tensor(gradient))


class _Replicate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, mesh: Mesh, x: Tensor) -> tuple:
        ctx.set_materialize_grads(False)
        _note_place(ctx, mesh)
        return tuple(x.detach().to(device) for device in mesh.devices_for(x.device))

    @staticmethod
    def backward(ctx: Context, *gradients: Tensor | None) -> tuple:
        ctx.mesh.sync.begin_op(ctx.op_hash)
        terms = filled(gradients, ctx.mesh)
        return None, terms and all_reduce(ctx.mesh, terms, ctx.line)


class _AllGather(torch.autograd.Function):
    """The gathered value comes in a list, so that autograd does not see an input."""

    @staticmethod
    def forward(ctx: Context, box: list[Tensor], dim: int, partition: Partition, *shards: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.dim = dim
        ctx.partition = partition
        ctx.line = _line_for_gradient(partition.mesh)
        return box[0].detach()

    @staticmethod
    def backward(ctx: Context, gradient: Tensor | None) -> tuple:
        if gradient is None:
            return None, None, None, *[None] * len(ctx.partition.local_extents)
        refuse_batched(gradient)
        _note_operand(ctx.partition.mesh, gradient, ctx.line)
        return None, None, None, *_gradient_shards(gradient, ctx.dim, ctx.partition)


class _Scatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, x: Tensor, dim: int, partition: Partition) -> tuple:
        _note_place(ctx, partition.mesh)
        partition.mesh.batch.gathered += x.numel()  # as its gradient will be. The cause is here, so it counts here.
        ctx.dim = dim
        ctx.partition = partition
        return tuple(shard.detach() for shard in partition.local_slices(x, dim))

    @staticmethod
    def backward(ctx: Context, *gradients: Tensor) -> tuple:
        ctx.mesh.sync.begin_op(ctx.op_hash)
        return _gathered(GatherSpec(gradients, ctx.dim, ctx.partition), None, ctx.line), None, None
