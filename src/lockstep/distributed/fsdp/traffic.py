"""Gathers weights and sums gradients, whichever path each rank takes through the model.

Note [Rounds]
FSDP2 expects all ranks to run the same layers in the same order. If they do not, it hangs, or it silently joins slices
of two layers of one size. But a rank may have no rows, fewer shards, or a branch of its own. So every collective of
fsdp belongs to a round:

1. The ranks tell each other which block's weights they need, if any, and which gradients they have ready.
2. All take part in the gather of every block that any rank needs, and throw away those that they do not need.
3. All take part in the sum of every gradient that any rank has ready, with zeros if they have none.

A rank that is about to do anything else with the others first goes on with rounds until all of them are that far.
Ranks that run alike need the same block in each round, and pay only for the small exchange.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lockstep.distributed.group import Group

PENDING_BYTES = 64 * 2**20  # of whole gradients, above which they do not wait for the next block's round

# Newer releases of torch warn of the older names.
all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


class _OutOfStep(BaseException):
    """The other ranks are inside a collective that this one cannot join, so no handler may try the step again."""


def slice_of(whole: Tensor, group: Group) -> Tensor:
    """This rank's rows, as FSDP2 deals them out. The last ranks may get fewer, or none."""
    rows = math.ceil(len(whole) / group.size)
    return whole[group.rank * rows : (group.rank + 1) * rows]


class Traffic:
    """One rank's part in the rounds. Parameters and blocks go by their numbers."""

    def __init__(self, group: Group, device: torch.device) -> None:
        self.group, self.device = group, device
        self.blocks: list[list[int]] = []  # each one's parameters
        self.shapes: dict[int, torch.Size] = {}  # of the parameters that are sliced; the others are whole on all ranks
        self.local: dict[int, Tensor] = {}  # what this rank holds of each parameter
        self._pending: dict[int, Tensor] = {}  # whole gradients
        self._sums: dict[int, Tensor] = {}
        self._in_flight: list[tuple[Any, list[int], Tensor]] = []
        self._in_round = False
        # FSDP2 asks for a gather from a stream of its own, which does not wait for the gradients.
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def gather(self, block: int, whole: Tensor, own: Tensor) -> None:
        self._round((block, whole, own))

    def push(self, at: int, grad: Tensor) -> None:
        self._pending[at] = self._pending[at] + grad if at in self._pending else grad
        if sum(each.nbytes for each in self._pending.values()) > PENDING_BYTES:
            self._round()

    def settle(self) -> None:
        """Serve the other ranks until they settle too."""
        while not self._in_round and not self._round(settling=True):
            pass

    def take_sums(self) -> dict[int, Tensor]:
        """This rank's part of the gradients since the last call. The ranks must have settled."""
        self._finish_sums()
        sums, self._sums = self._sums, {}
        return sums

    def _round(self, need: tuple[int, Tensor, Tensor] | None = None, settling: bool = False) -> bool:
        """Returns whether all ranks are settling."""
        with self._rounding():
            own = (None if need is None else need[0], list(self._pending), settling)
            needed, ready, settled = zip(*self.group.exchange("a round of fsdp", own), strict=True)
            for block in sorted({*needed} - {None}):
                if need is not None and block == need[0]:
                    with self.group.collective(need[2]):
                        all_gather(*need[1:])
                else:
                    self._serve(block)
            if members := sorted({at for theirs in ready for at in theirs}):
                self._start_sums(members)
        return all(settled)

    @contextmanager
    def _rounding(self) -> Iterator[None]:
        self._in_round = True
        try:
            with torch.inference_mode(False), torch.no_grad(), torch.autocast(self.device.type, enabled=False):
                yield
        except torch.OutOfMemoryError as error:
            raise _OutOfStep("fsdp ran out of memory for a gather or a sum. Use smaller blocks.") from error
        finally:
            self._in_round = False

    def _on_main_stream(self) -> Any:
        return nullcontext() if self._stream is None else torch.cuda.stream(self._stream)

    def _serve(self, block: int) -> None:
        with self._on_main_stream():
            own = torch.cat([_padded(self.local[at], self._length(at)) for at in self.blocks[block]])
            with self.group.collective(own):
                all_gather(own.new_empty(self.group.size * len(own)), own)

    def _start_sums(self, members: list[int]) -> None:
        kinds: dict[tuple, list[int]] = {}
        for at in members:
            kinds.setdefault((self.local[at].dtype, at in self.shapes), []).append(at)
        with self._on_main_stream():
            self._finish_sums()  # one round's at a time, or their inputs would add up to the whole model
            for (_, is_sliced), alike in kinds.items():
                rows = self.group.size if is_sliced else 1
                grads = [self._pending.pop(at, self.local[at].new_empty(0)) for at in alike]
                padded = [_padded(grad, rows * self._length(at)) for at, grad in zip(alike, grads, strict=True)]
                sent = torch.cat([each.view(rows, -1) for each in padded], 1).view(-1)
                total = sent.new_empty(len(sent) // rows) if is_sliced else sent
                with self.group.sending(sent.nbytes):
                    work = (
                        reduce_scatter(total, sent, async_op=True)
                        if is_sliced
                        else dist.all_reduce(total, async_op=True)
                    )
                self._in_flight.append((work, alike, total))

    def _finish_sums(self) -> None:
        while self._in_flight:
            work, members, total = self._in_flight.pop(0)
            with self.group.awaiting(self.device):
                work.wait()
            for at, part in zip(members, total.split([self._length(at) for at in members]), strict=True):
                part = part[: self.local[at].numel()].view(self.local[at].shape)
                self._sums[at] = self._sums[at].add_(part) if at in self._sums else part

    def _length(self, at: int) -> int:
        """Of the longest slice, to which the others are padded."""
        if (shape := self.shapes.get(at)) is None:
            return self.local[at].numel()
        return math.ceil(shape[0] / self.group.size) * math.prod(shape[1:])


def _padded(tensor: Tensor, length: int) -> Tensor:
    flat = tensor.reshape(-1)
    return flat if len(flat) == length else torch.nn.functional.pad(flat, (0, length - len(flat)))
