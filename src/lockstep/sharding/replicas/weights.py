"""Gives each shard the model's weights, by nodes that are made once and serve every batch.

A weight has two nodes, and shares neither with another weight, so a backward pass for some weights runs only what leads
to them. `_Start` runs as soon as the shards' gradients exist, and hands them to the reducer, whose all-reduces run
while the pass goes on. `_Wait` runs at the end of the pass, and gives the weight its sum.

    forward:  weight -> _Wait -> _Start -> a replica for each local shard

In a single process there is nothing to wait for, and `_Start` returns the sum itself.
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
        self.values = LocalShards(values)  # without a gradient
        self.tracked = LocalShards()  # the same with a gradient, once they are needed
        self.stream = 0  # the CUDA stream on which those were made

    def set_data(self, values: list[Tensor]) -> None:
        """Follow `weight.data = ...`. The same objects get the new memory, since autograd may have saved them."""
        self.memory = self.weight.detach()
        for local_index, data in enumerate(values):
            self.values[local_index].data = data
            if self.tracked:
                self.tracked[local_index].data = data


class Weights:
    """The `WeightReplicator` of `dp` and `ddp`.

    `weights` are roughly in the order of their use. A weight's number is its index among those that have plain memory.
    """

    def __init__(self, mesh: Mesh, weights: Iterable[Tensor]) -> None:
        self.mesh = mesh
        self._weights = [each for each in weights if not nn.parameter.is_lazy(each) and has_plain_memory(each)]
        self._numbers = {id(weight): number for number, weight in enumerate(self._weights)}
        self._replicas: dict[int, _Replicas] = {}
        self._used: set[int] = set()  # in this batch
        self.reducer = Reducer(mesh, self._weights)

    def replicate(self, weight: Tensor) -> LocalShards | None:
        """Return a weight's replica for each local shard. None for a tensor that is not one of the weights."""
        number = self._numbers.get(id(weight))
        if number is None:
            return None
        replicas = self._up_to_date(number)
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
            self._up_to_date(number)

    def end_batch(self) -> None:
        self._used.clear()
        self.mesh.batch.model.copies.expire()
        self.reducer.end_batch()

    def close(self) -> None:
        """Let go of the nodes. They hold this object, and Python's collector cannot see through them."""
        self.end_batch()
        self._replicas.clear()
        self.reducer.close()

    def _up_to_date(self, number: int) -> _Replicas:
        """Return a weight's replicas, with the values that the weight has now."""
        weight = self._weights[number]
        replicas = self._replicas.get(number)
        if replicas is not None and replicas.memory.is_set_to(weight) and not self.mesh.spans_devices:
            return replicas
        with torch.inference_mode(False):  # they outlast this call
            if replicas is None or _kind(replicas.memory) != _kind(weight):
                replicas = _Replicas(weight, self._values(weight))
                self._replicas[number] = replicas
            elif not replicas.memory.is_set_to(weight):
                replicas.set_data(self._values(weight))
            else:
                for device in set(self.mesh.devices_for(weight.device)) - {weight.device}:
                    self.mesh.batch.model.copies.refresh(weight, device)
        return replicas

    def _values(self, weight: Tensor) -> list[Tensor]:
        copies = self.mesh.batch.model.copies
        return [copies.on(weight, device) for device in self.mesh.devices_for(weight.device)]

    def _track(self, number: int, replicas: _Replicas) -> None:
        """Make the weight's nodes, and the replicas that lead to them."""
        replicas.tracked = LocalShards()  # first, so that torch's own node for the weight is made anew too
        self.reducer.nodes.pop(number, None)
        if self.mesh.peers is None:
            replicas.tracked = LocalShards(_Start.apply(self, number, replicas.values, replicas.weight))
            return
        waited = _Wait.apply(self.reducer, number, replicas.weight)
        replicas.tracked = LocalShards(_Start.apply(self, number, replicas.values, waited))
        start = replicas.tracked[0].grad_fn
        self.reducer.nodes[number] = start
        # Autograd runs the ready node with the highest number first.
        waited.grad_fn._set_sequence_nr(0)
        start._set_sequence_nr(2**62 + number)


def _kind(x: Tensor) -> tuple[torch.Size, torch.dtype, torch.device]:
    return x.shape, x.dtype, x.device


class _Start(torch.autograd.Function):
    """Makes the replicas results of the weight. Its backward pass starts the all-reduce of their gradients."""

    @staticmethod
    def forward(ctx: Context, owner: Weights, number: int, values: list[Tensor], weight: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.owner = owner
        ctx.number = number
        return tuple(each.detach() for each in values)

    @staticmethod
    def backward(ctx: Context, *gradients: Tensor | None) -> tuple[None, None, None, Tensor | None]:
        mesh: Mesh = ctx.owner.mesh
        terms = collectives.fill_missing_gradients(gradients, mesh)
        reducer: Reducer = ctx.owner.reducer
        is_awaited = reducer.nodes.get(ctx.number) is ctx  # not under dp, nor if the node has been replaced since
        if is_awaited:
            # A bucket cannot hold a sparse gradient, or one that is differentiated again.
            if terms is not None and not (terms[0].requires_grad or terms[0].is_sparse):
                reducer.add(ctx.number, terms)
                return None, None, None, None
            reducer.add(ctx.number, None)
        if terms is None:
            return None, None, None, None

        mesh.sync.begin_op(ctx.number)
        if terms[0].requires_grad:
            total = collectives.all_reduce(mesh, terms, "the backward pass")
        else:
            total = transport.all_reduce(mesh, terms, "the backward pass")
        return None, None, None, total


class _Wait(torch.autograd.Function):
    """Its backward pass waits for the weight's bucket, unless `_Start` has sent the sum along."""

    @staticmethod
    def forward(ctx: Context, reducer: Reducer, number: int, weight: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.reducer = reducer
        ctx.number = number
        return weight.detach()

    @staticmethod
    def backward(ctx: Context, total: Tensor | None) -> tuple[None, None, Tensor | None]:
        if total is None:
            total = ctx.reducer.take_sum(ctx.number)
        return None, None, total
