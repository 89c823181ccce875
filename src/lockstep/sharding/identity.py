"""Turns a tensor object into another tensor in place, so that whoever holds the object sees the change.

`x.squeeze_()` and `x.data = y` change a tensor's own shape or memory, which a wrapper cannot do. So the object swaps
its contents with a tensor that is what it should be. The other object is left with the old contents, which autograd and
earlier views may still need.
"""

import weakref

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from lockstep.sharding import views
from lockstep.sharding.memory import has_plain_memory, tensors_on
from lockstep.sharding.tensor import LocalShards, Sharded, in_custom_function, natively

_OUR_ATTRIBUTES = set(Sharded.__annotations__)  # any other attribute is the user's, and stays with its object


def _swap(one: Tensor, other: Tensor) -> None:
    """As `torch.utils.swap_tensors`, which refuses a tensor that autograd or a weak reference points to."""
    attributes_of_one = _take_attributes(one)
    attributes_of_other = _take_attributes(other)
    vars(one).update(attributes_of_other)
    vars(other).update(attributes_of_one)
    one.__class__, other.__class__ = type(other), type(one)
    torch._C._swap_tensor_impl(one, other)


def _take_attributes(x: Tensor) -> dict[str, object]:
    attributes = vars(x)
    return {name: attributes.pop(name) for name in _OUR_ATTRIBUTES & attributes.keys()}


def become_view(x: Sharded, view: Sharded) -> Sharded:
    """Turn `x` into one of its views, and return it. The object `view` becomes what `x` was."""
    members = list(views.family(views.root_of(x)))
    _swap(x, view)

    # The family's references to either object must follow the contents.
    swapped = {id(x): view, id(view): x}
    for member in members:
        if member.source is not None:
            base = member.source.base
            member.source = member.source._replace(base=swapped.get(id(base), base))
        member.views = [weakref.ref(swapped.get(id(child), child)) for child in _live_views(member)]
    assert x.source is not None
    x.source = x.source._replace(is_former_self=True)
    return x


def _live_views(x: Sharded) -> list[Sharded]:
    referents = [reference() for reference in x.views]
    return [view for view in referents if view is not None]


def is_replaceable(x: Tensor) -> bool:
    """Whether nothing but this object leads to the tensor's memory: no view, no hook, and nothing autograd saved."""
    if in_custom_function() or torch._C._autograd._top_saved_tensors_default_hooks(True) is not None:
        return False  # an activation checkpoint's second run might find otherwise
    if type(x) is Sharded:
        return x.source is None and x.replicated is None and x.leaf is None and not x.hooks and not _live_views(x)
    if type(x) is not Tensor or not has_plain_memory(x) or x.requires_grad or x._base is not None:
        return False
    return x._use_count() == 1 and tensors_on(x.untyped_storage()) == 1  # type: ignore[attr-defined]


def become(x: Tensor, result: Sharded) -> None:
    """Turn a tensor that `is_replaceable` into `result`, which must be new and held by nobody else."""
    if type(x) is not Sharded:  # otherwise both objects are in the batch's list already, and stay sharded
        result.partition.mesh.batch.tensors[result.serial] = weakref.ref(x)  # type: ignore[arg-type]
    _swap(x, result)


def leave_family(x: Sharded) -> None:
    """Separate a replicated tensor from its base and its views, since it has other memory or another graph now."""
    for view in _live_views(x):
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
        become_plain([x], as_view=True)
        return
    # Autograd may have saved the shards themselves, and on one device it would see the new values.
    for local_index, shard in enumerate(x.local_shards):
        values = x.partition.local_slice(replicated.detach(), x.shard_dim, local_index)
        shard.data = torch.empty_like(shard).copy_(values)
    views.mirror_shards(x)


def become_plain(roots: list[Sharded], as_view: bool = False) -> None:
    """Turn tensors that have been replicated, and their views, into plain tensors with the same gradients.

    as_view: autograd takes each for a view of its replicated tensor.
    """
    members: list[Sharded] = []
    for root in roots:
        members += views.family(root)
    gradients = [gradient_of(x) for x in members]

    # All plain forms are made before the first swap, since a view's is made from its base's.
    plain: dict[int, Tensor] = {}
    for x in members:
        plain[id(x)] = _plain_form(x, plain, as_view)
    for x in members:
        _drop_graph(x)
        _swap(x, plain[id(x)])
    for x, gradient in zip(members, gradients, strict=True):
        if gradient is not None and gradient.shape == x.shape:
            x.grad = gradient.replicated if type(gradient) is Sharded else gradient


def gradient_of(x: Sharded) -> Tensor | None:
    """What `x.grad` should give: a leaf's gradient, or the one that `retain_grad` kept."""
    with natively():
        holder = x if x.leaf is None else x.leaf
        return holder.grad if holder.is_leaf else x.retained


def _plain_form(x: Sharded, bases: dict[int, Tensor], as_view: bool) -> Tensor:
    """A new object for the replicated tensor, since the user may hold that one too.

    bases: the plain forms that have been made so far, by the ids of their wrappers.
    """
    replicated = views.refresh_link(x)
    with torch.inference_mode(replicated.is_inference()), torch.set_grad_enabled(replicated.requires_grad):
        if x.leaf is not None:
            return _new_leaf(replicated, x.leaf)
        if not replicated.requires_grad:
            return replicated.detach()
        if x.bypassed and x.source is not None and not x.source.is_former_self:
            return x.source.replay(bases[id(x.source.base)])
        if as_view:
            return replicated.view_as(replicated)
        return _Alias.apply(replicated)


def _new_leaf(values: Tensor, old_leaf: Sharded) -> Tensor:
    """A plain leaf with these values, and the settings and hooks of the old one."""
    leaf = values.detach().requires_grad_()
    with natively():
        if hasattr(leaf, "grad_dtype"):  # older releases of torch lack it
            leaf.grad_dtype = old_leaf.grad_dtype
        for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
            hooks = getattr(old_leaf, name)
            if hooks:
                setattr(leaf, name, hooks)  # the same dict, so the user's handles still remove them
    return leaf


def _drop_graph(x: Sharded) -> None:
    """Drop what leads to the graph. A custom Function may have saved the wrapper, and that would be a cycle."""
    assert x.replicated is not None
    x.local_shards = LocalShards(shard.detach() for shard in x.local_shards)
    x.replicated = x.replicated.detach()
    for name in ("source", "views", "link", "leaf", "hooks", "retained"):
        vars(x).pop(name, None)


class _Alias(torch.autograd.Function):
    """A second object for the same memory and gradient. A view would not do, since torch refuses `detach_` on it."""

    @staticmethod
    def forward(ctx: FunctionCtx, x: Tensor) -> Tensor:
        return x.detach()

    @staticmethod
    def backward(ctx: FunctionCtx, gradient: Tensor) -> Tensor:
        return gradient
