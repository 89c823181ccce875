"""Makes FSDP2's reduction give the gradient of the whole batch.

Each rank's backward pass gives its rows' term of a weight's gradient, and the terms must be summed. FSDP2 averages
them. So each rank multiplies its term by the number of ranks, in place of the all-reduce that ddp would run.
"""

from functools import reduce

import torch
from torch import Tensor

from lockstep.distributed.fsdp.model import ShardedModel
from lockstep.sharding.communication import collectives
from lockstep.sharding.mesh import Mesh
from lockstep.sharding.tensor import Context, LocalShards


class AveragedWeights:
    """Replicates the weights whose gradients FSDP2 averages. Under fsdp it takes the place of ddp's `Weights`."""

    def __init__(self, model: ShardedModel, mesh: Mesh) -> None:
        self.mesh = mesh
        self._numbers = {id(weight.unsharded): weight.number for weight in model.weights if weight.is_averaged}

    def refresh(self) -> None:
        """There is nothing to do, since a step cannot change the weights under fsdp."""

    def replicate(self, weight: Tensor) -> LocalShards | None:
        """The weight for each local shard. None for any other tensor, whose gradient is then all-reduced as usual."""
        if id(weight) not in self._numbers:
            return None
        self.mesh.sync.extend_op(self._numbers[id(weight)])
        return LocalShards(_ScaleGradient.apply(self.mesh, weight))


class _ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, mesh: Mesh, weight: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.mesh = mesh
        return tuple(weight.detach() for _ in mesh.local_ids)

    @staticmethod
    def backward(ctx: Context, *gradients: Tensor | None) -> tuple[None, Tensor | None]:
        terms = collectives.fill_missing_gradients(gradients, ctx.mesh)
        if terms is None:
            return None, None
        weights_node, _ = ctx.next_functions[-1]
        try:
            torch._C._will_engine_execute_node(weights_node)
        except RuntimeError:
            # It raises if the weight is an input of `autograd.grad`. FSDP2 will not see that gradient, so sum it here.
            return None, collectives.all_reduce(ctx.mesh, terms)
        return None, reduce(torch.add, terms) * ctx.mesh.peers.size
