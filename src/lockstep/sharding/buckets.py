"""Packs many tensors into a few flat ones, since a copy or a collective has a price however small it is."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

ALIGNMENT = 64  # CUDA kernels add in another order when a tensor is not aligned


class Bucket:
    """The layout of some tensors of one dtype in a flat tensor. `members` are their places in the caller's list."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype, self.length = dtype, 0
        self.members: list[int] = []
        self._views: list[tuple] = []

    def append(self, at: int, tensor: Tensor) -> None:
        dense = tensor if tensor.is_contiguous() else torch.empty_like(tensor, device="meta")  # keeps channels_last
        self.members.append(at)
        self._views.append((tensor.shape, dense.stride(), self.length))
        self.length += math.ceil(tensor.numel() / ALIGNMENT) * ALIGNMENT

    def views(self, flat: Tensor) -> dict[int, Tensor]:
        return {at: flat.as_strided(*view) for at, view in zip(self.members, self._views, strict=True)}

    @torch.no_grad()
    def pack(self, tensors: Sequence[Tensor | None], device: torch.device) -> tuple[Tensor, dict[int, Tensor]]:
        """A new flat tensor with copies of the members, or zeros for None, and each member's view of it."""
        present = {at: tensor for at in self.members if (tensor := tensors[at]) is not None}
        allocate = torch.empty if len(present) == len(self.members) else torch.zeros
        flat = allocate(self.length, dtype=self.dtype, device=device)
        views = self.views(flat)
        if present:
            torch._foreach_copy_([views[at] for at in present], list(present.values()))
        return flat, views


def plan(tensors: Sequence[Tensor], members: Iterable[int], size: float) -> list[Bucket]:
    """Buckets for these members, in their order. One is closed when it holds `size` bytes."""
    buckets: list[Bucket] = []
    filling: dict[tuple, Bucket] = {}
    for at in members:
        tensor = tensors[at]
        kind = (tensor.dtype, tensor.device)
        if kind not in filling or filling[kind].length * tensor.itemsize >= size:
            filling[kind] = Bucket(tensor.dtype)
            buckets.append(filling[kind])
        filling[kind].append(at, tensor)
    return buckets
