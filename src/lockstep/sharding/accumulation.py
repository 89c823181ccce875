"""While gradients accumulate, each rank keeps its own sums, unless something looks at them.

Between backward passes such a weight's `grad` is an `Unsummed`. Touching one has the ranks add them all up.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from lockstep.sharding import transport
from lockstep.sharding.mesh import Mesh


class Unsummed(Tensor):
    owner: "Accumulation"
    weight: Tensor
    own: Tensor  # this rank's term
    agreed: Tensor | None  # what has reached the weight by other ways, and is the same on all ranks

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        owner = next(x for x in tree_leaves((args, kwargs)) if type(x) is Unsummed).owner
        if owner.mesh.batch.in_step:
            owner.all_reduce()
        elif owner.waiting:
            owner.mesh.peers.request("gradients", None)  # type: ignore[union-attr]
        args, kwargs = tree_map_only(Unsummed, lambda x: x.agreed, (args, kwargs or {}))
        return func(*args, **kwargs)

    __torch_dispatch__ = __torch_function__  # type: ignore[assignment]


class Accumulation:
    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self.waiting: list[Unsummed] = []
        self.own: dict[Tensor, Tensor] = {}  # during a backward pass: the terms so far, by weight
        self.keeps = False  # whether the pass adds to them, or sends them along with its own

    @contextmanager
    def backward(self, last: bool) -> Iterator[None]:
        """Wraps a backward pass into the weights' `grad`. After the `last`, those are replicated tensors."""
        for each in self._take():
            each.weight.grad, self.own[each.weight] = each.agreed, each.own
        self.keeps = not last
        try:
            yield
        finally:
            own, self.own, self.keeps = self.own, {}, False
        for weight, term in own.items():
            grad: Any = Tensor._make_wrapper_subclass(Unsummed, weight.shape, dtype=weight.dtype, device=weight.device)
            vars(grad).update(owner=self, weight=weight, own=term, agreed=weight.grad)
            self.waiting.append(grad)
            weight.grad = grad
        if last:
            self.all_reduce()  # those of weights that the last batch did not use

    def all_reduce(self, *_: Any) -> None:
        """All ranks call this together."""
        with self.mesh.sync.aside():
            for at, each in enumerate(self._take()):
                self.mesh.sync.begin_op(at)
                total = transport.all_reduce(self.mesh, [each.own], "the sum of accumulated gradients")
                with torch.no_grad():
                    each.agreed = total if each.agreed is None else total.add_(each.agreed)
                each.weight.grad = each.agreed

    def _take(self) -> list[Unsummed]:
        """Return the pending gradients, without those that `zero_grad` discarded."""
        waiting, self.waiting = self.waiting, []
        return [each for each in waiting if each.weight.grad is each]
