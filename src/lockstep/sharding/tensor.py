"""The sharded tensor. It knows no rule: dispatch.py decides what happens when a function is called on one.

A `Sharded` is a *wrapper*: a tensor with the whole batch's shape and no memory, which holds this process's shards.

Note [Two graphs]: autograd records what is done to the shards, so a backward pass runs no Python but the collectives.
A custom `autograd.Function` and TorchScript bypass `__torch_function__`, and are recorded on the wrapper instead. So
every wrapper is linked to its shards in the graph, in one of two directions:

    shards -> Join -> wrapper    the usual case: a rule made the shards, and the wrapper was put around them
    wrapper -> Open -> shards    the wrapper is a leaf, or the result of a custom Function. See links.py.

Autograd holds on to a leaf, to give it its `grad`. If that were the wrapper, which holds its shards, which hold the
graph, nothing would ever free the three. So the leaf is a second wrapper that holds nothing, `Sharded.leaf`.
"""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from lockstep.messages import UsageError
from lockstep.sharding import strides
from lockstep.sharding.calls import Args, Kwargs, TorchFunction
from lockstep.sharding.lines import user_line
from lockstep.sharding.mesh import Partition
from lockstep.sharding.plans import Placement
from lockstep.sharding.replicas.mirrors import Copy

if TYPE_CHECKING:
    from lockstep.sharding.backward.hooks import ShardsHook

T = TypeVar("T")

Context = Any  # the `ctx` of a custom Function, which takes any attribute

# Inside `with natively():`, torch treats a Sharded as its bare wrapper, and does not call `__torch_function__`.
natively = torch._C.DisableTorchFunctionSubclass

_NO_MEMORY = (
    "Cannot access data pointer of Tensor: it belongs to the batch, whose rows lie on several devices. "
    "Call this code through lockstep.per_shard, or pass it lockstep.gather_rows(tensor)."
)


class LocalShards(list):
    """One value for each shard of this process. The class tells it apart from a list that is itself an argument."""


class Source(NamedTuple):
    """What a tensor is a view of, and the call that made it: `func(base, *args, **kwargs)`."""

    base: "Sharded"
    func: Callable[..., Any]
    args: Args
    kwargs: Kwargs
    position: int | None = None  # among the results, if the call has several
    is_former_self: bool = False  # the base is what this tensor was before `squeeze_` or its like

    def replay(self, base: Tensor) -> Tensor:
        """The same view of another tensor."""
        result = self.func(base, *self.args, **self.kwargs)
        return result if self.position is None else result[self.position]


