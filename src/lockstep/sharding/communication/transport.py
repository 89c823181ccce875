"""Sums and gathers the shards' values, without autograd. collectives.py makes these differentiable.

A rank runs the same few operators for each collective, however many ranks there are. A `line` argument is the user's
line that an error should name.
"""

from collections.abc import Sequence
from functools import reduce
from itertools import chain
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
        """An empty tensor for the result."""
        like = self.local_shards[0]
        shape = list(like.shape)
        shape[self.shard_dim] = self.partition.length
        order = tuple(self.order or range(like.ndim))
        return torch.empty_permuted(shape, order, dtype=like.dtype, device=like.device)


class _Slot(NamedTuple):
    """Where a rank's rows of one tensor lie in its message. There is room for as many as any rank has."""

    start: int  # in bytes
    dtype: torch.dtype
    shape: torch.Size  # with the shard dimension first

    @property
    def stop(self) -> int:
        return self.start + self.shape.numel() * self.dtype.itemsize

    def within(self, messages: Tensor) -> Tensor:
        """This slot as a view of one message, or of a stack with a message for each rank."""
        elements = messages[..., self.start : self.stop].view(self.dtype)
        return elements.view(*messages.shape[:-1], *self.shape)


@torch.no_grad()
def all_reduce(mesh: Mesh, terms: Sequence[Tensor], line: str = "") -> Tensor:
    """The sum over all shards, in memory of its own. `terms` has one for each local shard."""
    mesh.sync.check_unsealed()
    first = terms[0]
    terms = [term.to(first.device) for term in terms]
    if mesh.peers is None:
        return reduce(torch.add, terms)
    if first.is_sparse:  # the terms differ in size, so they travel as objects
        all_terms = chain.from_iterable(mesh.sync.all_gather_object(terms, line))
        return reduce(torch.add, [term.to(first.device) for term in all_terms])
    mesh.sync.announce(("sum", first.dtype, first.is_cpu), line, first.numel())
    if mesh.ordered:
        return mesh.peers.all_reduce_in_order(terms)
    with torch.inference_mode(False):  # the backend's own thread may not write to inference tensors
        result = torch.empty_like(first, memory_format=torch.contiguous_format)
    result.copy_(reduce(torch.add, terms))
    wait = mesh.peers.all_reduce_async(result)
    wait()
    return result


@torch.no_grad()
def all_gather_terms(mesh: Mesh, terms: Sequence[Tensor], line: str = "") -> Tensor:
    """All shards' terms, stacked. `terms` has a contiguous one for each local shard, and all have one shape."""
    first = terms[0]
    if mesh.peers is None or mesh.peers.size != mesh.shard_count:
        one_row_each = GatherSpec([term[None] for term in terms], 0, mesh.even(mesh.shard_count))
        return all_gather([one_row_each], line)[0]
    # Each rank has one shard, so the backend's result needs no rearranging.
    mesh.sync.announce(("terms", first.dtype, first.is_cpu), line, first.numel())
    return mesh.peers.all_gather(first)


def all_gather_numbers(mesh: Mesh, numbers: list[list[int]], device: torch.device) -> list[list[int]]:
    """Every shard's list, from those of the local shards. They travel by the backend of this device."""
    mesh.sync.check_unsealed()
    if mesh.peers is None:
        return numbers
    terms = torch.tensor(numbers, device=device).unbind()
    return all_gather_terms(mesh, terms).tolist()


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
            results = [_broadcast_from_owner(specs[0], line)]
        else:
            results = _all_gather_bytes(specs, line, is_agreed)
    except torch.OutOfMemoryError as error:
        error.add_note(f"The line at {user_line()} needs the whole batch on one device. See docs/performance.md.")
        raise
    mesh.batch.gathered += sum(result.numel() for result in results)
    return results


