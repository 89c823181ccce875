"""Packs a batch that one rank has made, so that delivery.py can send each rank its rows.

A tensor with a row for each sample is scattered, and one in a list with an item for each sample goes to that sample's
rank. All else goes to every rank. That only decides where the values lie: a step sees the whole batch either way.
"""

import io
import pickle
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from lockstep.batches.transfer.encodings import LazyEncodings
from lockstep.distributed import pickling
from lockstep.messages import UsageError
from lockstep.sharding import aliases, strides
from lockstep.sharding.memory import Geometry, has_plain_memory
from lockstep.sharding.mesh import even

SMALL_BYTES = 16 * 2**10  # a tensor up to this size is not worth a message of its own


class Route(NamedTuple):
    """How one of a batch's tensors travels."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    order: tuple[int, ...]  # of its dimensions in memory
    on_gpu: bool
    dim: int = 0
    shard_sizes: tuple[int, ...] | None = None  # along `dim`. With None, every rank gets the whole tensor.
    value: Tensor | None = None  # a small tensor travels here, inside the header


class View(NamedTuple):
    """A tensor that shares memory with another. That memory travels whole, by route number `base`."""

    base: int
    geometry: Geometry


class Header(NamedTuple):
    """What every rank gets of a batch: all but its large tensors."""

    pickled_batch: bytes  # with the number of a route in place of each tensor
    routes: list[Route | View]
    note: object

    def large_routes(self) -> dict[int, Route]:
        """Return the routes of the tensors that need a message of their own, by number."""
        return {number: each for number, each in enumerate(self.routes) if type(each) is Route and each.value is None}


class Parcel(NamedTuple):
    """A batch as its maker hands it over."""

    header: bytes  # a pickled `Header`
    tensors: dict[int, Tensor]  # the large ones, by the number of their route


def pack(data: object, rows: int, shard_count: int | None, note: object = None) -> Parcel:
    """Pack a batch of `rows` samples, with a `note` for all ranks. Without a `shard_count`, nothing is scattered."""
    pickled_batch = io.BytesIO()
    pickler = _PicklerWithoutTensors(pickled_batch, rows)
    try:
        pickler.dump(data)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise UsageError(
            f"One rank makes each batch and sends it to the others, and this one cannot be pickled ({error}). "
            "Leave that object out of the batch, or use strategy=dp."
        ) from error

    views, shared_memories = _find_views(pickler.tensors)
    routes: list[Route | View] = []
    for x in pickler.tensors:
        if id(x) in views:
            routes.append(views[id(x)])
            continue
        route = _whole_route(x)
        if route.value is None and shard_count is not None:
            route = _scattered(route, rows, shard_count, pickler.sample_of.get(id(x)))
        routes.append(route)
    routes += map(_whole_route, shared_memories)

    header = Header(pickled_batch.getvalue(), routes, note)
    tensors = pickler.tensors + shared_memories
    return Parcel(pickling.pickled(header), {number: tensors[number].cpu() for number in header.large_routes()})


def _find_views(tensors: list[Tensor]) -> tuple[dict[int, View], list[Tensor]]:
    """Return a `View` for each tensor that overlaps another, by its id, and the stretches of memory that they share.

    The stretches are tensors of bytes. Their routes are numbered after those of `tensors`.
    """
    views = {}
    memories: list[Tensor] = []
    for group in aliases.sharing_memory(tensors):
        spans = [aliases.bytes_of(x) for x in group]
        start = min(first for first, _ in spans)
        start -= start % max(x.itemsize for x in group)  # so that each offset is a whole number of elements
        length = max(stop for _, stop in spans) - start
        base = len(tensors) + len(memories)
        for x in group:
            geometry = Geometry.of(x)
            views[id(x)] = View(base, geometry._replace(offset=geometry.offset - start // x.itemsize))
        memories.append(Geometry(torch.uint8, start, (length,), (1,)).within(group[0].untyped_storage()))
    return views, memories


def _whole_route(x: Tensor) -> Route:
    """Return the route by which every rank gets all of a tensor."""
    order = tuple(range(x.ndim))
    if not x.is_contiguous() and 0 not in x.stride():  # the strides of an expanded tensor tell no order
        order = tuple(strides.order_of(x.stride()))
    route = Route(tuple(x.shape), x.dtype, order, x.is_cuda)
    if x.nbytes <= SMALL_BYTES:
        return route._replace(value=x.cpu())
    return route


def _scattered(route: Route, rows: int, shard_count: int, sample: int | None) -> Route:
    """Return the route by which each shard gets only its part, if the tensor has such parts.

    `sample` is the one that the tensor belongs to, if it is in a list with an item for each.
    """
    rows_by_shard = even(rows, shard_count)
    if rows > 1 and route.shape[0] == rows:
        return route._replace(shard_sizes=rows_by_shard)
    if sample is None:
        return route
    # The sample's shard gets all of the tensor, and the other shards get an empty part.
    owner = next(shard_id for shard_id, end in enumerate(accumulate(rows_by_shard)) if sample < end)
    dim = next(dim for dim, size in enumerate(route.shape) if size > 1)
    shard_sizes = [0] * shard_count
    shard_sizes[owner] = route.shape[dim]
    return route._replace(dim=dim, shard_sizes=tuple(shard_sizes))


class _PicklerWithoutTensors(pickling.Pickler):
    """Pickles a batch with a number in place of each tensor. Unlike a tree map, pickle finds them in any object."""

    def __init__(self, file: io.BytesIO, rows: int) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.tensors: list[Tensor] = []  # by number
        self.sample_of: dict[int, int] = {}  # by the id of a tensor in a list with an item for each sample
        self._numbers: dict[int, int] = {}  # by a tensor's id
        self._rows = rows

    def persistent_id(self, value: object) -> int | LazyEncodings | None:
        """Return what to store in place of `value`, or None to pickle it as usual. Called for each object."""
        if type(value) is Tensor:
            return self._number_of(value)
        if type(value) is list and LazyEncodings.can_stand_for(value):
            return LazyEncodings(value)
        if (type(value) is list or type(value) is tuple) and len(value) == self._rows > 1:
            for sample, item in enumerate(value):
                self.sample_of.update({id(x): sample for x in tree_leaves(item) if type(x) is Tensor})
        return None

    def _number_of(self, x: Tensor) -> int | None:
        if not has_plain_memory(x):
            return None
        if x.grad_fn is not None:
            raise UsageError(
                "A batch holds a tensor with a gradient, which cannot follow it to the other ranks. "
                "Compute that tensor in the step, or detach it."
            )
        if x.requires_grad:  # `reducer_override` takes it, and comes back here with its values
            return None
        if id(x) not in self._numbers:
            self._numbers[id(x)] = len(self.tensors)
            self.tensors.append(x)
        return self._numbers[id(x)]

    def reducer_override(self, value: object) -> pickling.Reduction:
        if type(value) is Tensor and value.requires_grad:
            return _requiring_grad, (value.detach(),)
        return super().reducer_override(value)


def _requiring_grad(x: Tensor) -> Tensor:
    return x.requires_grad_()


def unpickle_with(pickled_batch: bytes, tensors: dict[int, Tensor]) -> object:
    """Return the batch of a `Header`, with these tensors in place of the numbers of their routes."""
    return _UnpicklerWithTensors(pickled_batch, tensors).load()


class _UnpicklerWithTensors(pickle.Unpickler):
    def __init__(self, pickled_batch: bytes, tensors: dict[int, Tensor]) -> None:
        super().__init__(io.BytesIO(pickled_batch))
        self._tensors = tensors

    def persistent_load(self, key: int | LazyEncodings) -> Tensor | LazyEncodings:
        if isinstance(key, int):
            return self._tensors[key]
        return key
