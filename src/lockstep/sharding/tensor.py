"""The sharded tensor. It knows no rule: dispatch.py decides what happens when a function is called on one.

Note [Two graphs]: autograd records what is done to the parts, so a backward pass runs no Python but the moves. A custom
`autograd.Function` and TorchScript go round `__torch_function__`, and are recorded on the wrapper instead. So every
wrapper is linked to its parts: by `Join` if the parts came first, and by `Open` if the wrapper did.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from lockstep.messages import UsageError
from lockstep.sharding import strides
from lockstep.sharding.world import Cut, user_line

natively = torch._C.DisableTorchFunctionSubclass  # inside it, a Sharded answers from its wrapper


class Parts(list):
    """One value for each shard of this process."""


class Sharded(Tensor):
    """A tensor of the whole batch's shape and strides, of which this process stores `parts`.

    They are cut along `axis`, which is at least two long. Every other tensor is "ordinary", and equal on all ranks.
    """

    parts: Parts
    axis: int
    cut: Cut
    origin: int  # see Note [Handshakes]
    strides: tuple[int, ...] | None  # None for a contiguous tensor

    # See Note [Views and writes]
    source: "tuple[Sharded, Callable[[Tensor], Tensor]] | None" = None  # what this is a view of, and how
    views: Sequence[weakref.ref] = ()
    kept: Tensor | None = None  # the ordinary tensor that has taken its place
    kept_version = linked_version = 0
    bypassed = False  # gradients of `kept` do not pass through `parts`

    opened = False  # gradients flow from the parts to the wrapper, and not the other way
    unsettled = False  # it is kept, or may have to be opened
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


def sharded(parts: list[Tensor], axis: int, cut: Cut, order: Sequence[int] | None = None) -> Sharded:
    """The tensor that has these new parts. `order` is that of its dimensions in memory, if the caller knows it."""
    first, world = parts[0], cut.world
    shape = list(first.shape)
    shape[axis] = cut.length
    if world.copies:
        parts = list(map(Tensor.to, parts, world.homes(first.device)))
    if order is None and cut.fewest < 2:
        order = strides.order_of_result(world.call, shape)
    if order is not None:
        parts = [strides.laid_out(part, order) for part in parts]
        return linked(parts, axis, cut, shape, None if list(order) == sorted(order) else strides.dense(shape, order))
    if first.is_contiguous():
        return linked(parts, axis, cut, shape, None)
    return linked(parts, axis, cut, shape, strides.dense(shape, strides.order_of(first.stride())))


def linked(parts: list[Tensor], axis: int, cut: Cut, shape: Sequence[int], steps: tuple | None) -> Sharded:
    first, world = parts[0], cut.world
    dtype, device = first.dtype, first.device
    x: Any = Tensor._make_wrapper_subclass(Sharded, shape, steps, dtype=dtype, device=device)
    torch._C._set_throw_on_mutable_data_ptr(x)  # it has no memory, and a C++ extension would crash on that
    world.origin += 1
    x.__dict__ = {
        "parts": Parts(parts),
        "axis": axis,
        "cut": cut,
        "origin": world.origin,
        "strides": steps,
        "shape": shape if type(shape) is torch.Size else torch.Size(shape),
        "ndim": len(shape),
        "dtype": dtype,
        "device": device,
    }
    world.made.append(weakref.ref(x))
    if first.requires_grad and torch.is_grad_enabled():
        _join([x], *parts)
    elif in_function():
        x.unsettled = True
    return x


def place_of(x: Sharded) -> tuple[int, Cut, Sequence[int]]:
    """The last arguments of `sharded`, for another tensor like this one."""
    return x.axis, x.cut, strides.order_of(x.strides) if x.strides else range(x.ndim)


def from_gradients(gradients: Sequence[Any], axis: int, cut: Cut, order: Sequence[int]) -> Sharded | None:
    """The parts are copied, since autograd may share them with other tensors' gradients."""
    return None if gradients[0] is None else sharded([each.clone() for each in gradients], axis, cut, order)


def in_function() -> bool:
    """Whether this is the `forward` of a custom Function, whose results autograd will record afterwards."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


class Join(torch.autograd.Function):
    """Makes a new wrapper the result of its parts. It comes in a list, so that autograd does not see an input."""

    parts_of: ClassVar[Callable]
    whole: ClassVar[Callable]

    @staticmethod
    def forward(ctx: Any, box: list[Sharded], *parts: Tensor) -> Sharded:
        x = box[0]
        ctx.place = x.axis, x.cut
        return x

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple:
        if ctx.place is None:
            return None, Join.whole(gradient)
        return None, *Join.parts_of(gradient, *ctx.place)


def _refuse_node_hook(*_: Any) -> None:
    raise UsageError(f"The line at {user_line()} hooks the grad_fn of a tensor of the batch. Use tensor.register_hook.")


# Gradients flow between the parts, past this node, so its hooks would never run.
Join._backward_cls.register_hook = Join._backward_cls.register_prehook = _refuse_node_hook


class Rejoin(Join):
    """The same for a wrapper whose parts have been written to, or whose place an ordinary tensor has taken."""

    @staticmethod
    def forward(ctx: Any, x: Sharded, *parts: Tensor) -> Sharded:  # type: ignore[override]
        ctx.place = (x.axis, x.cut) if x.kept is None else None
        ctx.mark_dirty(x)
        return x


# `Function.apply` spends most of its time on features that Join does not use.
_join = super(torch.autograd.Function, Join).apply


class Open(torch.autograd.Function):
    """Makes the parts results of their wrapper, which is a leaf or the result of a custom Function."""

    @staticmethod
    def forward(ctx: Any, x: Sharded) -> tuple:
        ctx.place = place_of(x)
        return tuple(part.detach() for part in x.parts)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return from_gradients(gradients, *ctx.place)


def open_parts(x: Sharded) -> None:
    """Bring the parts up to date with what autograd has recorded on the wrapper."""
    with natively():
        wanted, node = x.requires_grad, x.grad_fn
    if wanted and not (node is x.link and x.parts[0].requires_grad):
        with torch.enable_grad():
            x.parts, x.opened, x.link = Parts(Open.apply(x)), True, node
    elif x.opened and not wanted:
        x.parts, x.opened = Parts(part.detach() for part in x.parts), False
