"""How values pass between replicated tensors and shards. This is all that `dp` and `ddp` do differently.

Note [Collectives]: there are two pairs, and in each, one is the other's backward pass.

    all_reduce   a term from each shard -> their sum     replicate   a replicated tensor -> the same for each shard
    all_gather   the shards -> the whole                 scatter     a replicated tensor -> its local shards

So every replicated tensor has its true value and its true gradient on every rank. Hooks, `autograd.grad`, clipping and
manual optimisation need no code of ours. In one process each is a sum, a `cat` or a copy to another GPU.

A `line` argument is the user's line that an error should name. If it is empty, the line is found on the stack.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar, overload

import torch
from torch import Tensor, nn
from torch._C._functorch import is_batchedtensor, is_legacy_batchedtensor
from torch.autograd.function import FunctionCtx

from lockstep.messages import UsageError
from lockstep.sharding import strides
from lockstep.sharding.communication import transport
from lockstep.sharding.communication.transport import GatherSpec
from lockstep.sharding.lines import user_line
from lockstep.sharding.links import open_shards
from lockstep.sharding.memory import has_plain_memory
from lockstep.sharding.mesh import Mesh, Partition
from lockstep.sharding.replicas.mirrors import Copy
from lockstep.sharding.tensor import Join, LocalShards, Sharded, in_custom_function

T = TypeVar("T")

# The four collectives


def all_reduce(mesh: Mesh, terms: Sequence[Tensor], line: str = "") -> Tensor:
    """The sum over all shards, as a replicated tensor. `terms` has one tensor for each local shard."""
    return _AllReduce.apply(mesh, line, *terms)


def replicate(mesh: Mesh, x: Tensor) -> LocalShards:
    """All of a replicated tensor for each local shard, on that shard's device."""
    _note_operand(mesh, x)
    needs_grad = x.requires_grad and torch.is_grad_enabled()
    if not needs_grad and not mesh.spans_devices:
        return LocalShards([x] * len(mesh.local_ids))
    weights = mesh.batch.model.weights
    if weights is not None:
        replicas = weights.replicate(x)
        if replicas is not None:
            return replicas
    if needs_grad:
        copies = LocalShards(_Replicate.apply(mesh, x))
    elif isinstance(x, nn.Parameter) and has_plain_memory(x):  # of a model that is not part of the module
        with torch.inference_mode(False):  # the copies are cached, and may be used in training later
            return LocalShards([mesh.batch.model.copies.on(x, device) for device in mesh.devices_for(x.device)])
    else:
        copies = LocalShards([x.to(device) for device in mesh.devices_for(x.device)])
    if mesh.spans_devices and torch.is_grad_enabled():  # see Note [Writes without a version]
        mesh.batch.mirrors.add_replicas(x, copies)
    return copies


def all_gather(x: Sharded, value: Tensor | None = None) -> Tensor:
    """A whole copy of a sharded tensor. `value` is that copy, if it has been gathered already."""
    return _all_gather(gather_spec(x), value)


def scatter(x: Tensor, dim: int, partition: Partition) -> LocalShards:
    """The local shards' rows of a replicated tensor. Every rank has all rows, so none pass between ranks."""
    mesh = partition.mesh
    _note_operand(mesh, x)
    if x.requires_grad and torch.is_grad_enabled():
        shards = LocalShards(_Scatter.apply(x, dim, partition))
    else:
        shards = LocalShards(partition.local_slices(x, dim))
    are_copies = mesh.spans_devices or not partition.in_order
    if are_copies and torch.is_grad_enabled():  # see Note [Writes without a version]
        mesh.batch.mirrors.add_shards(x, shards, dim, partition)
    return shards


def gather_spec(x: Sharded) -> GatherSpec:
    order = strides.order_of(x.strides) if x.strides else None
    return GatherSpec(x.local_shards, x.shard_dim, x.partition, order)


def _all_gather(spec: GatherSpec, value: Tensor | None, line: str = "") -> Tensor:
    if value is None:
        [value] = transport.all_gather([spec], line)
    if spec.local_shards[0].requires_grad and torch.is_grad_enabled():
        return _AllGather.apply([value], spec.shard_dim, spec.partition, *spec.local_shards)
    return value


