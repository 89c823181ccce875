"""Sums and gathers the shards' values, without autograd. collectives.py makes these differentiable.

A rank runs the same few operators for each, however many ranks there are.
"""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep.sharding.lines import user_line
from lockstep.sharding.mesh import Mesh, Partition

ALIGNMENT = 16  # bytes, the size of the widest number


class GatherSpec(NamedTuple):
    """One tensor to be gathered."""

    local_shards: Sequence[Tensor]
    shard_dim: int
    partition: Partition
    order: Sequence[int] | None = None  # of the result's dimensions in memory; None is contiguous

    @property
    def mesh(self) -> Mesh:
        return self.partition.mesh

    def new_whole(self) -> Tensor:
        """Memory for the result."""
        like = self.local_shards[0]
        shape = list(like.shape)
        shape[self.shard_dim] = self.partition.length
        order = tuple(self.order or range(like.ndim))
        return torch.empty_permuted(shape, order, dtype=like.dtype, device=like.device)


class _Slot(NamedTuple):
    """Where a rank's rows of one tensor lie in its message. There is room for as many as any rank has."""

    start: int
    dtype: torch.dtype
    shape: torch.Size  # with the shard dimension first

    @property
    def stop(self) -> int:
        return self.start + self.shape.numel() * self.dtype.itemsize

    def within(self, messages: Tensor) -> Tensor:
        """Of one message, or of a row for each rank."""
        return messages[..., self.start : self.stop].view(self.dtype).view(*messages.shape[:-1], *self.shape)


@torch.no_grad()
def all_reduce(mesh: Mesh, terms: Sequence[Tensor], line: str = "") -> Tensor:
    """The sum over all shards, in memory of its own. `terms` has one for each local shard."""
    mesh.sync.check_unsealed()
    first = terms[0]
    terms = [term.to(first.device) for term in terms]
    if mesh.peers is None:
        return reduce(torch.add, terms)
    if first.is_sparse:
        by_rank = mesh.sync.all_gather_object(terms, line)
        return reduce(torch.add, [term.to(first.device) for of_rank in by_rank for term in of_rank])
    mesh.sync.announce(("sum", first.dtype, first.is_cpu), line, first.numel())
    if mesh.ordered:
        return mesh.peers.sum_in_order(terms)
    with torch.inference_mode(False):  # the backend's own thread may not write to inference tensors
        result = torch.empty_like(first, memory_format=torch.contiguous_format)
    wait = mesh.peers.start_sum(result.copy_(reduce(torch.add, terms)))
    wait()
    return result


@torch.no_grad()
def all_gather_terms(mesh: Mesh, terms: Sequence[Tensor], line: str = "") -> Tensor:
    """All shards' terms, stacked. `terms` has a contiguous one for each local shard, and all have one shape."""
    first = terms[0]
    if mesh.peers is None or mesh.peers.size != mesh.shard_count:
        return all_gather([GatherSpec([term[None] for term in terms], 0, mesh.even(mesh.shard_count))], line)[0]
    mesh.sync.announce(("terms", first.dtype, first.is_cpu), line, first.numel())
    return mesh.peers.all_gather(first)


def all_gather_numbers(mesh: Mesh, numbers: list[list[int]], device: torch.device) -> list[list[int]]:
    """Every shard's list, from those of the local shards. They travel by the backend of this device."""
    mesh.sync.check_unsealed()
    if mesh.peers is None:
        return numbers
    return all_gather_terms(mesh, torch.tensor(numbers, device=device).unbind()).tolist()


@torch.no_grad()
def all_gather(specs: Sequence[GatherSpec], line: str = "", is_agreed: bool = False) -> list[Tensor]:
    """The whole values of tensors on one device, by one collective.

    is_agreed: the ranks have just exchanged which tensors these are, so there is no need to announce them.
    """
    mesh = specs[0].mesh
    mesh.sync.check_unsealed()
    try:
        if mesh.peers is None:
            results = [assemble(spec.local_shards, spec) for spec in specs]
        elif len(specs) == 1 and specs[0].partition.owner is not None and not is_agreed:
            results = [_from_owner(specs[0], line)]
        else:
            results = _from_peers(specs, line, is_agreed)
    except torch.OutOfMemoryError as error:
        error.add_note(f"The line at {user_line()} needs the whole batch on one device. See docs/performance.md.")
        raise
    mesh.batch.gathered += sum(each.numel() for each in results)
    return results


