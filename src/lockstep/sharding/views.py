"""Keeps a sharded tensor and its views consistent when one of them is written to or replicated.

Note [Views and writes]: a view with a rule is made of views of the shards, so torch carries a write from one to the
others. Only the wrappers' links to the graph go out of date, and `written` renews them.

A view or a write without a rule needs the whole tensor. Then `make_replicated` gathers the *root*, which is the tensor
that owns the memory, and makes each of its views again from the result. From then on, each wrapper of that *family*
stands for its `replicated` tensor.
"""

import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from lockstep.messages import UsageError
from lockstep.sharding.calls import TorchFunction
from lockstep.sharding.communication.collectives import all_gather
from lockstep.sharding.lines import user_line
from lockstep.sharding.links import open_shards, rejoin
from lockstep.sharding.tensor import Join, Sharded, Source, in_custom_function, natively, version

is_alias = torch._C._is_alias_of  # type: ignore[attr-defined]
GET_DATA = vars(torch._C.TensorBase)["data"].__get__  # the function that `x.data` calls


# Families


def note_view(view: Sharded, source: Source) -> Sharded:
    """Add a new view to the family of its base, and return it."""
    base = source.base
    view.source = source
    if base.views:
        base.views.append(weakref.ref(view))  # type: ignore[attr-defined]
    else:  # it is still the class's empty tuple
        base.views = [weakref.ref(view)]
    if base.replicated is not None:  # a rule has run on its shards anyway; see `stays_sharded`
        _replicate_view(view, source)
    return view


def root_of(x: Sharded) -> Sharded:
    """The tensor that owns the memory."""
    while x.source is not None:
        x = x.source.base
    return x


def family(x: Sharded, stop_at: TorchFunction | None = None) -> Iterator[Sharded]:
    """The tensor and its views that are alive, each after its base. Views that `stop_at` made are left out."""
    yield x
    for reference in x.views:
        view = reference()
        if view is not None and view.source is not None and view.source.func != stop_at:
            yield from family(view, stop_at)


# Replicating


def make_replicated(x: Sharded, value: Tensor | None = None) -> Tensor:
    """Replicate the tensor and its family for good, and return its replicated tensor.

    value: the whole value of its root, if that has been gathered already.
    """
    if x.replicated is None:
        _replicate_family(root_of(x), value)
    return refresh_link(x)


def _replicate_family(root: Sharded, value: Tensor | None) -> None:
    root.partition.mesh.sync.extend_op(root.op_hash)
    # The result takes the root's place, so it is made in the root's mode, and not in that of the running code.
    is_inference = root.local_shards[0].is_inference()
    with torch.inference_mode(is_inference), torch.set_grad_enabled(not is_inference):
        if value is not None and value.is_inference() != is_inference:
            value = value.clone()
        for member in list(family(root)):
            if member.link_is_stale:
                open_shards(member)
            if member.source is None:
                _set_replicated(member, all_gather(member, value))
                mirror_shards(member)
            else:
                _replicate_view(member, member.source)


def _replicate_view(view: Sharded, source: Source) -> None:
    """Make the view again from its base's replicated tensor.

    Its gradient then flows to that tensor, and bypasses the view's shards. But a view that has been opened has a
    history that its base lacks, so its gradient must still go through its own shards.
    """
    base = source.base.replicated
    assert base is not None
    with natively():
        requires_grad = view.requires_grad
    follows_base = requires_grad and not view.opened
    with torch.set_grad_enabled(follows_base):
        replicated = source.replay(base if follows_base else base.detach())
    view.bypassed = follows_base and replicated.requires_grad
    if requires_grad and not view.bypassed:
        with torch.enable_grad():
            replicated = all_gather(view, replicated)
    _set_replicated(view, replicated)
    if view.bypassed:
        for hook in view.hooks:
            hook.watch_replicated(replicated)
        if isinstance(view.link, Join._backward_cls):
            view.link.bypass = replicated.grad_fn  # see `_will_execute` in interceptors.py


def _set_replicated(x: Sharded, replicated: Tensor) -> None:
    x.replicated = replicated
    x.link_is_stale = True
    x.replicated_version = version(replicated)
    x.linked_version = x.replicated_version
    with natively():
        x.link = x.grad_fn


def mirror_shards(root: Sharded) -> None:
    """Have the shards and the temporary copies follow `root.replicated`, since autograd may have saved them.

    See Note [Writes without a version].
    """
    assert root.replicated is not None
    mirrors = root.partition.mesh.batch.mirrors
    mirrors.release_unshared()
    mirrors.add_shards(root.replicated, root.local_shards, root.shard_dim, root.partition, root.gathered)
    root.gathered = ()


def stays_sharded(x: Sharded) -> bool:
    """Whether a call should use the shards of a tensor that has been replicated. If so, they are brought up to date.

    Activation checkpointing runs a function twice, and both runs must save tensors of the same shapes. So under hooks
    on saved tensors, which it works by, it must make no difference whether the tensor was replicated in between.
    """
    root = root_of(x)
    if x.replicated is None or root.replicated is None or x.replicated.is_inference():
        return False
    if not x.partition.mesh.batch.in_step or torch._C._autograd._top_saved_tensors_default_hooks(True) is None:
        return False
    if version(x.replicated) != x.replicated_version or in_custom_function():
        return False
    for local_index, shard in enumerate(root.local_shards):
        shard.data.copy_(root.partition.local_slice(root.replicated.detach(), root.shard_dim, local_index))
    return True


