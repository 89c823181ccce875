"""Makes a tensor object stand for something else, for whoever holds it.

`x.squeeze_()` and `x.data = y` change a tensor's own shape or memory, which a wrapper cannot do. So the object swaps
its insides with a tensor that is what it should be. The other object is left with the old insides, which autograd and
earlier views may still need.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from lockstep.sharding import views
from lockstep.sharding.memory import has_plain_memory, tensors_on
from lockstep.sharding.tensor import Context, LocalShards, Sharded, in_function, natively

_STATE = set(Sharded.__annotations__)  # any other attribute is the user's, and stays with its object


def _swap(one: Any, other: Any) -> None:
    """As `torch.utils.swap_tensors`, which refuses a tensor that autograd or a weak reference points to."""
    states = [{name: vars(x).pop(name) for name in _STATE & vars(x).keys()} for x in (one, other)]
    vars(one).update(states[1])
    vars(other).update(states[0])
    one.__class__, other.__class__ = type(other), type(one)
    torch._C._swap_tensor_impl(one, other)


def become_view(x: Sharded, view: Sharded) -> Sharded:
    """Turn a tensor into one of its views."""
    members = list(views.family(views.root_of(x)))
    _swap(x, view)
    swapped = {id(x): view, id(view): x}
    for member in members:
        if member.source is not None:
            member.source = member.source._replace(base=swapped.get(id(member.source.base), member.source.base))
        alive = [each for reference in member.views if (each := reference()) is not None]
        member.views = [weakref.ref(swapped.get(id(each), each)) for each in alive]
    assert x.source is not None
    x.source = x.source._replace(is_former_self=True)
    return x


def is_replaceable(x: Tensor) -> bool:
    """Whether nothing but this object leads to the tensor's memory: no view, no hook, and nothing autograd saved."""
    if in_function() or torch._C._autograd._top_saved_tensors_default_hooks(True) is not None:
        return False  # a checkpoint's second run might find otherwise
    if type(x) is Sharded:
        is_viewed = any(reference() is not None for reference in x.views)
        return x.source is None and x.replicated is None and x.leaf is None and not (is_viewed or x.hooks)
    if type(x) is not Tensor or not has_plain_memory(x) or x.requires_grad or x._base is not None:
        return False
    return x._use_count() == 1 and tensors_on(x.untyped_storage()) == 1  # type: ignore[attr-defined]


def become(x: Tensor, result: Sharded) -> None:
    """Turn a replaceable tensor into a new one, which nobody else holds."""
    tensors = result.partition.mesh.batch.tensors
    if type(x) is not Sharded:  # otherwise both objects are in the list, and stay sharded
        tensors[result.serial] = weakref.ref(x)  # type: ignore[arg-type]
    _swap(x, result)


def leave_family(x: Sharded) -> None:
    """For a replicated tensor that has other memory or another graph from now on than its base and its views."""
    for reference in x.views:
        if (view := reference()) is not None:
            view.source = None
    x.source = None
    x.views = ()


def follow_replicated(x: Sharded) -> None:
    """Call after something has pointed `x.replicated` at other memory, as `.data =`, `set_` and `resize_` do."""
    replicated = x.replicated
    assert replicated is not None
    leave_family(x)
    if (replicated.shape, replicated.dtype, replicated.device) != (x.shape, x.dtype, x.device):
        # As a view, so that autograd carries a later write to the replicated tensor's other views.
        return become_plain([x], as_view=True)
    # Autograd may have saved the shards themselves, and on one device it would see the new values.
    for at, shard in enumerate(x.local_shards):
        values = x.partition.local_slice(replicated.detach(), x.shard_dim, at)
        shard.data = torch.empty_like(shard).copy_(values)
    views.mirror_shards(x)


def become_plain(roots: list[Sharded], as_view: bool = False) -> None:
    """Turn replicated tensors and their views into plain tensors, with their gradients."""
    members = [member for root in roots for member in views.family(root)]
    gradients = [gradient_of(x) for x in members]
    plain: dict[int, Tensor] = {}
    for x in members:
        plain[id(x)] = _plain_form(x, plain, as_view)
    for x in members:
        _let_go(x)
        _swap(x, plain[id(x)])
    for x, gradient in zip(members, gradients, strict=True):
        if gradient is not None and gradient.shape == x.shape:
            x.grad = gradient if type(gradient) is not Sharded else gradient.replicated


def gradient_of(x: Sharded) -> Tensor | None:
    with natively():
        holder = x if x.leaf is None else x.leaf
        return holder.grad if holder.is_leaf else x.retained


def _plain_form(x: Sharded, bases: dict[int, Tensor], as_view: bool) -> Tensor:
    """A new object for the replicated tensor, since the user may hold that one too."""
    replicated = views.refresh_link(x)
    with torch.inference_mode(replicated.is_inference()), torch.set_grad_enabled(replicated.requires_grad):
        if x.leaf is not None:
            return _new_leaf(replicated, x.leaf)
        if not replicated.requires_grad:
            return replicated.detach()
        if x.bypassed and x.source is not None and not x.source.is_former_self:
            return x.source.replay(bases[id(x.source.base)])
        return replicated.view_as(replicated) if as_view else _Alias.apply(replicated)


def _new_leaf(values: Tensor, old: Sharded) -> Tensor:
    leaf = values.detach().requires_grad_()
    with natively():
        if hasattr(leaf, "grad_dtype"):
            leaf.grad_dtype = old.grad_dtype
        for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
            if hooks := getattr(old, name):
                setattr(leaf, name, hooks)  # the same dict, so the user's handles still remove them
    return leaf


def _let_go(x: Sharded) -> None:
    """Drop what leads to the graph. A custom Function may have saved the wrapper, and that would be a cycle."""
    assert x.replicated is not None
    x.local_shards = LocalShards(shard.detach() for shard in x.local_shards)
    x.replicated = x.replicated.detach()
    for name in ("source", "views", "link", "leaf", "hooks", "retained"):
        vars(x).pop(name, None)


class _Alias(torch.autograd.Function):
    """The same tensor under another name. A view would not do, since torch refuses `detach_` on it."""

    @staticmethod
    def forward(ctx: Context, x: Tensor) -> Tensor:
        return x.detach()

    @staticmethod
    def backward(ctx: Context, gradient: Tensor) -> Tensor:
        return gradient