def _note_operand(mesh: Mesh, x: Tensor | None, line: str = "") -> None:
    """In a checked step, record a replicated tensor that meets the shards. See operands.py."""
    if mesh.batch.operands is not None and x is not None and not mesh.sync.is_sealed:
        mesh.batch.operands.note(x, mesh.sync.op_hash, line)


# Any tensor in the form that a rule needs


@overload
def full_tensor(x: Tensor) -> Tensor: ...
@overload
def full_tensor(x: T) -> T: ...
def full_tensor(x: object) -> object:
    """A sharded tensor's whole value, for reading. The tensor stays sharded. Any other value is returned as it is."""
    if type(x) is not Sharded:
        return x
    if x.link_is_stale and not in_custom_function() and x.replicated is None:
        open_shards(x)
    if x.replicated is not None:
        return x.replicated
    x.partition.mesh.sync.extend_op(x.op_hash)
    whole = all_gather(x)
    if torch.is_grad_enabled() and has_plain_memory(whole):
        _note_gathered(x, whole)
    return whole


def _note_gathered(x: Sharded, whole: Tensor) -> None:
    """Record the copy on the root of `x`, since autograd may save it. See Note [Writes without a version]."""
    from_root: list[Callable[[Tensor], Tensor]] = []  # the views that lead from the root to x
    root = x
    while root.source is not None:
        without_base = root.source._replace(base=None)  # type: ignore[arg-type]  # or the root would hold itself
        from_root.insert(0, without_base.replay)
        root = root.source.base
    still_alive = [copy for copy in root.gathered if copy.storage() is not None]
    root.gathered = [*still_alive, Copy.of(whole, *from_root)]


@overload
def local_shards_of(x: Tensor, dim: int | None, partition: Partition) -> LocalShards: ...
@overload
def local_shards_of(x: T, dim: int | None, partition: Partition) -> T: ...
def local_shards_of(x: object, dim: int | None, partition: Partition) -> object:
    """The local shards of any tensor, split along `dim` by `partition`. With `dim=None`, each shard gets all of it.

    A tensor that is sharded in another way is gathered first. A value that is no tensor is returned as it is.
    """
    if type(x) is Sharded:
        is_split_so = x.shard_dim == dim and (x.partition is partition or x.partition.runs == partition.runs)
        if is_split_so and x.replicated is None:
            return x.local_shards
        has_same_owner = partition.owner is not None and partition.owner == x.partition.owner
        if has_same_owner and dim is not None and x.replicated is None:
            return _with_other_shard_dim(x, dim, partition)
        x = full_tensor(x)
    if not isinstance(x, Tensor):
        return x
    if dim is None:
        return replicate(partition.mesh, x)
    return scatter(x, dim, partition)


def _with_other_shard_dim(x: Sharded, dim: int, partition: Partition) -> LocalShards:
    """For a tensor that one shard has all of. Only the empty shards change. See Note [Rows that one shard owns]."""
    empty_shape = list(x.shape)
    empty_shape[dim] = 0
    shards = LocalShards()
    for shard_id, shard in zip(partition.mesh.local_ids, x.local_shards, strict=True):
        shards.append(shard if shard_id == partition.owner else shard.reshape(empty_shape))
    return shards


def for_each_shard(mesh: Mesh, func: Callable[..., T], /, *args: object, **kwargs: object) -> list[T]:
    """Call a function for each local shard. It gets its own item of any `LocalShards`, and all of other arguments."""
    columns = [replicate(mesh, full_tensor(x)) if isinstance(x, Tensor) else x for x in (*args, *kwargs.values())]
    results = []
    for local_index in range(len(mesh.local_ids)):
        values = [x[local_index] if type(x) is LocalShards else x for x in columns]
        if kwargs:
            local_kwargs = dict(zip(kwargs, values[len(args) :], strict=True))
            results.append(func(*values[: len(args)], **local_kwargs))
        else:
            results.append(func(*values))
    return results


# The backward passes


def fill_missing_gradients(gradients: Sequence[Tensor | None], mesh: Mesh) -> list[Tensor] | None:
    """The shards' gradients, with zeros for those that have none. None if no shard has one."""
    if len(gradients) == 1:
        return None if gradients[0] is None else [gradients[0]]
    present = next((gradient for gradient in gradients if gradient is not None), None)
    if present is None:
        return None
    return [torch.zeros_like(present, device=mesh.device) if each is None else each for each in gradients]


