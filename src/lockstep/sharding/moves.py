"""How values pass between ordinary tensors and parts. This is all that `dp` and `ddp` do differently.

Note [Moves]: there are two pairs, and in each, one move is the other's backward pass.

    add_up   a term from each shard -> their sum        spread   an ordinary tensor -> the same for each shard
    gather   the parts -> the whole                     cut_up   an ordinary tensor -> its parts

So every ordinary tensor has its true value and its true gradient on every rank. Hooks, `autograd.grad`, clipping and
manual optimisation need no code of ours. In one process a move is a sum, a `cat` or a copy to another GPU. Between
ranks it is a collective.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import is_batchedtensor, is_legacy_batchedtensor

from lockstep.messages import UsageError
from lockstep.sharding import strides
from lockstep.sharding.tensor import Join, Parts, Sharded, in_function, open_parts
from lockstep.sharding.world import Cut, World, user_line

ALIGNMENT = 16  # bytes, the size of the widest number


def add_up(world: World, terms: Sequence[Tensor], line: str = "") -> Tensor:
    return _AddUp.apply(world, line, *terms)


def spread(world: World, x: Tensor) -> Parts:
    if not (x.requires_grad and torch.is_grad_enabled()):
        return Parts([x.to(home) for home in world.homes(x.device)] if world.copies else [x] * len(world.mine))
    return (world.weights and world.weights.spread(x)) or Parts(_Spread.apply(world, x))


def gather(x: Sharded, value: Tensor | None = None) -> Tensor:
    """A whole copy. `value` is that copy, if it has been collected already."""
    return _gathered(x.parts, x.axis, x.cut, x.strides and strides.order_of(x.strides), value)


def cut_up(x: Tensor, axis: int, cut: Cut) -> Parts:
    if x.requires_grad and torch.is_grad_enabled():
        return Parts(_CutUp.apply(x, axis, cut))
    return Parts(cut.take(x, axis))


def whole(x: Any) -> Any:
    """Any value as an ordinary one, for reading."""
    if type(x) is not Sharded:
        return x
    if x.unsettled and not in_function() and x.kept is None:
        open_parts(x)
    if x.kept is not None:
        return x.kept
    x.cut.world.origin = hash((x.cut.world.origin, x.origin))
    return gather(x)


def parts_of(x: Any, axis: int | None, cut: Cut) -> Any:
    """This process's parts of any tensor. With `axis=None`, each shard gets all of it."""
    if type(x) is Sharded:
        if x.axis == axis and x.kept is None and (x.cut is cut or x.cut.runs == cut.runs):
            return x.parts
        x = whole(x)
    if not isinstance(x, Tensor):
        return x
    return spread(cut.world, x) if axis is None else cut_up(x, axis, cut)


def _gradient_parts(gradient: Tensor, axis: int, cut: Cut) -> Parts:
    _before_parts(cut.world, gradient)
    if type(gradient) is Sharded and gradient.unsettled and gradient.kept is None:
        open_parts(gradient)
    return parts_of(gradient, axis, cut)


Join.parts_of, Join.whole = staticmethod(_gradient_parts), staticmethod(whole)


def each(world: World, func: Callable, /, *args: Any, **kwargs: Any) -> list[Any]:
    """Call a function for each shard. It gets its own item of any `Parts`, and all of any other argument."""
    columns = [spread(world, whole(x)) if isinstance(x, Tensor) else x for x in args]
    if kwargs:
        named = {key: spread(world, whole(x)) if isinstance(x, Tensor) else x for key, x in kwargs.items()}
        return [
            func(
                *[x[at] if type(x) is Parts else x for x in columns],
                **{key: x[at] if type(x) is Parts else x for key, x in named.items()},
            )
            for at in range(len(world.mine))
        ]
    return [func(*[x[at] if type(x) is Parts else x for x in columns]) for at in range(len(world.mine))]


class _Move(torch.autograd.Function):
    @staticmethod
    def note(ctx: Any, world: World) -> None:
        """Remember the forward pass's place, by which ranks know that they are at the same one on the way back."""
        ctx.set_materialize_grads(False)
        ctx.world, ctx.origin, ctx.line = world, world.origin, user_line() if world.peers else ""
        world.trail = hash((world.trail, world.origin))


class _AddUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, world: World, line: str, *terms: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.world = world
        return total(world, terms, line)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple:
        _before_parts(ctx.world, gradient)
        parts = [None] * len(ctx.world.mine) if gradient is None else spread(ctx.world, whole(gradient))
        return None, None, *parts