class Sharded(Tensor):
    """A tensor of the whole batch's shape and strides, of which this process stores `local_shards`.

    The whole is split along `shard_dim`, which is at least two long. Every other tensor is replicated: it is equal on
    all ranks. Make one with `from_local` or `wrap`.
    """

    local_shards: LocalShards
    shard_dim: int
    partition: Partition
    strides: tuple[int, ...] | None  # of the whole; None for a contiguous tensor
    description: Hashable  # all that a plan can depend on, as a part of a key in plan_cache.py
    op_hash: int  # see Note [Handshakes]
    serial: int  # its index in `BatchState.tensors`

    # See Note [Views and writes]
    source: Source | None = None  # if it is a view
    views: Sequence[weakref.ref["Sharded"]] = ()
    replicated: Tensor | None = None  # the whole tensor that has taken its place
    replicated_version: int = 0  # of `replicated`, when its gradients were last the same as those of the shards
    linked_version: int = 0  # of `replicated`, when the wrapper was last linked to it
    bypassed: bool = False  # gradients of `replicated` do not pass through `local_shards`

    # See Note [Writes without a version]
    gathered: Sequence[Copy] = ()  # temporary whole copies of this tensor and of its views
    is_mirror: bool = False  # it is itself a copy of a replicated tensor

    # See Note [Two graphs]
    opened: bool = False  # the shards are results of `Open`
    leaf: "Sharded | None" = None  # stands for this tensor in the graph, while it is a leaf that requires a gradient
    link: torch.autograd.graph.Node | None = None  # the wrapper's node in the graph, when we last looked
    link_is_stale: bool = False  # it is replicated, or may have to be opened: call `views.refresh_link` before use
    hooks: Sequence["ShardsHook"] = ()
    retained: Tensor | None = None  # the gradient, after `retain_grad`

    # Set by dispatch.py
    call: ClassVar[Callable[[TorchFunction, Args, Kwargs], Any]]
    call_operator: ClassVar[Callable[[torch._ops.OpOverload, Args, Kwargs], object]]

    # Plain attributes hide torch's properties, which go through `__torch_function__` and take ten times as long.
    shape: torch.Size = None  # type: ignore[assignment]
    ndim: int = None  # type: ignore[assignment]
    dtype: torch.dtype = None  # type: ignore[assignment]
    device: torch.device = None  # type: ignore[assignment]

    __setattr__ = object.__setattr__  # and not the slower one of interceptors.py

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def __len__(self) -> int:
        return self.shape[0]

    # torch's own `as_subclass` and `set_` do not ask `__torch_function__`. See also interceptors.py.

    def as_subclass(self, cls: type[T]) -> T:
        """torchvision makes its `Image` and `BoundingBoxes` with this."""
        return Sharded.call(Tensor.as_subclass, (self, cls), {})

    def set_(self, *args: object, **kwargs: object) -> Tensor:
        return Sharded.call(torch._C.TensorBase.set_, (self, *args), kwargs)

    @classmethod
    def __torch_function__(
        cls, func: TorchFunction, types: tuple[type, ...], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        return cls.call(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: torch._ops.OpOverload, types: tuple[type, ...], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        return cls.call_operator(func, args, kwargs or {})


def from_local(
    shards: list[Tensor], shard_dim: int, partition: Partition, order: Sequence[int] | None = None
) -> Sharded:
    """A sharded tensor from new local shards, which may be copied to their devices or to another order in memory.

    order: of the whole's dimensions in memory, if the caller knows it. See strides.py.
    """
    first = shards[0]
    mesh = partition.mesh
    shape = list(first.shape)
    shape[shard_dim] = partition.length
    if mesh.spans_devices:
        shards = list(map(Tensor.to, shards, mesh.devices_for(first.device)))
    if order is None and partition.min_extent < 2:  # such a short shard does not show the order
        order = strides.order_of_result(mesh.batch.call, shape)

    whole_strides = None
    if order is not None:
        shards = [strides.laid_out(shard, order) for shard in shards]
        if list(order) != sorted(order):
            whole_strides = strides.dense(shape, order)
    elif not first.is_contiguous():
        whole_strides = strides.dense(shape, strides.order_of(first.stride()))
    return wrap(shards, shard_dim, partition, shape, whole_strides)


def wrap(
    shards: list[Tensor],
    shard_dim: int,
    partition: Partition,
    shape: Sequence[int],
    whole_strides: tuple[int, ...] | None,
) -> Sharded:
    """A sharded tensor around exactly these shards, with the given shape and strides of the whole."""
    first = shards[0]
    mesh = partition.mesh
    batch = mesh.batch
    dtype = first.dtype
    device = first.device
    if type(shape) is not torch.Size:
        shape = torch.Size(shape)
    x = empty_wrapper(shape, whole_strides, dtype, device)
    x.__dict__ = {  # quicker than one attribute at a time
        "local_shards": LocalShards(shards),
        "shard_dim": shard_dim,
        "partition": partition,
        "strides": whole_strides,
        "description": (shape, whole_strides, dtype, device, shard_dim, partition),
        "op_hash": mesh.sync.hash_of_result(),
        "serial": len(batch.tensors),
        "shape": shape,
        "ndim": len(shape),
        "dtype": dtype,
        "device": device,
    }
    batch.tensors.append(weakref.ref(x))
    if first.requires_grad and torch.is_grad_enabled():
        apply_join([x], *shards)
    elif in_custom_function():  # autograd may yet give the wrapper a node
        x.link_is_stale = True
    if batch.on_new_values is not None:
        batch.on_new_values(x)
    return x


def empty_wrapper(
    shape: Sequence[int], whole_strides: tuple[int, ...] | None, dtype: torch.dtype, device: torch.device
) -> Sharded:
    """A `Sharded` that has no shards yet."""
    x = Tensor._make_wrapper_subclass(Sharded, shape, whole_strides, dtype=dtype, device=device)
    # It has no memory, and C++ code that reads it anyway would crash.
    torch._C._set_storage_data_ptr_access_error_msg(torch._C._storage_address(x), _NO_MEMORY)  # type: ignore[attr-defined]
    return x


def placement_of(x: Sharded) -> Placement:
    order = strides.order_of(x.strides) if x.strides else range(x.ndim)
    return Placement(x.shard_dim, x.partition, order)


def from_gradients(gradients: Sequence[Tensor | None], placement: Placement) -> Sharded | None:
    """The gradient of a sharded tensor, from those of its shards. Either all of them have one, or none does."""
    if gradients[0] is None:
        return None
    # Copies, since autograd may share them with other tensors' gradients.
    copies = [gradient.clone() for gradient in gradients if gradient is not None]
    assert len(copies) == len(gradients)
    return from_local(copies, *placement)


def in_custom_function() -> bool:
    """Whether this is the `forward` of a custom Function, whose results autograd will record afterwards."""
    # torch turns forward-mode AD off there, and otherwise only in inference mode.
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def version(tensor: Tensor) -> int:
    """How often a tensor has been written to. Inference tensors do not count their writes."""
    return 0 if tensor.is_inference() else tensor._version


class JoinContext(FunctionCtx):
    shard_dim: int
    partition: Partition | None  # None if the wrapper is linked to its replicated tensor, and not to shards


class Join(torch.autograd.Function):
    """Makes a new wrapper the result of its shards. It comes in a list, so that autograd does not see an input."""

    # Set by communication/collectives.py, which imports this file
    split_gradient: ClassVar[Callable[[Tensor, int, Partition], LocalShards]]
    whole_gradient: ClassVar[Callable[[Tensor], Tensor]]

    @staticmethod
    def forward(ctx: JoinContext, box: list[Sharded], *shards: Tensor) -> Sharded:
        x = box[0]
        ctx.shard_dim = x.shard_dim
        ctx.partition = x.partition
        return x

    @staticmethod
    def backward(ctx: JoinContext, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.partition is None:
            return None, Join.whole_gradient(gradient)
        return None, *Join.split_gradient(gradient, ctx.shard_dim, ctx.partition)


def _refuse_node_hook(*_: object) -> NoReturn:
    raise UsageError(f"The line at {user_line()} hooks the grad_fn of a tensor of the batch. Use tensor.register_hook.")


# Gradients flow from shard to shard, past this node, so its hooks would never run.
Join._backward_cls.register_hook = _refuse_node_hook
Join._backward_cls.register_prehook = _refuse_node_hook

# `Join.apply` without the Python part of `Function.apply`, which spends most of its time on features that Join lacks.
apply_join = super(torch.autograd.Function, Join).apply
