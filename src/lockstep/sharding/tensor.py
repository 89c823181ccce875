"""The sharded tensor. It knows no rule: dispatch.py decides what happens when a function is called on one.

Note [Two graphs]: autograd records what is done to the shards, so a backward pass runs no Python but the collectives.
A custom `autograd.Function` and TorchScript go round `__torch_function__`, and are recorded on the wrapper instead. So
every wrapper is linked to its shards: by `Join` if the shards came first, and by `Open` if the wrapper did.

Autograd holds on to a leaf, to give it its `grad`. If that were the wrapper, which holds its shards, which hold the
graph, nothing would ever free the three. So the leaf is a second wrapper that holds nothing, `Sharded.leaf`.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from lockstep.messages import UsageError
from lockstep.sharding import strides
from lockstep.sharding.lines import user_line
from lockstep.sharding.mesh import Partition
from lockstep.sharding.plans import Placement
from lockstep.sharding.replicas.mirrors import Copy

if TYPE_CHECKING:
    from lockstep.sharding.backward.hooks import ShardsHook

Context = Any  # the `ctx` of a custom Function, which takes any attribute

natively = torch._C.DisableTorchFunctionSubclass  # inside it, a Sharded answers from its wrapper
_NO_MEMORY = (
    "Cannot access data pointer of Tensor: it belongs to the batch, whose rows lie on several devices. "
    "Call this code through lockstep.per_shard, or pass it lockstep.gather_rows(tensor)."
)


class LocalShards(list):
    """One value for each shard of this process."""


class Source(NamedTuple):
    """What a tensor is a view of, and the call that made it."""

    base: "Sharded"
    func: Callable
    args: tuple
    kwargs: dict
    position: int | None = None  # among the results, if the call has several
    is_former_self: bool = False  # the base is what this tensor was before `squeeze_` or its like

    def replay(self, base: Tensor) -> Tensor:
        """The same view of another tensor."""
        result = self.func(base, *self.args, **self.kwargs)
        return result if self.position is None else result[self.position]


class Sharded(Tensor):
    """A tensor of the whole batch's shape and strides, of which this process stores `local_shards`.

    The whole is split along `shard_dim`, which is at least two long. Every other tensor is equal on all ranks.
    """

    local_shards: LocalShards
    shard_dim: int
    partition: Partition
    strides: tuple[int, ...] | None  # None for a contiguous tensor
    description: tuple  # all that a plan can depend on; see planning.py
    op_hash: int  # see Note [Handshakes]
    serial: int  # counts the batch's sharded tensors

    # See Note [Views and writes]
    source: Source | None = None
    views: Sequence[weakref.ref["Sharded"]] = ()
    replicated: Tensor | None = None  # the whole tensor that has taken its place
    replicated_version: int = 0  # at which gradients of `replicated` were last the same as those of the shards
    linked_version: int = 0  # of `replicated`, when the wrapper was last linked to it
    bypassed: bool = False  # gradients of `replicated` do not pass through `local_shards`

    # See Note [Writes without a version]
    gathered: Sequence[Copy] = ()  # passing copies of this tensor and of its views
    is_mirror: bool = False  # it is itself a copy of a replicated tensor

    # See Note [Two graphs]
    opened: bool = False  # the shards are results of `Open`
    leaf: "Sharded | None" = None  # stands for this tensor in the graph, while it is a leaf that requires a gradient
    link: torch.autograd.graph.Node | None = None  # the wrapper's node in the graph, when we last looked
    link_is_stale: bool = False  # it is replicated, or may have to be opened
    hooks: Sequence["ShardsHook"] = ()
    retained: Tensor | None = None  # the gradient, after `retain_grad`

    call: ClassVar[Callable]
    call_operator: ClassVar[Callable]

    # Plain attributes, which are ten times as quick as those that go through `__torch_function__`
    shape: torch.Size = None  # type: ignore[assignment]
    ndim: int = None  # type: ignore[assignment]
    dtype: torch.dtype = None  # type: ignore[assignment]
    device: torch.device = None  # type: ignore[assignment]

    __setattr__ = object.__setattr__  # and not the slower one of patches.py

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def __len__(self) -> int:
        return self.shape[0]

    def as_subclass(self, cls: Any) -> Any:
        """torch's does not ask `__torch_function__`. torchvision's `Image` and `BoundingBoxes` are made with it."""
        return self.call(Tensor.as_subclass, (self, cls), {})

    def set_(self, *args: Any, **kwargs: Any) -> Any:
        """Nor does this. See also patches.py."""
        return self.call(torch._C.TensorBase.set_, (self, *args), kwargs)

    @classmethod
    def __torch_function__(cls, func: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None) -> Any:
        return cls.call(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None) -> Any:  # type: ignore[override]
        return cls.call_operator(func, args, kwargs or {})


def from_local(
    shards: list[Tensor], shard_dim: int, partition: Partition, order: Sequence[int] | None = None
) -> Sharded:
    """The tensor that has these new shards. `order` is that of its dimensions in memory, if the caller knows it."""
    first = shards[0]
    mesh = partition.mesh
    shape = list(first.shape)
    shape[shard_dim] = partition.length
    if mesh.spans_devices:
        shards = list(map(Tensor.to, shards, mesh.devices_for(first.device)))
    if order is None and partition.fewest < 2:
        order = strides.order_of_result(mesh.batch.call, shape)
    if order is not None:
        shards = [strides.laid_out(shard, order) for shard in shards]
        steps = None if list(order) == sorted(order) else strides.dense(shape, order)
    elif first.is_contiguous():
        steps = None
    else:
        steps = strides.dense(shape, strides.order_of(first.stride()))
    return wrap(shards, shard_dim, partition, shape, steps)


def wrap(
    shards: list[Tensor], shard_dim: int, partition: Partition, shape: Sequence[int], steps: tuple | None
) -> Sharded:
    """The tensor that has exactly these shards, and this shape and these strides."""
    first = shards[0]
    mesh = partition.mesh
    batch = mesh.batch
    dtype = first.dtype
    device = first.device
    if type(shape) is not torch.Size:
        shape = torch.Size(shape)
    x = _wrapper(shape, steps, dtype, device)
    x.__dict__ = {
        "local_shards": LocalShards(shards),
        "shard_dim": shard_dim,
        "partition": partition,
        "strides": steps,
        "description": (shape, steps, dtype, device, shard_dim, partition),
        "op_hash": mesh.sync.hash_of_result(),
        "serial": len(batch.tensors),
        "shape": shape,
        "ndim": len(shape),
        "dtype": dtype,
        "device": device,
    }
    batch.tensors.append(weakref.ref(x))
    if first.requires_grad and torch.is_grad_enabled():
        _join([x], *shards)
    elif in_function():
        x.link_is_stale = True
    if batch.on_new_values is not None:
        batch.on_new_values(x)
    return x


def _wrapper(shape: Sequence[int], steps: tuple | None, dtype: torch.dtype, device: torch.device) -> Sharded:
    x = Tensor._make_wrapper_subclass(Sharded, shape, steps, dtype=dtype, device=device)
    # It has no memory, and C++ code that reads it anyway would crash.
    torch._C._set_storage_data_ptr_access_error_msg(torch._C._storage_address(x), _NO_MEMORY)  # type: ignore[attr-defined]
    return x


def placement_of(x: Sharded) -> Placement:
    return Placement(x.shard_dim, x.partition, strides.order_of(x.strides) if x.strides else range(x.ndim))


def from_gradients(gradients: Sequence[Any], placement: Placement) -> Sharded | None:
    """The gradient of a sharded tensor, from those of its shards. None if it has none."""
    if gradients[0] is None:
        return None
    # Copies, since autograd may share them with other tensors' gradients.
    return from_local([each.clone() for each in gradients], *placement)


def in_function() -> bool:
    """Whether this is the `forward` of a custom Function, whose results autograd will record afterwards."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def version(tensor: Tensor) -> int:
    """How often a tensor has been written to. Inference tensors do not count."""
    return 0 if tensor.is_inference() else tensor._version


