"""The sharded tensor. It knows no rule: dispatch.py decides what happens when a function is called on one.

Note [Two graphs]: autograd records what is done to the shards, so a backward pass runs no Python but the collectives.
A custom `autograd.Function` and TorchScript go round `__torch_function__`, and are recorded on the wrapper instead. So
every wrapper is linked to its shards: by `Join` if the shards came first, and by `Open` if the wrapper did.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from lockstep.messages import UsageError
from lockstep.sharding import strides
from lockstep.sharding.lines import user_line
from lockstep.sharding.mesh import Partition

Context = Any  # the `ctx` of a custom Function, which takes any attribute

natively = torch._C.DisableTorchFunctionSubclass  # inside it, a Sharded answers from its wrapper


class LocalShards(list):
    """One value for each shard of this process."""


class Sharded(Tensor):
    """A tensor of the whole batch's shape and strides, of which this process stores `local_shards`.

    The whole is split along `shard_dim`, which is at least two long. Every other tensor is equal on all ranks.
    """

    local_shards: LocalShards
    shard_dim: int
    partition: Partition
    op_hash: int  # see Note [Handshakes]
    strides: tuple[int, ...] | None  # None for a contiguous tensor

    # See Note [Views and writes]
    source: "tuple[Sharded, Callable[[Tensor], Tensor]] | None" = None  # what this is a view of, and how
    views: Sequence[weakref.ref] = ()
    replicated: Tensor | None = None  # the replicated tensor that has taken its place
    replicated_version = linked_version = 0
    bypassed = False  # gradients of `replicated` do not pass through `local_shards`

    opened = False  # gradients flow from the shards to the wrapper, and not the other way
    link_is_stale = False  # it is replicated, or may have to be opened
    link: Any = None  # the wrapper's node in the graph, when we last looked
    hooks: Sequence[Any] = ()
    retained: Tensor | None = None

    call: ClassVar[Callable]
    call_operator: ClassVar[Callable]

    # Plain attributes, which are ten times as quick as those that go through `__torch_function__`
    shape: Any = None
    ndim: Any = None
    dtype: Any = None
    device: Any = None

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def __len__(self) -> int:
        return self.shape[0]

    def as_subclass(self, cls: Any) -> Any:
        """torch's does not ask `__torch_function__`. torchvision's `Image` and `BoundingBoxes` are made with it."""
        return self.call(Tensor.as_subclass, (self, cls), {})

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        return cls.call(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:  # type: ignore[override]
        return cls.call_operator(func, args, kwargs or {})


def from_local(
    shards: list[Tensor], shard_dim: int, partition: Partition, order: Sequence[int] | None = None
) -> Sharded:
    """The tensor that has these new shards. `order` is that of its dimensions in memory, if the caller knows it."""
    first, mesh = shards[0], partition.mesh
    shape = list(first.shape)
    shape[shard_dim] = partition.length
    if mesh.spans_devices:
        shards = list(map(Tensor.to, shards, mesh.devices_for(first.device)))
    if order is None and partition.fewest < 2:
        order = strides.order_of_result(mesh.batch.call, shape)
    if order is not None:
        shards = [strides.laid_out(shard, order) for shard in shards]
        return wrap(
            shards, shard_dim, partition, shape, None if list(order) == sorted(order) else strides.dense(shape, order)
        )
    if first.is_contiguous():
        return wrap(shards, shard_dim, partition, shape, None)
    return wrap(shards, shard_dim, partition, shape, strides.dense(shape, strides.order_of(first.stride())))


def wrap(
    shards: list[Tensor], shard_dim: int, partition: Partition, shape: Sequence[int], steps: tuple | None
) -> Sharded:
    first, mesh = shards[0], partition.mesh
    dtype, device = first.dtype, first.device
    x: Any = Tensor._make_wrapper_subclass(Sharded, shape, steps, dtype=dtype, device=device)
    torch._C._set_throw_on_mutable_data_ptr(x)  # it has no memory, and a C++ extension would crash on that
    x.__dict__ = {
        "local_shards": LocalShards(shards),
        "shard_dim": shard_dim,
        "partition": partition,
        "op_hash": mesh.sync.hash_of_result(),
        "strides": steps,
        "shape": shape if type(shape) is torch.Size else torch.Size(shape),
        "ndim": len(shape),
        "dtype": dtype,
        "device": device,
    }
    mesh.batch.tensors.append(weakref.ref(x))
    if first.requires_grad and torch.is_grad_enabled():
        _join([x], *shards)
    elif in_function():
        x.link_is_stale = True
    return x


def placement_of(x: Sharded) -> tuple[int, Partition, Sequence[int]]:
    """The last arguments of `from_local`, for another tensor like this one."""
    return x.shard_dim, x.partition, strides.order_of(x.strides) if x.strides else range(x.ndim)


def from_gradients(
    gradients: Sequence[Any], shard_dim: int, partition: Partition, order: Sequence[int]
) -> Sharded | None:
    """The shards are copied, since autograd may share them with other tensors' gradients."""
    return (
        None if gradients[0] is None else from_local([each.clone() for each in gradients], shard_dim, partition, order)
    )


def in_function() -> bool:
    """Whether this is the `forward` of a custom Function, whose results autograd will record afterwards."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


class Join(torch.autograd.Function):
    """Makes a new wrapper the result of its shards. It comes in a list, so that autograd does not see an input."""

    local_shards_of: ClassVar[Callable]
    full_tensor: ClassVar[Callable]

    @staticmethod
    def forward(ctx: Any, box: list[Sharded], *shards: Tensor) -> Sharded:
        x = box[0]
        ctx.place = x.shard_dim, x.partition
        return x

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple:
        if ctx.place is None:
            return None, Join.full_tensor(gradient)
        return None, *Join.local_shards_of(gradient, *ctx.place)


def _refuse_node_hook(*_: Any) -> None:
    raise UsageError(f"The line at {user_line()} hooks the grad_fn of a tensor of the batch. Use tensor.register_hook.")


# Gradients flow between the shards, past this node, so its hooks would never run.
Join._backward_cls.register_hook = Join._backward_cls.register_prehook = _refuse_node_hook


class Rejoin(Join):
    """The same for a wrapper whose shards have been written to, or whose place a replicated tensor has taken."""

    @staticmethod
    def forward(ctx: Any, x: Sharded, *shards: Tensor) -> Sharded:  # type: ignore[override]
        ctx.place = (x.shard_dim, x.partition) if x.replicated is None else None
        ctx.mark_dirty(x)
        return x


# `Function.apply` spends most of its time on features that Join does not use.
_join = super(torch.autograd.Function, Join).apply


class Open(torch.autograd.Function):
    """Makes the shards results of their wrapper, which is a leaf or the result of a custom Function."""

    @staticmethod
    def forward(ctx: Any, x: Sharded) -> tuple:
        ctx.place = placement_of(x)
        return tuple(shard.detach() for shard in x.local_shards)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return from_gradients(gradients, *ctx.place)


def open_shards(x: Sharded) -> None:
    """Bring the shards up to date with what autograd has recorded on the wrapper."""
    with natively():
        wanted, node = x.requires_grad, x.grad_fn
    if wanted and not (node is x.link and x.local_shards[0].requires_grad):
        with torch.enable_grad():
            x.local_shards, x.opened, x.link = LocalShards(Open.apply(x)), True, node
    elif x.opened and not wanted:
        x.local_shards, x.opened = LocalShards(shard.detach() for shard in x.local_shards), False
