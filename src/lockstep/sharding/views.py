"""Keeps a tensor and its views in step.

Note [Views and writes]: a view with a rule is made of views of the shards, so torch carries a write from one to the
others. Only the wrappers' links to the graph go out of date, and `written` renews them. A view or a write without a
rule needs the whole tensor. Then the tensor that owns the memory is gathered, each of its views is made again from the
result, and from then on each wrapper stands for its `replicated` tensor.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress

import torch
from torch import Tensor

from lockstep.messages import UsageError
from lockstep.sharding.communication.collectives import all_gather
from lockstep.sharding.lines import user_line
from lockstep.sharding.tensor import Join, Rejoin, Sharded, Source, in_function, natively, open_shards, version

is_alias = torch._C._is_alias_of  # type: ignore[attr-defined]
GET_DATA = vars(torch._C.TensorBase)["data"].__get__


def note_view(view: Sharded, source: Source) -> Sharded:
    base = source.base
    view.source = source
    if base.views:
        base.views.append(weakref.ref(view))  # type: ignore[attr-defined]
    else:
        base.views = [weakref.ref(view)]
    if base.replicated is not None:  # see `stays_split`
        _replicate_view(view, source)
    return view


def root_of(x: Sharded) -> Sharded:
    """The tensor that owns the memory."""
    while x.source is not None:
        x = x.source.base
    return x


def family(x: Sharded, stop_at: Callable | None = None) -> Iterator[Sharded]:
    """The tensor and its views that are alive, each after its base. Views that `stop_at` made are left out."""
    yield x
    for reference in x.views:
        view = reference()
        if view is not None and view.source is not None and view.source.func != stop_at:
            yield from family(view, stop_at)


def make_replicated(x: Sharded, value: Tensor | None = None) -> Tensor:
    """Make the tensor replicated for good, with all that shares its memory. `value` is its root's, if that is known."""
    if x.replicated is None:
        root = root_of(x)
        root.partition.mesh.sync.extend_op(root.op_hash)
        is_inference = root.local_shards[0].is_inference()
        with torch.inference_mode(is_inference), torch.set_grad_enabled(not is_inference):
            if value is not None and value.is_inference() != is_inference:
                value = value.clone()
            for member in list(family(root)):
                if member.link_is_stale:
                    open_shards(member)
                if member.source is None:
                    stand_for(member, all_gather(member, value))
                    mirror_shards(member)
                else:
                    _replicate_view(member, member.source)
    return refresh_link(x)


def _replicate_view(view: Sharded, source: Source) -> None:
    base = source.base.replicated
    assert base is not None
    with natively():
        is_tracked = view.requires_grad
    follows_base = is_tracked and not view.opened
    with torch.set_grad_enabled(follows_base):
        replicated = source.replay(base if follows_base else base.detach())
    view.bypassed = follows_base and replicated.requires_grad
    if is_tracked and not view.bypassed:
        with torch.enable_grad():
            replicated = all_gather(view, replicated)
    stand_for(view, replicated)
    if view.bypassed:
        for hook in view.hooks:
            hook.watch_replicated(replicated)
        if isinstance(view.link, Join._backward_cls):
            view.link.bypass = replicated.grad_fn  # see `_will_execute` in patches.py


def stand_for(x: Sharded, replicated: Tensor) -> None:
    x.replicated = replicated
    x.link_is_stale = True
    x.replicated_version = x.linked_version = version(replicated)
    with natively():
        x.link = x.grad_fn


def mirror_shards(root: Sharded) -> None:
    """Autograd may have saved the shards or a passing copy. See Note [Writes without a version]."""
    assert root.replicated is not None
    mirrors = root.partition.mesh.batch.mirrors
    mirrors.release_unshared()
    mirrors.add_shards(root.replicated, root.local_shards, root.shard_dim, root.partition, root.gathered)
    root.gathered = ()


def misses_copies(x: Sharded) -> bool:
    """Whether a write to these shards would raise no version, and leave behind a passing copy that autograd saved."""
    return x.source is not None and bool(root_of(x).gathered) and _version_owner(x).source is not None


def _version_owner(x: Sharded) -> Sharded:
    """The tensor whose version a write to this one raises: the root, unless it is reached through `.data`."""
    while x.source is not None and x.source.func != GET_DATA:
        x = x.source.base
    return x