class Join(torch.autograd.Function):
    """Makes a new wrapper the result of its shards. It comes in a list, so that autograd does not see an input."""

    local_shards_of: ClassVar[Callable]
    full_tensor: ClassVar[Callable]

    @staticmethod
    def forward(ctx: Context, box: list[Sharded], *shards: Tensor) -> Sharded:
        x = box[0]
        ctx.place = x.shard_dim, x.partition
        return x

    @staticmethod
    def backward(ctx: Context, gradient: Tensor) -> tuple:
        if ctx.place is None:
            return None, Join.full_tensor(gradient)
        return None, *Join.local_shards_of(gradient, *ctx.place)


def _refuse_node_hook(*_: object) -> None:
    raise UsageError(f"The line at {user_line()} hooks the grad_fn of a tensor of the batch. Use tensor.register_hook.")


# Gradients flow between the shards, past this node, so its hooks would never run.
Join._backward_cls.register_hook = Join._backward_cls.register_prehook = _refuse_node_hook

# `Function.apply` spends most of its time on features that Join does not use.
_join = super(torch.autograd.Function, Join).apply


class Rejoin(Join):
    """The same for a wrapper whose shards have been written to, or whose place a replicated tensor has taken."""

    @staticmethod
    def forward(ctx: Context, x: Sharded, *shards: Tensor) -> Sharded:  # type: ignore[override]
        ctx.place = (x.shard_dim, x.partition) if x.replicated is None else None
        ctx.mark_dirty(x)
        return x


class Open(torch.autograd.Function):
    """Makes a tensor's shards the results of `origin`: its leaf, or the wrapper that a custom Function returned."""

    @staticmethod
    def forward(ctx: Context, origin: Sharded, box: list[Sharded]) -> tuple:
        ctx.placement = placement_of(box[0])
        return tuple(shard.detach() for shard in box[0].local_shards)

    @staticmethod
    def backward(ctx: Context, *gradients: Tensor) -> tuple:
        return from_gradients(gradients, ctx.placement), None


def open_shards(x: Sharded) -> None:
    """Bring the shards up to date with what autograd has recorded on the wrapper."""
    with natively(), torch.inference_mode(False), torch.enable_grad():
        if x.leaf is not None and not x.leaf.requires_grad:
            torch._C._swap_tensor_impl(x, x.leaf)  # it keeps its `grad`
            x.leaf = None
        if not x.requires_grad:
            if x.opened:
                x.local_shards = LocalShards(shard.detach() for shard in x.local_shards)
                x.opened = False
            return
        if x.is_leaf:
            x.leaf = _wrapper(x.shape, x.strides, x.dtype, x.device)
            vars(x.leaf).update(shape=x.shape, ndim=x.ndim, dtype=x.dtype, device=x.device)
            torch._C._swap_tensor_impl(x, x.leaf)  # what autograd knows as the leaf stays the leaf
            x.local_shards = LocalShards(Open.apply(x.leaf, [x]))
            _join([x], *x.local_shards)
        elif x.grad_fn is not x.link or not x.local_shards[0].requires_grad:
            x.local_shards = LocalShards(Open.apply(x, [x]))
        else:
            return
        x.opened = True
        x.link = x.grad_fn
