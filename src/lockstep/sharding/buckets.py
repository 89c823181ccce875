"""Packs many tensors into a few flat ones, since a copy or a collective has a price however small it is."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

ALIGNMENT = 64  # in elements. CUDA kernels add in another order when a tensor is not aligned.


class Bucket:
    """Where some tensors of one dtype lie in a flat tensor.

    members: their indices in the caller's list. Each has a shape, and strides that leave no gaps.
    """

    def __init__(
        self, members: Sequence[int], shapes: Sequence[torch.Size], strides: Sequence[tuple[int, ...]]
    ) -> None:
        self.members = members
        self.length = 0  # of the flat tensor
        self._shapes = shapes
        self._strides = strides
        self._offsets: list[int] = []
        for shape in shapes:
            self._offsets.append(self.length)
            self.length += shape.numel()
            self.length += -self.length % ALIGNMENT

    def views(self, flat: Tensor) -> list[Tensor]:
        """Return each member's view of the flat tensor."""
        return list(map(flat.as_strided, self._shapes, self._strides, self._offsets))

    def fill(self, flat: Tensor, values: Sequence[Tensor]) -> list[Tensor]:
        """Copy a value for each member into the flat tensor, and return their views of it."""
        views = self.views(flat)
        torch._foreach_copy_(views, list(values))
        return views

    @torch.no_grad()
    def pack(self, tensors: Sequence[Tensor], device: torch.device) -> tuple[Tensor, dict[int, Tensor]]:
        """Return a new flat tensor with copies of the members of `tensors`, and their views of it by index."""
        values = [tensors[index] for index in self.members]
        flat = torch.empty(self.length, dtype=values[0].dtype, device=device)
        views = self.fill(flat, values)
        return flat, dict(zip(self.members, views, strict=True))


def assign(tensors: Sequence[Tensor], size: float, first_size: float) -> list[list[int]]:
    """Return the indices of each bucket's tensors, which are neighbours of one dtype and device.

    A bucket is closed once it holds `size` bytes, and the first once it holds `first_size`.
    """
    buckets: list[list[int]] = []
    room = 0.0
    kind = None
    for index, tensor in enumerate(tensors):
        if room <= 0 or (tensor.dtype, tensor.device) != kind:
            room = size if buckets else first_size
            kind = (tensor.dtype, tensor.device)
            buckets.append([])
        buckets[-1].append(index)
        room -= tensor.nbytes
    return buckets


def plan(tensors: Sequence[Tensor], members: Iterable[int], size: float) -> list[Bucket]:
    """Return buckets of about `size` bytes for these members of `tensors`, where their order does not matter."""
    by_kind: defaultdict[tuple[torch.dtype, torch.device], list[int]] = defaultdict(list)
    for index in members:
        by_kind[tensors[index].dtype, tensors[index].device].append(index)

    buckets = []
    for alike in by_kind.values():
        for positions in assign([tensors[index] for index in alike], size, first_size=size):
            indices = [alike[position] for position in positions]
            shapes = [tensors[index].shape for index in indices]
            strides = [_dense_strides(tensors[index]) for index in indices]
            buckets.append(Bucket(indices, shapes, strides))
    return buckets


def _dense_strides(tensor: Tensor) -> tuple[int, ...]:
    if tensor.is_contiguous():
        return tensor.stride()
    return torch.empty_like(tensor, device="meta").stride()  # keeps channels_last
