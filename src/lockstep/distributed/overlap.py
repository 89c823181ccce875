"""All-reduces that run during the backward pass.

Note [Overlap]
Only after the backward pass do the ranks know which parameters were used, whether the batch is finite and what it
weighs. So they sum on a guess, and check afterwards:

1. The guess is that the parameters of the step before are used again. All ranks make the same buckets of them.
2. In a rank's last backward pass, a bucket starts once its gradients exist and the buckets before it have started.
   It holds copies, so `.grad` stays the rank's own.
3. What has not started by the rank's next collective starts then, with zeros for missing gradients. So every rank
   issues the same collectives in the same order, even one that has no rows or ran out of memory.
4. The ranks tell each other which gradients are no longer what they sent. Those sums are thrown away, and the
   `Reducer` makes them again, along with those that the guess left out. A wrong guess costs time and nothing else.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lockstep.distributed.buckets import Bucket
from lockstep.distributed.group import Group


class AllReduces:
    """Sums over the ranks that are under way."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self._running: list[tuple[Tensor, Any]] = []

    def start(self, flat: Tensor) -> None:
        with self.group.sending(flat.nbytes):
            self._running.append((flat, dist.all_reduce(flat, async_op=True)))

    def wait(self) -> None:
        """On a GPU it is the stream that waits, not Python."""
        if self._running:
            with self.group.awaiting(self._running[0][0].device):
                for _, work in self._running:
                    work.wait()
        self._running.clear()


class Overlap:
    """One batch's early sums. `held` are this rank's gradients of earlier batches, which are sent along."""

    def __init__(
        self, group: Group, parameters: Sequence[Tensor], buckets: list[Bucket], held: Sequence[Tensor | None]
    ) -> None:
        self.group, self.parameters, self.buckets, self.held = group, parameters, buckets, held
        self._sums: dict[int, Tensor] = {}
        self._sent: dict[int, tuple[Tensor | None, int]] = {}
        self._ready: list[int] = []  # each bucket's first member, in the order in which they could have started
        self._started = 0
        self._all_reduces = AllReduces(group)
        group.overdue = self._start_the_rest

    @contextmanager
    def backward(self) -> Iterator[None]:
        missing = [{at for at in bucket.members if self.parameters[at].requires_grad} for bucket in self.buckets]

        def arrived(number: int, at: int, _parameter: Tensor) -> None:
            if missing[number] == {at}:
                self._ready.append(self.buckets[number].members[0])
            missing[number].discard(at)
            while self._started < len(missing) and not missing[self._started]:
                self._start_next()

        with ExitStack() as hooks:
            for number, members in enumerate(missing):
                for at in members:
                    hook = self.parameters[at].register_post_accumulate_grad_hook(partial(arrived, number, at))
                    hooks.callback(hook.remove)
            yield
        self._start_the_rest()

    def finish(self, grads: Sequence[Tensor | None]) -> tuple[dict[int, Tensor], list[int]]:
        """The sums that hold if these are the rank's final gradients, and the order to start in next time."""
        changed = [
            at
            for at, (sent, version) in self._sent.items()
            if grads[at] is not sent or (sent is not None and sent._version != version)
        ]
        ranks = self.group.exchange("the sum of gradients", (changed, self._ready if self.group.rank == 0 else None))
        self.wait()
        stale = {at for theirs, _ in ranks for at in theirs}
        return {at: total for at, total in self._sums.items() if at not in stale}, ranks[0][1]

    def wait(self) -> None:
        self._start_the_rest()
        self._all_reduces.wait()

    def _start_the_rest(self) -> None:
        self.group.overdue = None
        while self._started < len(self.buckets):
            self._start_next()

    @torch.no_grad()
    def _start_next(self) -> None:
        bucket = self.buckets[self._started]
        grads: list[Tensor | None] = [None] * len(self.parameters)
        for at in bucket.members:
            if (grad := self.parameters[at].grad) is not None and not grad.is_sparse:
                grads[at] = grad
        flat, views = bucket.pack(grads, self.parameters[bucket.members[0]].device)
        if earlier := {at: grad for at in bucket.members if (grad := self.held[at]) is not None}:
            torch._foreach_add_([views[at] for at in earlier], list(earlier.values()))
        self._all_reduces.start(flat)
        self._started += 1
        self._sums |= views
        for at in bucket.members:
            grad = grads[at]
            self._sent[at] = (grad, 0 if grad is None else grad._version)  # a change in place raises the version