def assemble(shards: Sequence[Tensor], spec: GatherSpec) -> Tensor:
    """The whole tensor, from all of its shards."""
    whole = spec.new_whole()
    shards = [shard.to(whole.device) for shard in shards]
    if spec.partition.in_order:
        torch._foreach_copy_(whole.split(spec.partition.extents, spec.shard_dim), shards)
        return whole
    places = spec.partition.table(_places_in_shards, whole.device)
    return whole.copy_(torch.cat(shards, spec.shard_dim).index_select(spec.shard_dim, places))


def _from_owner(spec: GatherSpec, line: str) -> Tensor:
    """For a tensor that one shard has all of."""
    mesh = spec.mesh
    owner = spec.partition.owner
    assert mesh.peers is not None and owner is not None
    source = next(rank for rank, shard_ids in enumerate(mesh.ids_by_rank) if owner in shard_ids)
    whole = spec.new_whole()
    slot = _Slot(0, whole.dtype, whole.shape)
    size = mesh.sync.announce(("broadcast", source, whole.is_cpu), line, _aligned(slot.stop), may_pad=True)
    message = _new_message(size, whole.device)
    if source == mesh.peers.rank:
        slot.within(message).copy_(spec.local_shards[mesh.local_ids.index(owner)])
    mesh.peers.broadcast_bytes(message, source)
    return whole.copy_(slot.within(message))


def _from_peers(specs: Sequence[GatherSpec], line: str, is_agreed: bool) -> list[Tensor]:
    """The tensors travel as bytes, so any dtypes can share a collective."""
    mesh = specs[0].mesh
    assert mesh.peers is not None
    device = specs[0].local_shards[0].device
    slots = []
    size = 0
    for spec in specs:
        like = spec.local_shards[0].movedim(spec.shard_dim, 0)
        slots.append(_Slot(size, like.dtype, torch.Size([max(_rows_by_rank(spec.partition)), *like.shape[1:]])))
        size = _aligned(slots[-1].stop)
    if not is_agreed:
        size = mesh.sync.announce(("gather", device.type), line, size, may_pad=True)

    message = _new_message(size, device)
    for spec, slot in zip(specs, slots, strict=True):
        start = 0
        for shard, extent in zip(spec.local_shards, spec.partition.local_extents, strict=True):
            slot.within(message).narrow(0, start, extent).copy_(shard.movedim(spec.shard_dim, 0))
            start += extent
    messages = mesh.peers.all_gather(message)

    results = []
    for spec, slot in zip(specs, slots, strict=True):
        rows = slot.within(messages).flatten(0, 1)
        if not spec.partition.in_order or len(rows) != spec.partition.length:
            rows = rows.index_select(0, spec.partition.table(_places_in_messages, device))
        results.append(spec.new_whole().copy_(rows.movedim(0, spec.shard_dim)))
    return results


def _aligned(size: int) -> int:
    return max(size + -size % ALIGNMENT, ALIGNMENT)


def _new_message(size: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # the backend's own thread may not write to inference tensors
        return torch.zeros(size, dtype=torch.uint8, device=device)


def _rows_by_rank(partition: Partition) -> list[int]:
    return [sum(partition.extents[shard_ids.start : shard_ids.stop]) for shard_ids in partition.mesh.ids_by_rank]


def _places_in_shards(partition: Partition) -> Tensor:
    """For each row of the whole, its number among the rows of all shards, end to end."""
    return partition.positions().argsort()


def _places_in_messages(partition: Partition) -> Tensor:
    """The same where each rank's rows are padded to the length of the longest."""
    rows = torch.tensor(_rows_by_rank(partition), device="cpu")
    is_row = torch.arange(int(rows.max()), device="cpu") < rows[:, None]
    return is_row.flatten().nonzero()[:, 0][_places_in_shards(partition)]
