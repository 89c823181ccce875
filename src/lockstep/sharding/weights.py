"""Replicates the weights by buckets, whose sums travel while the backward pass goes on.

A bucket is two nodes in the graph. `_Start` runs as soon as its weights' gradients exist, and starts their all-reduce.
`_Wait` runs at the end of the pass, and hands the sums to the weights.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, reduce
from typing import Any

import torch
from torch import Tensor

from lockstep.sharding import collectives, strides
from lockstep.sharding.accumulation import Accumulation
from lockstep.sharding.mesh import Mesh
from lockstep.sharding.tensor import LocalShards

# The first layers' sum starts last, and nothing hides its time. So a model gets many buckets, within limits.
BUCKETS, LEAST_BUCKET_BYTES, BUCKET_BYTES = 16, 4 * 2**20, 25 * 2**20
ALIGNMENT = 64  # CUDA kernels add in another order when a tensor is not aligned


class Weights:
    """`groups` never share a bucket, so that a backward pass for one optimizer does not run another's layers."""

    def __init__(self, mesh: Mesh, groups: Iterable[Sequence[Tensor]]) -> None:
        self.mesh = mesh
        self.buckets = [bucket for group in groups for bucket in _buckets(group)]
        self._places = {id(weight): at for at, bucket in enumerate(self.buckets) for weight in bucket}
        self._numbers = {key: number for number, key in enumerate(self._places)}
        self._replicas: dict[int, LocalShards] = {}
        self.accumulation = Accumulation(mesh)
        self._flats: dict[int, Tensor] = {}
        self.greeted = -1  # the last backward pass that began with a handshake

    def forget(self) -> None:
        """Call after each batch."""
        self._replicas.clear()

    def flat_for(self, number: int, like: Tensor, length: int) -> Tensor:
        """A bucket's memory. The last step's serves again, unless someone still holds one of its gradients."""
        flat = self._flats.get(number)
        if flat is None or (flat.dtype, len(flat)) != (like.dtype, length) or _is_shared(flat):
            flat = self._flats[number] = like.new_empty(length)
        return flat.detach()

    def replicate(self, weight: Tensor) -> LocalShards | None:
        """None for any other tensor, and for a weight with hooks, which would also run when it is not used."""
        key, mesh = id(weight), self.mesh
        if key not in self._places:
            return None
        mesh.sync.extend_op(self._numbers[key])
        mesh.batch.model.agreed.add(key)
        if _has_hooks(weight):
            return None
        shards = self._replicas.get(key)
        if (
            shards is None
            or not shards[0].is_set_to(weight)
            or (mesh.spans_devices and shards.version != weight._version)  # type: ignore[attr-defined]
        ):
            self._open(self._places[key])
        return self._replicas[key]

    def _open(self, number: int) -> None:
        mesh = self.mesh
        members = [each for each in self.buckets[number] if each.requires_grad and not _has_hooks(each)]
        waits: list[Callable[[], None]] = []
        waited = _Wait.apply(waits, *members)
        aliases = _Start.apply(self, number, waits, members, *waited)
        # Autograd runs the ready node with the highest number first.
        waited[0].grad_fn._set_sequence_nr(0)
        aliases[0].grad_fn._set_sequence_nr(2**62 + number)
        mesh.sync.note_backward_collective()
        for at, weight in enumerate(members):
            self._replicas[id(weight)] = shards = LocalShards(aliases[at :: len(members)])
            shards.version = weight._version  # type: ignore[attr-defined]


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
        homes = owner.mesh.devices_for(weights[0].device)
        aliases = [(weight.detach(), home) for home in homes for weight in weights]
        return tuple([alias.to(home) if owner.mesh.spans_devices else alias for alias, home in aliases])

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple:
        mesh: Mesh = ctx.owner.mesh
        count = len(gradients) // len(mesh.local_ids)
        terms = {at: each for at in range(count) if (each := collectives.filled(gradients[at::count], mesh))}
        mesh.sync.begin_op(*terms)
        alone = [at for at, each in terms.items() if not mesh.peers or each[0].is_sparse or each[0].requires_grad]
        sums = {at: collectives.all_reduce(mesh, terms.pop(at), "the backward pass") for at in alone}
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
    mesh, places, length = owner.mesh, [], 0
    assert mesh.peers is not None
    # One handshake for each pass is enough, and more would queue behind the buckets on a slow link.
    if owner.greeted != (task := torch._C._current_graph_task_id()):
        owner.greeted = task
        mesh.sync.check_in_sync(line="the backward pass")
    for first, *_ in terms:
        places.append((first.shape, _contiguous_strides(first.shape), length))
        length += first.numel() + -first.numel() % ALIGNMENT

    def packed(tensors: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        flat = owner.flat_for(number, tensors[0], length)
        torch._foreach_copy_(views := [flat.as_strided(*place) for place in places], list(tensors))
        return flat, views

    if mesh.ordered:
        flat = mesh.peers.sum_in_order([packed(of_shard)[0] for of_shard in zip(*terms, strict=True)])
        return [flat.as_strided(*place) for place in places]
    flat, views = packed([reduce(torch.add, each) for each in terms])
    waits.append(mesh.peers.start_sum(flat))
    return views