def assemble(shards: Sequence[Tensor], spec: GatherSpec) -> Tensor:
    """The whole tensor, from all of its shards."""
    whole = spec.new_whole()
    shards = [shard.to(whole.device) for shard in shards]
    if spec.partition.in_order:
        torch._foreach_copy_(whole.split(spec.partition.extents, spec.shard_dim), shards)
        return whole
    indices = spec.partition.table(_indices_in_shards, whole.device)
    end_to_end = torch.cat(shards, spec.shard_dim)
    return whole.copy_(_index_select(end_to_end, spec.shard_dim, indices))


def _broadcast_from_owner(spec: GatherSpec, line: str) -> Tensor:
    """The whole of a tensor that one shard has all of. See Note [Rows that one shard owns]."""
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


def _all_gather_bytes(specs: Sequence[GatherSpec], line: str, is_agreed: bool) -> list[Tensor]:
    """Each rank sends one message of bytes with a slot for each tensor, so any dtypes can share a collective."""
    mesh = specs[0].mesh
    assert mesh.peers is not None
    device = specs[0].local_shards[0].device
    slots = []
    size = 0
    for spec in specs:
        slot = _slot_for(spec, start=size)
        slots.append(slot)
        size = _aligned(slot.stop)
    if not is_agreed:
        size = mesh.sync.announce(("gather", device.type), line, size, may_pad=True)

    message = _new_message(size, device)
    for spec, slot in zip(specs, slots, strict=True):
        _pack(spec, slot, message)
    messages = mesh.peers.all_gather(message)
    return [_unpack(spec, slot, messages, device) for spec, slot in zip(specs, slots, strict=True)]


def _slot_for(spec: GatherSpec, start: int) -> _Slot:
    shard = spec.local_shards[0].movedim(spec.shard_dim, 0)
    most_rows = max(_rows_by_rank(spec.partition))
    return _Slot(start, shard.dtype, torch.Size([most_rows, *shard.shape[1:]]))


def _pack(spec: GatherSpec, slot: _Slot, message: Tensor) -> None:
    """Copy the local shards into their slot, end to end."""
    start = 0
    for shard, extent in zip(spec.local_shards, spec.partition.local_extents, strict=True):
        slot.within(message).narrow(0, start, extent).copy_(shard.movedim(spec.shard_dim, 0))
        start += extent


def _unpack(spec: GatherSpec, slot: _Slot, messages: Tensor, device: torch.device) -> Tensor:
    """The whole tensor, from its slot in every rank's message."""
    rows = slot.within(messages).flatten(0, 1)
    has_padding = len(rows) != spec.partition.length
    if has_padding or not spec.partition.in_order:
        rows = _index_select(rows, 0, spec.partition.table(_indices_in_messages, device))
    return spec.new_whole().copy_(rows.movedim(0, spec.shard_dim))


def _index_select(x: Tensor, dim: int, indices: Tensor) -> Tensor:
    """Older releases of torch have no kernel for the wider unsigned types, so their bits are moved as signed ones."""
    signed = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}.get(x.dtype)
    if signed is None:
        return x.index_select(dim, indices)
    return x.view(signed).index_select(dim, indices).view(x.dtype)


def _aligned(size: int) -> int:
    """The size, rounded up to a multiple of `ALIGNMENT` that is not 0."""
    padding = -size % ALIGNMENT
    return max(size + padding, ALIGNMENT)


def _new_message(size: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # the backend's own thread may not write to inference tensors
        return torch.zeros(size, dtype=torch.uint8, device=device)


def _rows_by_rank(partition: Partition) -> list[int]:
    return [sum(partition.extents[shard_ids.start : shard_ids.stop]) for shard_ids in partition.mesh.ids_by_rank]


def _indices_in_shards(partition: Partition) -> Tensor:
    """For each row of the whole, its index among the rows of all shards, end to end."""
    return partition.positions().argsort()


def _indices_in_messages(partition: Partition) -> Tensor:
    """The same where each rank's rows are padded to the length of the longest."""
    rows = torch.tensor(_rows_by_rank(partition), device="cpu")
    is_real_row = torch.arange(int(rows.max()), device="cpu") < rows[:, None]
    real_rows = is_real_row.flatten().nonzero()[:, 0]
    return real_rows[_indices_in_shards(partition)]