class _Spread(_Move):
    @staticmethod
    def forward(ctx: Any, world: World, x: Tensor) -> tuple:
        _Move.note(ctx, world)
        return tuple(x.detach().to(home) for home in world.homes(x.device))

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple:
        ctx.world.origin = ctx.origin
        terms = filled(gradients, ctx.world)
        return None, terms and add_up(ctx.world, terms, ctx.line)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, box: list[Tensor], axis: int, cut: Cut, *parts: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.place = axis, cut
        return box[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple:
        parts = [None] * len(ctx.place[1].own) if gradient is None else _gradient_parts(gradient, *ctx.place)
        return None, None, None, *parts


class _CutUp(_Move):
    @staticmethod
    def forward(ctx: Any, x: Tensor, axis: int, cut: Cut) -> tuple:
        _Move.note(ctx, cut.world)
        ctx.set_materialize_grads(True)
        ctx.place = axis, cut
        return tuple(part.detach() for part in cut.take(x, axis))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple:
        ctx.world.origin = ctx.origin
        return _gathered(gradients, *ctx.place, None, None, ctx.line), None, None  # type: ignore[call-arg]


def filled(gradients: Sequence[Any], world: World) -> list[Tensor] | None:
    """With zeros for the shards that have no gradient, unless none has one."""
    if len(gradients) == 1:
        return None if gradients[0] is None else [gradients[0]]
    some = next((gradient for gradient in gradients if gradient is not None), None)
    if some is None:
        return None
    return [torch.zeros_like(some, device=world.device) if each is None else each for each in gradients]


def refuse_batched(gradient: Any) -> None:
    """A collective cannot carry vmap's hidden dimension."""
    if gradient is not None and (is_batchedtensor(gradient) or is_legacy_batchedtensor(gradient)):
        raise UsageError(f"The backward pass at {user_line()} runs under vmap. Loop over its gradients instead.")


def _before_parts(world: World, gradient: Tensor | None) -> None:
    """Every gradient reaches the parts this way, so hooks on them get ready here."""
    refuse_batched(gradient)
    for hook in world.hooks:
        hook.prepare()


def _gathered(parts: Sequence[Tensor], axis: int, cut: Cut, order: Any, value: Tensor | None, line: str = "") -> Tensor:
    if value is None:
        cut.world.meet(line=line)
        [value] = collect([(parts, axis, cut, order)])
    return _Gather.apply([value], axis, cut, *parts) if parts[0].requires_grad and torch.is_grad_enabled() else value


@torch.no_grad()
def total(world: World, terms: Sequence[Tensor], line: str = "") -> Tensor:
    """The sum over all shards, in memory of its own."""
    world.check_open()
    terms = [term.to(terms[0].device) for term in terms]
    if world.peers is None:
        return reduce(torch.add, terms)
    if terms[0].is_sparse or (terms[0].is_cpu and terms[0].nbytes <= 64):  # these travel with the handshake
        return reduce(torch.add, [term.to(terms[0].device) for own in world.meet(terms, line) for term in own])
    world.meet(line=line)
    if world.ordered:
        return world.peers.sum_in_order(terms)
    with torch.inference_mode(False):  # the backend's own thread may not write to inference tensors
        result = torch.empty_like(terms[0], memory_format=torch.contiguous_format)
    world.peers.start_sum(result.copy_(reduce(torch.add, terms)))()
    return result


@torch.no_grad()
def collect(tensors: Sequence[tuple]) -> list[Tensor]:
    """The whole values of tensors on one device, by one collective. Each is given as (parts, axis, cut, order)."""
    world = tensors[0][2].world
    try:
        everyones = _from_peers(tensors, world) if world.peers else [parts for parts, *_ in tensors]
        return [_assembled(parts, *place) for parts, (_, *place) in zip(everyones, tensors, strict=True)]
    except torch.OutOfMemoryError as error:
        error.add_note(f"The line at {user_line()} needs the whole batch on one device. See docs/performance.md.")
        raise


def _assembled(parts: Sequence[Tensor], axis: int, cut: Cut, order: Any) -> Tensor:
    result = torch.cat([part.to(parts[0].device) for part in parts], axis)
    if not cut.in_order:
        result = result.index_select(axis, cut.positions(result.device).argsort())
    return strides.laid_out(result, order) if order else result.contiguous()


def _from_peers(tensors: Sequence[tuple], world: World) -> list[list[Tensor]]:
    """Every shard's part of each tensor. They travel as bytes, so any dtypes can share a collective."""

    def shape_of(parts: Sequence[Tensor], axis: int, cut: Cut, shard: int) -> tuple:
        return *parts[0].shape[:axis], cut.extents[shard], *parts[0].shape[axis + 1 :]

    def slots(rank: int) -> tuple[list[tuple], int]:
        found, end = [], 0
        for number, (parts, axis, cut, _) in enumerate(tensors):
            for shard in world.by_rank[rank]:
                shape = shape_of(parts, axis, cut, shard)
                size = math.prod(shape) * parts[0].itemsize
                found.append((number, slice(end, end + size), parts[0].dtype, shape))
                end += size + -size % ALIGNMENT
        return found, end

    assert world.peers is not None
    layouts = [slots(rank) for rank in range(world.peers.size)]
    own, size = layouts[world.peers.rank]
    flat = tensors[0][0][0].new_zeros(size, dtype=torch.uint8)
    for (_, place, dtype, shape), part in zip(own, [part for parts, *_ in tensors for part in parts], strict=True):
        flat[place].view(dtype).view(shape).copy_(part)
    everyones: list[list[Tensor]] = [[] for _ in tensors]
    for (found, _), got in zip(layouts, world.peers.gather_tensors(flat, [size for _, size in layouts]), strict=True):
        for number, place, dtype, shape in found:
            everyones[number].append(got[place].view(dtype).view(shape))
    return everyones
