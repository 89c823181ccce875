"""Keeps a tensor and its views in step.

Note [Views and writes]: a view with a rule is made of views of the parts, so torch carries a write from one to the
others. Only the wrappers' links to the graph go out of date, and `written` renews them. A view or a write without a
rule needs the whole tensor. Then the tensor that owns the memory is gathered, each of its views is made again from the
result, and from then on each wrapper stands for its ordinary twin, `kept`.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress

import torch
from torch import Tensor

from lockstep.messages import UsageError
from lockstep.sharding.moves import gather
from lockstep.sharding.tensor import Rejoin, Sharded, in_function, natively, open_parts
from lockstep.sharding.world import user_line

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


def keep_whole(x: Sharded, value: Tensor | None = None) -> Tensor:
    """Make the tensor ordinary for good, with all that shares its memory. `value` is its root's, if that is known."""
    if x.kept is None:
        root = root_of(x)
        root.cut.world.origin = hash((root.cut.world.origin, root.origin))
        inference = root.parts[0].is_inference()
        with torch.inference_mode(inference), torch.set_grad_enabled(not inference):
            for member in list(family(root)):
                _keep(member, value)
    return settled(x)


def _keep(x: Sharded, value: Tensor | None) -> None:
    if x.unsettled:
        open_parts(x)
    if x.source is None:
        kept = gather(x, value if value is None or value.is_inference() == x.parts[0].is_inference() else value.clone())
    else:
        source, replay = x.source
        with natively():
            tracked = x.requires_grad
        with torch.set_grad_enabled(tracked and not x.opened):
            kept = replay(source.kept if tracked and not x.opened else source.kept.detach())  # type: ignore[arg-type,union-attr]
        x.bypassed = kept.requires_grad
        if tracked and not x.bypassed:
            kept = gather(x, kept)
    for hook in x.hooks if x.bypassed else ():
        hook.watch_twin(kept)
    x.kept, x.unsettled = kept, True
    x.kept_version = x.linked_version = version(kept)
    with natively():
        x.link = x.grad_fn


def version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def settled(x: Sharded) -> Tensor:
    """What a function should get in place of a tensor that is `unsettled`."""
    kept = x.kept
    if in_function():
        if kept is not None and kept.requires_grad and version(kept) != x.linked_version:
            raise UsageError(
                f"The custom Function at {user_line()} got a tensor that was changed through a view of some of its "
                "rows. Pass it lockstep.gather_rows(tensor)."
            )
        return x if kept is None else kept
    if kept is None:
        x.unsettled = False
        open_parts(x)
        return x
    with natively():
        tracked, node = x.requires_grad, x.grad_fn
    if tracked and (node is not x.link or not kept.requires_grad):  # a custom Function has made or changed it
        open_parts(x)
        with torch.enable_grad():
            x.kept = gather(x, kept.detach())
        x.kept_version = x.linked_version = version(kept)
    elif version(kept) != x.linked_version:
        _relink(x, [kept])
        x.linked_version = version(kept)
    return x.kept  # type: ignore[return-value]


def written(x: Sharded) -> None:
    """Call after a write to a tensor's parts, or to its twin."""
    if in_function():
        written_outside(x)
    elif x.kept is not None:
        for member in family(root_of(x)):
            settled(member)
    elif torch.is_grad_enabled() and x.parts[0].requires_grad:
        for member in family(root_of(x)):
            _relink(member, member.parts)


def _relink(x: Sharded, parts: list[Tensor]) -> None:
    with natively(), torch.enable_grad():
        if parts[0].requires_grad and not (x.requires_grad and x.is_leaf):
            with suppress(RuntimeError):  # torch refuses some views once their base has changed, and will again
                Rejoin.apply(x, *parts)
                x.opened, x.link = False, x.grad_fn


def written_outside(x: Sharded) -> None:
    """The Function may mark the tensor dirty, which autograd records on its wrapper alone."""
    with natively():
        tracked = [member for member in family(root_of(x)) if member.grad_fn is not None]
        for member in family(root_of(x)):
            member.unsettled, member.link = True, member.grad_fn
            member.linked_version = 0 if member.kept is None else version(member.kept)
    if len(tracked) > 1:
        raise UsageError(
            f"The custom Function at {user_line()} writes to a tensor that shares its memory with another. "
            "Pass it a clone."
        )
