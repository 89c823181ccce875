"""Makes a call under `per_shard` one piece of autograd's graph.

Note [One graph on all ranks]: inside the function the ranks' graphs may differ, and a shard without rows has none.
Outside they must not, or the ranks would start different collectives. So the ranks agree on which inputs and weights
were used anywhere, and every result is made to depend on those. They get a gradient on every rank, and the others on
none.

    inputs --> the function's own nodes --> _Leave --> results
       `-----> _Tie ------> a token ---------^
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.utils.checkpoint import CheckpointFunction

from lockstep.sharding.lifetime import NeedsWhole
from lockstep.sharding.mesh import Mesh
from lockstep.sharding.tensor import Context, LocalShards

Edge = tuple[Node | None, int]  # a tensor's place in the graph: its node, and its number among that node's outputs


def take_sequence_number() -> int:
    """Return a number that no node of any graph has. Autograd numbers its nodes as they are made."""
    with torch.inference_mode(False), torch.enable_grad():
        node = torch.zeros((), requires_grad=True, device="cpu").clone().grad_fn
    assert node is not None
    return node._sequence_nr()


def used_inputs(results: Sequence[Tensor], inputs: Sequence[LocalShards], first_number: int) -> set[int]:
    """Return the indices of the inputs that the results' gradients will reach. Raises NeedsWhole.

    `first_number` is a sequence number from just before the function ran, so its own nodes have higher ones.
    """
    input_at: dict[Edge, int] = {}
    for index, shards in enumerate(inputs):
        for shard in shards:
            if shard.grad_fn is not None:
                input_at[shard.grad_fn, shard.output_nr] = index

    used = set()
    seen = set()
    edges: list[Edge] = [(x.grad_fn, x.output_nr) for x in results if x.requires_grad]
    for edge in edges:  # the list grows as the search goes on
        node = edge[0]
        if edge in input_at:
            used.add(input_at[edge])
        elif node is None or not node.next_functions or node._sequence_nr() < first_number:
            raise NeedsWhole("it uses a tensor with a gradient that is neither an argument nor a weight of the model")
        elif getattr(node, "_forward_cls", None) is CheckpointFunction:  # its graph does not show what it uses
            raise NeedsWhole("it uses activation checkpointing with use_reentrant=True")
        elif node not in seen:
            seen.add(node)
            edges += [each for each in node.next_functions if each[0] is not None]
    return used


def tie_to(mesh: Mesh, shards: Sequence[Tensor], first_number: int) -> Callable[[Tensor], Tensor]:
    """Return a function that makes a result depend on these shards of the inputs."""
    token = _Tie.apply(mesh, *shards)
    token.grad_fn._set_sequence_nr(first_number)  # so that it runs after all of the function's own nodes
    return partial(_Leave.apply, token)


class _Tie(torch.autograd.Function):
    """Gives each input a gradient of zeros, to which the function's own nodes add theirs."""

    @staticmethod
    def forward(ctx: Context, mesh: Mesh, *shards: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.mesh = mesh
        ctx.kinds = [(shard.shape, shard.dtype, shard.device) for shard in shards]
        return torch.zeros((), device="cpu")

    @staticmethod
    def backward(ctx: Context, _: None) -> tuple[Tensor | None, ...]:
        ctx.mesh.batch.in_per_shard = False
        zeros = [torch.zeros(shape, dtype=dtype, device=device) for shape, dtype, device in ctx.kinds]
        return None, *zeros


class _Leave(torch.autograd.Function):
    """Makes a result depend on `_Tie`'s token."""

    @staticmethod
    def forward(ctx: Context, token: Tensor, shard: Tensor) -> Tensor:
        ctx.tie = token.grad_fn
        return shard.detach()

    @staticmethod
    def backward(ctx: Context, gradient: Tensor) -> tuple[None, Tensor]:
        # Until `_Tie` has run, a checkpoint may run the function's layers again, and they must not split their input.
        ctx.tie.mesh.batch.in_per_shard = torch._C._will_engine_execute_node(ctx.tie)
        return None, gradient
