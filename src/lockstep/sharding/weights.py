"""Spreads the weights by buckets, whose sums travel while the backward pass goes on.

A bucket is two nodes in the graph. `_Start` runs as soon as its weights' gradients exist, and starts their all-reduce.
`_Wait` runs at the end of the pass, and hands the sums to the weights.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, reduce
from typing import Any

import torch
from torch import Tensor

from lockstep.sharding import moves, strides
from lockstep.sharding.accumulation import Accumulation
from lockstep.sharding.tensor import Parts
from lockstep.sharding.world import World

# The first layers' sum starts last, and nothing hides its time. So a model gets many buckets, within limits.
BUCKETS, LEAST_BUCKET_BYTES, BUCKET_BYTES = 16, 4 * 2**20, 25 * 2**20
ALIGNMENT = 64  # CUDA kernels add in another order when a tensor is not aligned


class Weights:
    """`groups` never share a bucket, so that a backward pass for one optimizer does not run another's layers."""

    def __init__(self, world: World, groups: Iterable[Sequence[Tensor]]) -> None:
        self.world = world
        self.buckets = [bucket for group in groups for bucket in _buckets(group)]
        self._places = {id(weight): at for at, bucket in enumerate(self.buckets) for weight in bucket}
        self._numbers = {key: number for number, key in enumerate(self._places)}
        self._spread: dict[int, Parts] = {}
        self.agreed: set[int] = set()  # ids of the weights whose gradients are sums over all shards
        self.accumulation = Accumulation(world)
        self._flats: dict[int, Tensor] = {}
        self.greeted = -1  # the last backward pass that began with a handshake

    def forget(self) -> None:
        """Call after each batch."""
        self._spread.clear()
        self.agreed.clear()

    def flat_for(self, number: int, like: Tensor, length: int) -> Tensor:
        """A bucket's memory. The last step's serves again, unless someone still holds one of its gradients."""
        flat = self._flats.get(number)
        if flat is None or (flat.dtype, len(flat)) != (like.dtype, length) or _is_shared(flat):
            flat = self._flats[number] = like.new_empty(length)
        return flat.detach()

    def spread(self, weight: Tensor) -> Parts | None:
        """None for any other tensor, and for a weight with hooks, which would also run when it is not used."""
        key, world = id(weight), self.world
        if key not in self._places:
            return None
        world.origin = hash((world.origin, self._numbers[key]))
        self.agreed.add(key)
        if _has_hooks(weight):
            return None
        parts = self._spread.get(key)
        if parts is None or not parts[0].is_set_to(weight) or (world.copies and parts.version != weight._version):  # type: ignore[attr-defined]
            self._open(self._places[key])
        return self._spread[key]

    def _open(self, number: int) -> None:
        world = self.world
        members = [each for each in self.buckets[number] if each.requires_grad and not _has_hooks(each)]
        waits: list[Callable[[], None]] = []
        waited = _Wait.apply(waits, *members)
        aliases = _Start.apply(self, number, waits, members, *waited)
        # Autograd runs the ready node with the highest number first.
        waited[0].grad_fn._set_sequence_nr(0)
        aliases[0].grad_fn._set_sequence_nr(2**62 + number)
        world.trail = hash((world.trail, number))
        for at, weight in enumerate(members):
            self._spread[id(weight)] = parts = Parts(aliases[at :: len(members)])
            parts.version = weight._version  # type: ignore[attr-defined]


def _is_shared(tensor: Tensor) -> bool:
    """The tensor and the storage's Python object are two users."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2


def _has_hooks(weight: Tensor) -> bool:
    return bool(weight._backward_hooks or weight._post_accumulate_grad_hooks)


def _buckets(weights: Sequence[Tensor]) -> list[list[Tensor]]:
    buckets: list[list[Tensor]] = []
    sizes = {weight: weight.numel() * weight.itemsize for weight in weights if not torch.nn.parameter.is_lazy(weight)}
    room, size = 0, min(max(sum(sizes.values()) // BUCKETS, LEAST_BUCKET_BYTES), BUCKET_BYTES)
    for weight in sizes:
        if room <= 0 or (weight.dtype, weight.device) != (buckets[-1][0].dtype, buckets[-1][0].device):
            room = size if buckets else LEAST_BUCKET_BYTES // 4
            buckets.append([])
        buckets[-1].append(weight)
        room -= sizes[weight]
    return buckets


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, waits: list, *weights: Tensor) -> tuple:
        ctx.set_materialize_grads(False)
        ctx.waits = waits
        return tuple([weight.detach() for weight in weights])

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple:
        while ctx.waits:
            ctx.waits.pop()()
        return None, *gradients


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, owner: Weights, number: int, waits: list, members: list, *weights: Tensor) -> tuple:
        ctx.set_materialize_grads(False)
        ctx.owner, ctx.number, ctx.waits, ctx.members = owner, number, waits, members
        homes = owner.world.homes(weights[0].device)
        aliases = [(weight.detach(), home) for home in homes for weight in weights]
        return tuple([alias.to(home) if owner.world.copies else alias for alias, home in aliases])

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple:
        world: World = ctx.owner.world
        count = len(gradients) // len(world.mine)
        terms = {at: each for at in range(count) if (each := moves.filled(gradients[at::count], world))}
        world.origin = hash(tuple(terms))
        alone = [at for at, each in terms.items() if not world.peers or each[0].is_sparse or each[0].requires_grad]
        sums = {at: moves.add_up(world, terms.pop(at), "the backward pass") for at in alone}
        accumulation = ctx.owner.accumulation
        for at in list(terms):
            if (earlier := accumulation.own.pop(ctx.members[at], None)) is not None:
                terms[at] = [reduce(Tensor.add_, terms[at], earlier)]
            if accumulation.keeps:  # a copy, since autograd may have given the same gradient to another tensor
                first, *others = terms.pop(at)
                accumulation.own[ctx.members[at]] = reduce(
                    Tensor.add_, others, first.clone() if earlier is None else first
                )
        if terms:
            sums.update(zip(terms, _start_sum(ctx.owner, ctx.number, list(terms.values()), ctx.waits), strict=True))
        return None, None, None, None, *[sums.get(at) for at in range(count)]


@cache
def _contiguous_strides(shape: torch.Size) -> tuple[int, ...]:
    return strides.dense(shape, range(len(shape)))


def _start_sum(owner: Weights, number: int, terms: list[list[Tensor]], waits: list) -> list[Tensor]:
    """Views of one flat tensor, which holds the sums once `waits` have been called."""
    world, places, length = owner.world, [], 0
    assert world.peers is not None
    # One handshake for each pass is enough, and more would queue behind the buckets on a slow link.
    if owner.greeted != (task := torch._C._current_graph_task_id()):
        owner.greeted = task
        world.meet(line="the backward pass")
    for first, *_ in terms:
        places.append((first.shape, _contiguous_strides(first.shape), length))
        length += first.numel() + -first.numel() % ALIGNMENT

    def packed(tensors: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        flat = owner.flat_for(number, tensors[0], length)
        torch._foreach_copy_(views := [flat.as_strided(*place) for place in places], list(tensors))
        return flat, views

    if world.ordered:
        flat = world.peers.sum_in_order([packed(of_shard)[0] for of_shard in zip(*terms, strict=True)])
        return [flat.as_strided(*place) for place in places]
    flat, views = packed([reduce(torch.add, each) for each in terms])
    waits.append(world.peers.start_sum(flat))
    return views
