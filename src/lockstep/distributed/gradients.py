"""Adds up the shards' gradients, across devices and ranks."""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from lockstep.distributed.group import Group
from lockstep.messages import UsageError

Grads = list[Tensor | None]  # one per parameter; None where it was not used

ALIGNMENT = 64  # CUDA kernels add in another order when a tensor is not aligned


def take(parameters: Sequence[Tensor]) -> Grads:
    grads = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    return grads


def checksum(parameters: Sequence[Tensor]) -> Tensor | float:
    """Finite if and only if the gradients are, short of overflow."""
    grads = [p.grad._values() if p.grad.is_sparse else p.grad for p in parameters if p.grad is not None]
    if grads and not grads[0].is_cpu:
        return torch.stack(torch._foreach_norm(grads)).sum()  # one kernel for all, and no wait
    return sum(grad.sum().item().real for grad in grads)  # several times faster than a norm


def used(parts: Sequence[Grads]) -> int:
    """A bit for each parameter that has a gradient."""
    return sum(1 << at for at, grads in enumerate(zip(*parts, strict=True)) if any(g is not None for g in grads))


def add(total: Grads, parts: Sequence[Grads], device: torch.device) -> Grads:
    """Add in the order given. Takes the parts over."""
    for part in parts:
        for at, grad in enumerate(part):
            if grad is not None:
                grad, so_far = grad.to(device), total[at]
                total[at] = grad if so_far is None else so_far.add_(grad)
    return total


class Reducer:
    """Collects a rank's gradients until the optimizer needs them, then sums them over the ranks."""

    def __init__(self, group: Group, device: torch.device, ordered: bool) -> None:
        self.group, self.device, self.ordered = group, device, ordered
        self._held: Grads = []
        self._used = 0
        self._flats: dict[torch.dtype, Tensor] = {}

    def reduce(
        self, parameters: Sequence[Tensor], parts: list[Grads], used_anywhere: int, factor: float, last: bool
    ) -> Grads:
        """The batch's gradients times `factor`, or none yet if the ranks are still accumulating."""
        nothing: Grads = [None] * len(parameters)
        if self.group.size > 1 and self.ordered:
            return _scaled(self._in_order(parameters, parts, used_anywhere), factor)
        grads = _scaled(add(list(nothing), parts, self.device), factor)
        if self.group.size == 1:
            return grads
        self._held = add(self._held, [grads], self.device) if self._held else grads
        self._used |= used_anywhere
        if not last:
            return nothing
        flats, views = self._flat(parameters, self._used)
        _fill(views, self._held)
        self._held, self._used = [], 0
        for flat in flats:
            with self.group.collective(flat):
                dist.all_reduce(flat)
        return views

    def _in_order(self, parameters: Sequence[Tensor], parts: list[Grads], used_anywhere: int) -> Grads:
        """Pass the running sum from rank to rank, so that the additions are those of one device."""
        rank, last = self.group.rank, self.group.size - 1
        flats, views = self._flat(parameters, used_anywhere)
        for flat in flats:
            if rank == 0:
                flat.zero_()
            else:
                with self.group.collective(flat):
                    dist.recv(flat, rank - 1)
        add(views, parts, self.device)
        if rank < last:
            for flat in flats:
                with self.group.collective(flat):
                    dist.send(flat, rank + 1)
        for flat in flats:
            with self.group.collective(flat):
                dist.broadcast(flat, last)
        return views

    def _flat(self, parameters: Sequence[Tensor], wanted: int) -> tuple[list[Tensor], Grads]:
        """A buffer for each dtype. A parameter that nobody used gets no gradient, or weight decay would move it."""
        lengths: dict[torch.dtype, int] = {}
        offsets = {}
        for at, parameter in enumerate(parameters):
            if wanted >> at & 1:
                offsets[at] = lengths.get(parameter.dtype, 0)
                lengths[parameter.dtype] = offsets[at] + math.ceil(parameter.numel() / ALIGNMENT) * ALIGNMENT
        flats = {dtype: self._buffer(dtype, length) for dtype, length in lengths.items()}
        views = [
            flats[p.dtype].as_strided(p.shape, torch.empty_like(p, device="meta").stride(), offsets[at])
            if at in offsets
            else None
            for at, p in enumerate(parameters)
        ]
        return list(flats.values()), views

    def _buffer(self, dtype: torch.dtype, length: int) -> Tensor:
        """The last step's, unless a gradient in it is still held. On a CPU, fresh memory costs as much as the sum."""
        flat = self._flats.get(dtype)
        if flat is None or len(flat) != length or torch._C._storage_Use_Count(flat.untyped_storage()._cdata) > 2:
            flat = self._flats[dtype] = torch.zeros(length, dtype=dtype, device=self.device)
        return flat


def _fill(views: Grads, grads: Grads) -> None:
    for view, grad in zip(views, grads, strict=True):
        if grad is not None and grad.is_sparse:
            raise UsageError("ddp cannot sum sparse gradients. Build the embedding with sparse=False, or use dp.")
        if view is not None:
            view.zero_() if grad is None else view.copy_(grad)


def _scaled(grads: Grads, factor: float) -> Grads:
    return grads if factor == 1 else [None if grad is None else grad.mul_(factor) for grad in grads]
