"""Defers the all-reduce while gradients accumulate over several batches, as DDP's `no_sync` does.

Each rank keeps its own sums meanwhile. Between backward passes such a weight's `grad` is a `PendingGradient`, and any
use of one has the ranks all-reduce them all. So code that looks at a gradient early still sees the true one.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from lockstep.sharding.communication import transport
from lockstep.sharding.mesh import Mesh


class PendingGradient(Tensor):
    """Stands for a weight's gradient that has not been all-reduced yet. It has no memory of its own."""

    owner: "Accumulation"
    weight: Tensor
    label: str  # names it for a debugger, and is the same on every rank
    own: Tensor  # this rank's term
    replicated: Tensor | None  # what has reached the weight by other ways. After the all-reduce, the whole gradient.

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: tuple[type, ...],
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        owner = next(x for x in tree_leaves((args, kwargs)) if type(x) is PendingGradient).owner
        mesh = owner.mesh
        if mesh.batch.in_step:
            owner.all_reduce()
        elif owner.waiting and mesh.batch.peek is None:
            # This rank may be alone here, so it asks the others to join in. See Note [Outside a step].
            assert mesh.peers is not None
            mesh.peers.request("gradients", None)
        args, kwargs = tree_map_only(PendingGradient, _value_of, (args, kwargs))
        return func(*args, **kwargs)

    __torch_dispatch__ = __torch_function__  # type: ignore[assignment]


def _value_of(gradient: PendingGradient) -> Tensor | None:
    """Return the whole gradient. A debugger reads the other ranks' terms, and leaves the gradient pending."""
    peek = gradient.owner.mesh.batch.peek
    if peek is None or not any(gradient is each for each in gradient.owner.waiting):
        return gradient.replicated
    total = reduce(torch.add, peek(gradient.label, [gradient.own]))
    if gradient.replicated is None:
        return total
    return total + gradient.replicated


class Accumulation:
    """This rank's terms of the weights' gradients, from the batches since the last all-reduce."""

    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self.waiting: list[PendingGradient] = []  # between backward passes
        self.terms: dict[Tensor, Tensor] = {}  # during a backward pass: the same terms, by weight
        self.defers = False  # whether the running pass adds to them, or sends them along with its own
        self._pass_count = 0

    @contextmanager
    def backward(self, last: bool) -> Iterator[None]:
        """Wrap a backward pass into the weights' `grad`. After the `last`, those are replicated tensors."""
        for gradient in self._take_waiting():
            gradient.weight.grad = gradient.replicated
            self.terms[gradient.weight] = gradient.own
        self.defers = not last
        self._pass_count += 1
        try:
            yield
        finally:
            terms = self.terms
            self.terms = {}
            self.defers = False
        for index, (weight, term) in enumerate(terms.items()):
            self._leave_pending(weight, term, label=f"gradient {index} of pass {self._pass_count}")
        if last:
            self.all_reduce()  # those of weights that the last batch did not use

    def _leave_pending(self, weight: Tensor, term: Tensor, label: str) -> None:
        gradient = Tensor._make_wrapper_subclass(
            PendingGradient, weight.shape, dtype=weight.dtype, device=weight.device
        )
        vars(gradient).update(owner=self, weight=weight, label=label, own=term, replicated=weight.grad)
        self.waiting.append(gradient)
        weight.grad = gradient

    def add(self, weight: Tensor, terms: list[Tensor]) -> list[Tensor] | None:
        """Take a weight's gradients from the local shards. Returns those that are to be sent now, if any."""
        earlier = self.terms.pop(weight, None)
        if earlier is not None:
            terms = [reduce(Tensor.add_, terms, earlier)]
        if not self.defers:
            return terms
        first, *others = terms
        if earlier is None:
            first = first.clone()  # autograd may have given the same gradient to another tensor
        self.terms[weight] = reduce(Tensor.add_, others, first)
        return None

    def all_reduce(self, *_: object) -> None:
        """Give each weight with a pending gradient its whole one. All ranks call this together."""
        with self.mesh.sync.aside(), torch.no_grad():
            for index, gradient in enumerate(self._take_waiting()):
                self.mesh.sync.begin_op(index)
                total = transport.all_reduce(self.mesh, [gradient.own], "the sum of accumulated gradients")
                if gradient.replicated is not None:
                    total += gradient.replicated
                # Laid out as the weight is, which fused optimizers take for granted.
                gradient.replicated = torch.empty_like(gradient.weight).copy_(total)
                gradient.weight.grad = gradient.replicated

    def _take_waiting(self) -> list[PendingGradient]:
        """Return the pending gradients, without those that `zero_grad` discarded."""
        waiting = self.waiting
        self.waiting = []
        return [gradient for gradient in waiting if gradient.weight.grad is gradient]