def refresh_link(x: Sharded) -> Tensor:
    """Bring a tensor's link to the graph up to date. Returns what a function should get: x, or its replicated tensor.

    Call it before using a tensor whose `link_is_stale`. See Note [Two graphs].
    """
    replicated = x.replicated
    if replicated is None:
        if not in_custom_function():
            x.link_is_stale = False
            open_shards(x)
        return x

    is_written = version(replicated) != x.linked_version
    if in_custom_function():  # autograd has taken the wrapper as an input already, so it is too late to link it again
        if replicated.requires_grad and is_written and x.leaf is None:
            raise UsageError(
                f"The custom Function at {user_line()} got a tensor that was changed through a view of some of its "
                "rows. Pass it lockstep.gather_rows(tensor)."
            )
        return replicated

    with natively():
        requires_grad = x.requires_grad
        node = x.grad_fn
    if requires_grad and (node is not x.link or not replicated.requires_grad):  # a custom Function made or changed it
        open_shards(x)
        return regather(x)
    if is_written:
        # The write is not new, so whoever has saved the wrapper since must not take it for one.
        with natively(), _version_preserved(x):
            rejoin(x, [replicated])
        x.linked_version = version(replicated)
    return replicated


def _version_preserved(x: Sharded) -> AbstractContextManager[object]:
    if x.is_inference():  # it has no version
        return nullcontext()
    return torch.autograd._unsafe_preserve_version_counter(x)


def regather(x: Sharded) -> Tensor:
    """Make the replicated tensor the all-gather of the current shards in the graph. No data moves."""
    assert x.replicated is not None
    with torch.enable_grad():
        replicated = all_gather(x, x.replicated.detach())
    _set_replicated(x, replicated)
    return replicated


# Writing


def misses_copies(x: Sharded) -> bool:
    """Whether a write to these shards would leave a temporary copy, which autograd may have saved, out of date.

    That is so for a write through `.data`, which raises no version. See Note [Writes without a version].
    """
    return x.source is not None and bool(root_of(x).gathered) and _version_owner(x).source is not None


def _version_owner(x: Sharded) -> Sharded:
    """The tensor whose version a write to this one raises: the root, unless it is reached through `.data`."""
    while x.source is not None and x.source.func != GET_DATA:
        x = x.source.base
    return x


def written(x: Sharded) -> None:
    """Call after a write to a tensor's shards, or to its replicated tensor."""
    # A leaf's shards are results of `Open`, so torch would not refuse the write as it does on one device.
    if x.leaf is not None and x.link is not None:
        open_node = x.link.next_functions[0][0]
        if x.local_shards[0].grad_fn is not open_node:
            raise RuntimeError("a leaf Variable that requires grad is being used in an in-place operation.")

    is_alone = x.source is None and not x.views
    members = [x] if is_alone else list(family(root_of(x)))
    if x.replicated is None:
        _note_new_values(members)
    if in_custom_function():
        written_outside(x)
        return
    if x.replicated is None and torch.is_grad_enabled() and x.local_shards[0].requires_grad:
        for member in members:
            rejoin(member, member.local_shards)
        return

    # A custom Function saves the wrapper, so autograd looks for later writes there.
    version_owner = _version_owner(x)
    torch.autograd.graph.increment_version(list(family(version_owner, stop_at=GET_DATA)))
    if x.replicated is not None:
        for member in members:
            refresh_link(member)
        is_through_data = version_owner.source is not None
        if is_through_data:  # a temporary copy may be used before any gradient reaches a shard
            x.partition.mesh.batch.mirrors.refresh()


def _note_new_values(members: list[Sharded]) -> None:
    """For a family whose shards have been written to. They no longer equal what they were copied from or to."""
    root = members[0]
    mesh = root.partition.mesh
    root.gathered = ()
    if root.is_mirror:
        mesh.batch.mirrors.forget(root.local_shards)
    for member in members:
        member.op_hash = hash((member.op_hash, mesh.sync.op_hash))
        if mesh.batch.on_new_values is not None:
            mesh.batch.on_new_values(member)


def written_outside(x: Sharded) -> None:
    """Call after a write that autograd may record on the wrapper alone: in a custom Function, or by an operator."""
    members = list(family(root_of(x)))
    with natively():
        in_graph = [member for member in members if member.grad_fn is not None and member.leaf is None]
        for member in members:
            member.link_is_stale = True
            member.link = member.grad_fn
            member.linked_version = 0 if member.replicated is None else version(member.replicated)
    if len(in_graph) > 1:  # autograd does not know that the wrappers are views, and would update only one
        raise UsageError(
            f"The custom Function at {user_line()} writes to a tensor that shares its memory with another. "
            "Pass it a clone."
        )