def stays_split(x: Sharded) -> bool:
    """Whether a call should use the shards of a tensor that has been replicated. If so, they are brought up to date.

    Activation checkpointing runs a function twice, and both runs must save tensors of the same shapes. So under hooks
    on saved tensors, which it works by, it makes no difference whether the tensor was replicated in between.
    """
    root = root_of(x)
    if x.replicated is None or root.replicated is None or x.replicated.is_inference():
        return False
    if not x.partition.mesh.batch.in_step or torch._C._autograd._top_saved_tensors_default_hooks(True) is None:
        return False
    if version(x.replicated) != x.replicated_version or in_function():
        return False
    for at, shard in enumerate(root.local_shards):
        shard.data.copy_(root.partition.local_slice(root.replicated.detach(), root.shard_dim, at))
    return True


def refresh_link(x: Sharded) -> Tensor:
    """What a function should get in place of a tensor whose link is stale: itself, or its replicated tensor."""
    replicated = x.replicated
    if replicated is None:
        if not in_function():
            x.link_is_stale = False
            open_shards(x)
        return x
    is_written = version(replicated) != x.linked_version
    if in_function():
        if replicated.requires_grad and is_written and x.leaf is None:
            raise UsageError(
                f"The custom Function at {user_line()} got a tensor that was changed through a view of some of its "
                "rows. Pass it lockstep.gather_rows(tensor)."
            )
        return replicated
    with natively():
        is_tracked = x.requires_grad
        node = x.grad_fn
    if is_tracked and (node is not x.link or not replicated.requires_grad):  # a custom Function has made or changed it
        open_shards(x)
        return regather(x)
    if is_written:
        # The write is not new, so whoever has saved the wrapper since must not take it for one.
        with natively(), _version_kept(x):
            _relink(x, [replicated])
        x.linked_version = version(replicated)
    return replicated


def _version_kept(x: Sharded) -> AbstractContextManager:
    return nullcontext() if x.is_inference() else torch.autograd._unsafe_preserve_version_counter(x)


def regather(x: Sharded) -> Tensor:
    """Put a replicated tensor's values where its shards now are in the graph. Nothing travels."""
    assert x.replicated is not None
    with torch.enable_grad():
        replicated = all_gather(x, x.replicated.detach())
    stand_for(x, replicated)
    return replicated


def written(x: Sharded) -> None:
    """Call after a write to a tensor's shards, or to its replicated tensor."""
    if x.leaf is not None and x.link is not None and x.local_shards[0].grad_fn is not x.link.next_functions[0][0]:
        raise RuntimeError("a leaf Variable that requires grad is being used in an in-place operation.")
    mesh = x.partition.mesh
    members = list(family(root_of(x))) if x.source is not None or x.views else [x]
    if x.replicated is None:
        _note_new_values(members)
    if in_function():
        written_outside(x)
    elif x.replicated is None and torch.is_grad_enabled() and x.local_shards[0].requires_grad:
        for member in members:
            _relink(member, member.local_shards)
    else:
        # A custom Function saves the wrapper, so autograd looks for later writes there.
        torch.autograd.graph.increment_version(list(family(_version_owner(x), stop_at=GET_DATA)))
        if x.replicated is not None:
            for member in members:
                refresh_link(member)
            if _version_owner(x).source is not None:  # a passing copy may be used before any gradient reaches a shard
                mesh.batch.mirrors.refresh()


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


def _relink(x: Sharded, shards: list[Tensor]) -> None:
    with natively(), torch.enable_grad():
        is_leaf = x.leaf is not None or (x.requires_grad and x.is_leaf)
        if shards[0].requires_grad and not is_leaf:
            with suppress(RuntimeError):  # torch refuses some views once their base has changed, and will again
                Rejoin.apply(x, *shards)
                x.opened = False
                x.link = x.grad_fn


def written_outside(x: Sharded) -> None:
    """For a write inside a custom Function. That may mark the tensor dirty, which autograd records on its wrapper."""
    members = list(family(root_of(x)))
    with natively():
        tracked = [member for member in members if member.grad_fn is not None and member.leaf is None]
        for member in members:
            member.link_is_stale = True
            member.link = member.grad_fn
            member.linked_version = 0 if member.replicated is None else version(member.replicated)
    if len(tracked) > 1:
        raise UsageError(
            f"The custom Function at {user_line()} writes to a tensor that shares its memory with another. "
            "Pass it a clone."
        )