def refuse_batched(gradient: Tensor | None) -> None:
    """Raise for a gradient under vmap, whose hidden dimension a collective cannot carry."""
    if gradient is not None and (is_batchedtensor(gradient) or is_legacy_batchedtensor(gradient)):
        raise UsageError(f"The backward pass at {user_line()} runs under vmap. Loop over its gradients instead.")


def _before_shards(mesh: Mesh, gradient: Tensor | None) -> None:
    """Called for every gradient that is about to reach the shards."""
    refuse_batched(gradient)
    mesh.batch.before_backward()


def _split_gradient(gradient: Tensor, dim: int, partition: Partition) -> LocalShards:
    _before_shards(partition.mesh, gradient)
    if type(gradient) is Sharded and gradient.link_is_stale and gradient.replicated is None:
        open_shards(gradient)
    return local_shards_of(gradient, dim, partition)


Join.split_gradient = staticmethod(_split_gradient)
Join.whole_gradient = staticmethod(full_tensor)


class _Context(FunctionCtx):
    """What the Functions below keep for their backward passes. Each sets the attributes that it needs."""

    mesh: Mesh
    dim: int
    partition: Partition
    op_hash: int
    line: str


def _expect_backward_collective(ctx: _Context, mesh: Mesh) -> None:
    """Keep the forward call's hash and line, so that the ranks can check that their backward collectives match."""
    ctx.mesh = mesh
    ctx.op_hash = mesh.sync.note_backward_collective()
    ctx.line = user_line() if mesh.peers else ""


def _line_for_gradient(mesh: Mesh) -> str:
    """The line for `_note_operand` in the backward pass, where none of the user's is on the stack."""
    if mesh.batch.operands is None:
        return ""
    return f"the gradient of {user_line()}"


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, mesh: Mesh, line: str, *terms: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.mesh = mesh
        ctx.line = _line_for_gradient(mesh)
        return transport.all_reduce(mesh, terms, line)

    @staticmethod
    def backward(ctx: _Context, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        _before_shards(ctx.mesh, gradient)
        _note_operand(ctx.mesh, gradient, ctx.line)
        if gradient is None:
            return None, None, *[None] * len(ctx.mesh.local_ids)
        return None, None, *replicate(ctx.mesh, full_tensor(gradient))


class _Replicate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, mesh: Mesh, x: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        _expect_backward_collective(ctx, mesh)
        return tuple(x.detach().to(device) for device in mesh.devices_for(x.device))

    @staticmethod
    def backward(ctx: _Context, *gradients: Tensor | None) -> tuple[None, Tensor | None]:
        ctx.mesh.sync.begin_op(ctx.op_hash)
        terms = fill_missing_gradients(gradients, ctx.mesh)
        if terms is None:
            return None, None
        return None, all_reduce(ctx.mesh, terms, ctx.line)


class _AllGather(torch.autograd.Function):
    """The gathered value comes in a list, so that autograd does not see an input."""

    @staticmethod
    def forward(ctx: _Context, box: list[Tensor], dim: int, partition: Partition, *shards: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.dim = dim
        ctx.partition = partition
        ctx.line = _line_for_gradient(partition.mesh)
        return box[0].detach()

    @staticmethod
    def backward(ctx: _Context, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return None, None, None, *[None] * len(ctx.partition.local_extents)
        refuse_batched(gradient)
        _note_operand(ctx.partition.mesh, gradient, ctx.line)
        return None, None, None, *_split_gradient(gradient, ctx.dim, ctx.partition)


class _Scatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, x: Tensor, dim: int, partition: Partition) -> tuple[Tensor, ...]:
        _expect_backward_collective(ctx, partition.mesh)
        partition.mesh.batch.gathered += x.numel()  # its gradient will be. The cause is here, so it counts here.
        ctx.dim = dim
        ctx.partition = partition
        return tuple(shard.detach() for shard in partition.local_slices(x, dim))

    @staticmethod
    def backward(ctx: _Context, *gradients: Tensor) -> tuple[Tensor, None, None]:
        ctx.mesh.sync.begin_op(ctx.op_hash)
        whole = _all_gather(GatherSpec(gradients, ctx.dim, ctx.partition), None, ctx.line)
        return whole, None, None
