"""While gradients accumulate, each rank keeps its own sums, unless something looks at them.

Between backward passes such a weight's `grad` is an `Unsummed`. Touching one has the ranks add them all up.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from lockstep.sharding.communication import transport
from lockstep.sharding.mesh import Mesh


class Unsummed(Tensor):
    owner: "Accumulation"
    weight: Tensor
    label: str  # the same on every rank
    own: Tensor  # this rank's term
    agreed: Tensor | None  # what has reached the weight by other ways, and is the same on all ranks

    @classmethod
    def __torch_function__(cls, func: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None) -> Any:
        owner = next(x for x in tree_leaves((args, kwargs)) if type(x) is Unsummed).owner
        mesh = owner.mesh
        if mesh.batch.in_step:
            owner.all_reduce()
        elif owner.waiting and mesh.batch.peek is None:
            assert mesh.peers is not None
            mesh.peers.request("gradients", None)
        args, kwargs = tree_map_only(Unsummed, _value, (args, kwargs or {}))
        return func(*args, **kwargs)

    __torch_dispatch__ = __torch_function__  # type: ignore[assignment]


def _value(gradient: Unsummed) -> Tensor | None:
    peek = gradient.owner.mesh.batch.peek
    if peek is None or not any(gradient is each for each in gradient.owner.waiting):
        return gradient.agreed
    total = reduce(torch.add, peek(gradient.label, [gradient.own]))
    return total if gradient.agreed is None else total + gradient.agreed


class Accumulation:
    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self.waiting: list[Unsummed] = []
        self.own: dict[Tensor, Tensor] = {}  # during a backward pass: the terms so far, by weight
        self.keeps = False  # whether the pass adds to them, or sends them along with its own
        self._passes = 0

    @contextmanager
    def backward(self, last: bool) -> Iterator[None]:
        """Wraps a backward pass into the weights' `grad`. After the `last`, those are replicated tensors."""
        for each in self._take():
            each.weight.grad = each.agreed
            self.own[each.weight] = each.own
        self.keeps = not last
        self._passes += 1
        try:
            yield
        finally:
            own = self.own
            self.own = {}
            self.keeps = False
        for at, (weight, term) in enumerate(own.items()):
            grad = Tensor._make_wrapper_subclass(Unsummed, weight.shape, dtype=weight.dtype, device=weight.device)
            label = f"gradient {at} of pass {self._passes}"
            vars(grad).update(owner=self, weight=weight, label=label, own=term, agreed=weight.grad)
            self.waiting.append(grad)
            weight.grad = grad
        if last:
            self.all_reduce()  # those of weights that the last batch did not use

    def add(self, weight: Tensor, terms: list[Tensor]) -> list[Tensor] | None:
        """Take a weight's gradients from the local shards. Returns those that are to be sent now."""
        earlier = self.own.pop(weight, None)
        if earlier is not None:
            terms = [reduce(Tensor.add_, terms, earlier)]
        if not self.keeps:
            return terms
        first, *others = terms
        if earlier is None:
            first = first.clone()  # autograd may have given the same gradient to another tensor
        self.own[weight] = reduce(Tensor.add_, others, first)
        return None

    def all_reduce(self, *_: object) -> None:
        """All ranks call this together."""
        with self.mesh.sync.aside(), torch.no_grad():
            for at, each in enumerate(self._take()):
                self.mesh.sync.begin_op(at)
                total = transport.all_reduce(self.mesh, [each.own], "the sum of accumulated gradients")
                if each.agreed is not None:
                    total += each.agreed
                # Laid out as the weight is, which fused optimizers take for granted.
                each.weight.grad = each.agreed = torch.empty_like(each.weight).copy_(total)

    def _take(self) -> list[Unsummed]:
        """Return the pending gradients, without those that `zero_grad` discarded."""
        waiting = self.waiting
        self.waiting = []
        return [each for each in waiting if each.weight.grad is each]
