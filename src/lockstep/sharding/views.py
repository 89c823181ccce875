"""Keeps a tensor and its views in step.

Note [Views and writes]: a view with a rule is made of views of the shards, so torch carries a write from one to the
others. Only the wrappers' links to the graph go out of date, and `written` renews them. A view or a write without a
rule needs the whole tensor. Then the tensor that owns the memory is gathered, each of its views is made again from the
result, and from then on each wrapper stands for its replicated twin, `replicated`.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress

import torch
from torch import Tensor

from lockstep.messages import UsageError
from lockstep.sharding.collectives import all_gather
from lockstep.sharding.lines import user_line
from lockstep.sharding.tensor import Rejoin, Sharded, in_function, natively, open_shards

is_alias = torch._C._is_alias_of  # type: ignore[attr-defined]


def note_view(view: Sharded, source: Sharded, replay: Callable[[Tensor], Tensor]) -> Sharded:
    view.source = source, replay
    if source.views:
        source.views.append(weakref.ref(view))  # type: ignore[attr-defined]
    else:
        source.views = [weakref.ref(view)]
    return view


def root_of(x: Sharded) -> Sharded:
    while x.source is not None:
        x = x.source[0]
    return x


def family(x: Sharded) -> Iterator[Sharded]:
    """The tensor and its views that are alive, each after its source."""
    yield x
    for reference in x.views:
        if (view := reference()) is not None:
            yield from family(view)


def make_replicated(x: Sharded, value: Tensor | None = None) -> Tensor:
    """Make the tensor replicated for good, with all that shares its memory. `value` is its root's, if that is known."""
    if x.replicated is None:
        root = root_of(x)
        root.partition.mesh.sync.extend_op(root.op_hash)
        inference = root.local_shards[0].is_inference()
        with torch.inference_mode(inference), torch.set_grad_enabled(not inference):
            for member in list(family(root)):
                _replicate(member, value)
    return refresh_link(x)


def _replicate(x: Sharded, value: Tensor | None) -> None:
    if x.link_is_stale:
        open_shards(x)
    if x.source is None:
        replicated = all_gather(
            x, value if value is None or value.is_inference() == x.local_shards[0].is_inference() else value.clone()
        )
    else:
        source, replay = x.source
        with natively():
            tracked = x.requires_grad
        with torch.set_grad_enabled(tracked and not x.opened):
            replicated = replay(source.replicated if tracked and not x.opened else source.replicated.detach())  # type: ignore[arg-type,union-attr]
        x.bypassed = replicated.requires_grad
        if tracked and not x.bypassed:
            replicated = all_gather(x, replicated)
    for hook in x.hooks if x.bypassed else ():
        hook.watch_replicated(replicated)
    x.replicated, x.link_is_stale = replicated, True
    x.replicated_version = x.linked_version = version(replicated)
    with natively():
        x.link = x.grad_fn


def version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def refresh_link(x: Sharded) -> Tensor:
    """What a function should get in place of a tensor that is `link_is_stale`."""
    replicated = x.replicated
    if in_function():
        if replicated is not None and replicated.requires_grad and version(replicated) != x.linked_version:
            raise UsageError(
                f"The custom Function at {user_line()} got a tensor that was changed through a view of some of its "
                "rows. Pass it lockstep.gather_rows(tensor)."
            )
        return x if replicated is None else replicated
    if replicated is None:
        x.link_is_stale = False
        open_shards(x)
        return x
    with natively():
        tracked, node = x.requires_grad, x.grad_fn
    if tracked and (node is not x.link or not replicated.requires_grad):  # a custom Function has made or changed it
        open_shards(x)
        with torch.enable_grad():
            x.replicated = all_gather(x, replicated.detach())
        x.replicated_version = x.linked_version = version(replicated)
    elif version(replicated) != x.linked_version:
        _relink(x, [replicated])
        x.linked_version = version(replicated)
    return x.replicated  # type: ignore[return-value]


def written(x: Sharded) -> None:
    """Call after a write to a tensor's shards, or to its twin."""
    if in_function():
        written_outside(x)
    elif x.replicated is not None:
        for member in family(root_of(x)):
            refresh_link(member)
    elif torch.is_grad_enabled() and x.local_shards[0].requires_grad:
        for member in family(root_of(x)):
            _relink(member, member.local_shards)


def _relink(x: Sharded, shards: list[Tensor]) -> None:
    with natively(), torch.enable_grad():
        if shards[0].requires_grad and not (x.requires_grad and x.is_leaf):
            with suppress(RuntimeError):  # torch refuses some views once their base has changed, and will again
                Rejoin.apply(x, *shards)
                x.opened, x.link = False, x.grad_fn


def written_outside(x: Sharded) -> None:
    """The Function may mark the tensor dirty, which autograd records on its wrapper alone."""
    with natively():
        tracked = [member for member in family(root_of(x)) if member.grad_fn is not None]
        for member in family(root_of(x)):
            member.link_is_stale, member.link = True, member.grad_fn
            member.linked_version = 0 if member.replicated is None else version(member.replicated)
    if len(tracked) > 1:
        raise UsageError(
            f"The custom Function at {user_line()} writes to a tensor that shares its memory with another. "
            "Pass it a clone."
        )
