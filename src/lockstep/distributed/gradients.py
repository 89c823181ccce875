"""Adds up the shards' gradients, across devices and ranks."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
import torch.distributed as dist
from torch import Tensor

from lockstep.distributed import buckets, copies
from lockstep.distributed.group import Group
from lockstep.distributed.overlap import AllReduces, Overlap

Grads = list[Tensor | None]  # one per parameter; None where it was not used

BUCKET_BYTES = {"cpu": 4 * 2**20, "cuda": 25 * 2**20}  # NCCL needs larger ones to fill its links


def take(parameters: Sequence[Tensor]) -> Grads:
    grads = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    return grads


def assign(parameters: Sequence[Tensor], grads: Grads) -> None:
    """Add to what earlier batches have accumulated."""
    for parameter, grad in zip(parameters, grads, strict=False):
        if grad is not None:
            parameter.grad = grad if parameter.grad is None else parameter.grad.add_(grad)


def checksum(parameters: Sequence[Tensor]) -> Tensor | float:
    """Finite if and only if the gradients are, short of overflow. Reads no value, so it waits for no GPU."""
    grads = [grad._values() if grad.is_sparse else grad for p in parameters if (grad := p.grad) is not None]
    if not grads:
        return 0.0
    # On a GPU the norms take one kernel for all. On a CPU sums are several times faster.
    totals = [grad.sum() for grad in grads] if grads[0].is_cpu else torch._foreach_norm(grads)
    return torch.stack(totals).sum().abs()


def used(parts: Sequence[Grads]) -> int:
    """A bit for each parameter that has a gradient, and above all those, one for each whose gradient is sparse."""
    mask = 0
    for part in parts:
        for at, grad in enumerate(part):
            if grad is not None:
                mask |= (1 | grad.is_sparse << len(part)) << at
    return mask


def add(total: Grads, parts: Sequence[Grads], device: torch.device) -> Grads:
    """Add in the order given. Takes the parts over."""
    for part in parts:
        sums, terms = [], []
        for at, grad in enumerate(copies.move(part, device)):
            if grad is None:
                continue
            if (so_far := total[at]) is None:
                total[at] = grad
            elif so_far.is_sparse or grad.is_sparse:
                total[at] = _add_sparse(so_far, grad)
            else:
                sums.append(so_far)
                terms.append(grad)
        if sums:
            torch._foreach_add_(sums, terms)
    return total


def _add_sparse(first: Tensor, second: Tensor) -> Tensor:
    # Coalesced, so that the order of addition does not depend on how a tensor lies in memory.
    first, second = (each.coalesce() if each.is_sparse else each for each in (first, second))
    return second + first if first.is_sparse else first + second  # torch wants the dense one first


class Reducer:
    """Collects a rank's gradients until the optimizer needs them, then sums them over the ranks.

    For each batch every rank calls `start`, and then `reduce` or `abandon`. Without `start`, `reduce` works too, but
    nothing overlaps. With `ordered` the additions are those of one device; else see Note [Overlap].
    """

    def __init__(self, group: Group, device: torch.device, ordered: bool) -> None:
        self.group, self.device, self.ordered = group, device, ordered
        self._held: Grads = []  # this rank's, of the batches since the last optimizer step
        self._used = 0  # by any rank, in those batches
        self._factor = 1.0  # of the last batch
        self._expected = 0  # what the last optimizer step used
        self._order: list[int] = []  # in which its buckets were ready
        self._overlap: Overlap | None = None

    def start(self, parameters: Sequence[Tensor], overlap: bool) -> None:
        """`overlap` must be the same on all ranks, and is for a batch after which the optimizer steps."""
        self.abandon()
        # Once added to the held gradients, this batch's could not be given a factor of their own.
        if not overlap or self.ordered or self.group.size == 1 or (self._used and self._factor != 1):
            return
        count = len(parameters)
        plan = self._plan(parameters, _dense(self._expected | self._used, count))
        if len(plan) > 1:  # a single bucket is ready only when the backward pass is over
            places = {first: place for place, first in enumerate(self._order)}
            plan.sort(key=lambda bucket: places.get(bucket.members[0], math.inf))
            self._overlap = Overlap(self.group, parameters, plan, self._held or [None] * count)

    def last_backward(self) -> AbstractContextManager:
        """For the backward pass that completes this rank's gradients, if it runs one."""
        return nullcontext() if self._overlap is None else self._overlap.backward()

    def abandon(self) -> None:
        """Forget the batch that was started. Earlier batches of the same optimizer step are kept."""
        overlap, self._overlap = self._overlap, None
        if overlap is not None:
            overlap.wait()

    def reduce(
        self, parameters: Sequence[Tensor], parts: list[Grads], used_anywhere: int, factor: float, last: bool
    ) -> Grads:
        """The batch's gradients times `factor`, or none yet if the ranks are still accumulating.

        `used_anywhere` is the union of all ranks' `used(parts)`. The result's memory is never used again.
        """
        count = len(parameters)
        if self.group.size > 1 and self.ordered:
            return _scaled(self._in_order(parameters, parts, used_anywhere), factor)
        grads = add([None] * count, parts, self.device)
        if self.group.size == 1:
            return _scaled(grads, factor)
        early: dict[int, Tensor] = {}
        overlap, self._overlap = self._overlap, None
        if overlap is not None:
            early, self._order = overlap.finish(grads)
        self._factor = factor
        if factor != 1 and (self._used or not last):  # else it is applied to the sum
            grads, factor, early = _scaled(grads, factor), 1, {}
        self._held = add(self._held, [grads], self.device) if self._held else grads
        self._used |= used_anywhere
        if not last:
            return [None] * count
        grads, wanted, self._held, self._used = self._held, self._used, [], 0
        self._expected = wanted or self._expected
        return _scaled(self._in_buckets(parameters, grads, wanted, early), factor)

    def _plan(self, parameters: Sequence[Tensor], members: list[int]) -> list[buckets.Bucket]:
        """Backwards, which is roughly how gradients arrive."""
        return buckets.plan(parameters, reversed(members), BUCKET_BYTES[self.device.type])

    def _in_buckets(self, parameters: Sequence[Tensor], grads: Grads, wanted: int, early: dict[int, Tensor]) -> Grads:
        dense, all_reduces = _dense(wanted, len(parameters)), AllReduces(self.group)
        sums = {at: early[at] for at in dense if at in early}
        for bucket in self._plan(parameters, [at for at in dense if at not in sums]):
            flat, views = bucket.pack(grads, self.device)
            all_reduces.start(flat)
            sums |= views
        all_reduces.wait()
        sums |= self._sparse_sums([grads], wanted, len(parameters))
        # A parameter that nobody used gets no gradient, or weight decay would move it.
        return [sums.get(at) for at in range(len(parameters))]

    def _in_order(self, parameters: Sequence[Tensor], parts: list[Grads], wanted: int) -> Grads:
        """Pass the running sum from rank to rank, so that the additions are those of one device."""
        rank, last, count = self.group.rank, self.group.size - 1, len(parameters)
        flats: list[Tensor] = []
        sums: dict[int, Tensor] = {}
        for bucket in buckets.plan(parameters, _dense(wanted, count), math.inf):
            flats.append(torch.zeros(bucket.length, dtype=bucket.dtype, device=self.device))
            sums |= bucket.views(flats[-1])
        if rank > 0:
            self._pass_on(dist.irecv, flats, rank - 1)
        dense = [[grad if at in sums else None for at, grad in enumerate(part)] for part in parts]
        add([sums.get(at) for at in range(count)], dense, self.device)
        if rank < last:
            self._pass_on(dist.isend, flats, rank + 1)
        for flat in flats:
            with self.group.collective(flat):
                dist.broadcast(flat.view(torch.uint8), last)
        sums |= self._sparse_sums(parts, wanted, count)
        return [sums.get(at) for at in range(count)]

    def _pass_on(self, operation: Callable, flats: list[Tensor], peer: int) -> None:
        for flat in flats:
            with self.group.collective(flat):
                # As a batch: for a lone send, NCCL warns and connects the pair anew, with no deadline.
                for work in dist.batch_isend_irecv([dist.P2POp(operation, flat.view(torch.uint8), peer)]):
                    work.wait()

    def _sparse_sums(self, parts: list[Grads], wanted: int, count: int) -> dict:
        """Every rank gets all ranks' entries, and adds them in the shards' order."""
        members = [at for at in range(count) if wanted >> (count + at) & 1]
        if not members:
            return {}
        ranks = self.group.exchange("the sum of sparse gradients", [[part[at] for at in members] for part in parts])
        sums = add([None] * len(members), [part for theirs in ranks for part in theirs], self.device)
        return dict(zip(members, sums, strict=True))


def _dense(mask: int, count: int) -> list[int]:
    """The parameters whose gradients a mask from `used` shows to be dense."""
    mask &= ~(mask >> count)
    return [at for at in range(count) if mask >> at & 1]


def _scaled(grads: Grads, factor: float) -> Grads:
    if factor != 1 and (present := [grad for grad in grads if grad is not None]):
        torch._foreach_mul_(present, factor)
    return grads
