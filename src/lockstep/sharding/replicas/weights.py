"""Gives each shard the model's weights, by nodes that are made once and serve every batch.

A weight has two nodes, and shares neither with another weight, so a backward pass for some weights runs only what leads
to them. `_Start` runs as soon as the shards' gradients exist, and hands them to the reducer, whose sums travel while
the pass goes on. `_Wait` runs at the end of the pass, and gives the weight its sum.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from lockstep.sharding.backward.reducer import Reducer
from lockstep.sharding.communication import collectives, transport
from lockstep.sharding.memory import has_plain_memory
from lockstep.sharding.mesh import Mesh
from lockstep.sharding.tensor import Context, LocalShards


class _Replicas:
    """One weight, as each local shard gets it."""

    def __init__(self, weight: Tensor, values: list[Tensor]) -> None:
        self.weight = weight
        self.memory = weight.detach()  # to notice `weight.data = ...`
        self.values = LocalShards(values)
        self.tracked = LocalShards()  # the same with a gradient, once they are needed
        self.stream = 0  # on which those were made


class Weights:
    """The `WeightReplicator` of `dp` and `ddp`. `weights` are in the order of their use, roughly."""

    def __init__(self, mesh: Mesh, weights: Iterable[Tensor]) -> None:
        self.mesh = mesh
        self._weights = [each for each in weights if not nn.parameter.is_lazy(each) and has_plain_memory(each)]
        self._numbers = {id(weight): number for number, weight in enumerate(self._weights)}
        self._replicas: dict[int, _Replicas] = {}
        self._used: set[int] = set()  # in this batch
        self.reducer = Reducer(mesh, self._weights)

    def replicate(self, weight: Tensor) -> LocalShards | None:
        """None for a tensor that is not one of the weights."""
        number = self._numbers.get(id(weight))
        if number is None:
            return None
        replicas = self._current(number)
        self._used.add(number)
        if not (weight.requires_grad and torch.is_grad_enabled()):
            return replicas.values
        self.mesh.sync.extend_op(number)
        self.mesh.batch.model.agreed.add(id(weight))
        # A node's backward pass runs on the stream that was current when it was made.
        stream = torch._C._cuda_getCurrentRawStream(weight.get_device()) if weight.is_cuda else 0
        if not replicas.tracked or replicas.stream != stream:
            replicas.stream = stream
            self._track(number, replicas)
        return replicas.tracked

    def refresh(self) -> None:
        """Call before a backward pass. See Note [Writes without a version]."""
        for number in self._used:
            self._current(number)

    def end_batch(self) -> None:
        self._used.clear()
        self.mesh.batch.model.copies.expire()
        self.reducer.end_batch()

    def close(self) -> None:
        """The nodes hold this object, and Python's collector cannot see through them."""
        self.end_batch()
        self._replicas.clear()
        self.reducer.close()

    def _current(self, number: int) -> _Replicas:
        weight = self._weights[number]
        replicas = self._replicas.get(number)
        if replicas is not None and replicas.memory.is_set_to(weight) and not self.mesh.spans_devices:
            return replicas
        with torch.inference_mode(False):  # they outlast this call
            if replicas is None or _kind(replicas.memory) != _kind(weight):
                replicas = self._replicas[number] = _Replicas(weight, self._values(weight))
            elif not replicas.memory.is_set_to(weight):
                # The same objects get the new memory, as the weight itself did, since autograd may have saved them.
                replicas.memory = weight.detach()
                for at, values in enumerate(self._values(weight)):
                    replicas.values[at].data = values
                    if replicas.tracked:
                        replicas.tracked[at].data = values
            else:
                for device in set(self.mesh.devices_for(weight.device)) - {weight.device}:
                    self.mesh.batch.model.copies.refresh(weight, device)
        return replicas

    def _values(self, weight: Tensor) -> list[Tensor]:
        copies = self.mesh.batch.model.copies
        return [copies.on(weight, device) for device in self.mesh.devices_for(weight.device)]

    def _track(self, number: int, replicas: _Replicas) -> None:
        replicas.tracked = LocalShards()  # first, so that torch's own node for the weight is made anew too
        self.reducer.nodes.pop(number, None)
        if self.mesh.peers is None:
            replicas.tracked = LocalShards(_Start.apply(self, number, replicas.values, replicas.weight))
            return
        waited = _Wait.apply(self.reducer, number, replicas.weight)
        replicas.tracked = LocalShards(_Start.apply(self, number, replicas.values, waited))
        start = self.reducer.nodes[number] = replicas.tracked[0].grad_fn
        # Autograd runs the ready node with the highest number first.
        waited.grad_fn._set_sequence_nr(0)
        start._set_sequence_nr(2**62 + number)


def _kind(x: Tensor) -> tuple:
    return x.shape, x.dtype, x.device


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, owner: Weights, number: int, values: list[Tensor], weight: Tensor) -> tuple:
        ctx.set_materialize_grads(False)
        ctx.owner = owner
        ctx.number = number
        return tuple(each.detach() for each in values)

    @staticmethod
    def backward(ctx: Context, *gradients: Tensor | None) -> tuple:
        mesh: Mesh = ctx.owner.mesh
        terms = collectives.filled(gradients, mesh)
        reducer: Reducer = ctx.owner.reducer
        is_awaited = reducer.nodes.get(ctx.number) is ctx  # not under dp, nor if the node has been replaced since
        fits_bucket = terms is None or not (terms[0].requires_grad or terms[0].is_sparse)
        if is_awaited:
            reducer.add(ctx.number, terms if fits_bucket else None)
        if terms is None or (is_awaited and fits_bucket):
            return None, None, None, None
        mesh.sync.begin_op(ctx.number)
        all_reduce = collectives.all_reduce if terms[0].requires_grad else transport.all_reduce
        return None, None, None, all_reduce(mesh, terms, "the backward pass")


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, reducer: Reducer, number: int, weight: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.reducer = reducer
        ctx.number = number
        return weight.detach()

    @staticmethod
    def backward(ctx: Context, total: Tensor | None) -> tuple:
        return None, None, ctx.reducer.take_sum(ctx.number) if total is None else total
