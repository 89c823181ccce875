"""`backward` and `autograd.grad` on sharded tensors. They hand the engine the plain tensors that stand behind those."""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from lockstep.sharding.backward.routes import Routes, autograd_rule, routes_of, up_to_date
from lockstep.sharding.communication import collectives
from lockstep.sharding.tensor import Context, Sharded, from_gradients, placement_of

Item = TypeVar("Item")
Tensors = Tensor | Sequence[Tensor]
Gradients = Tensor | Sequence[Tensor | None] | None


@autograd_rule(Tensor.backward)
def _backward_method(
    _: Callable[..., object],
    output: Tensor,
    gradient: Tensor | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Tensors | None = None,
) -> None:
    _backward(torch.autograd.backward, output, gradient, retain_graph, create_graph, inputs)


@autograd_rule(torch.autograd.backward)
def _backward(
    _: Callable[..., object],
    tensors: Tensors,
    grad_tensors: Gradients = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Tensors | None = None,
) -> None:
    with torch.enable_grad():
        roots = _roots_of(tensors, grad_tensors)
    targets: list[Tensor] = []
    if inputs is not None:
        for x in _as_list(inputs):
            targets += routes_of(up_to_date(x)).tensors
            if type(x) is Sharded:
                x.retain_grad()
    _run_engine(roots, targets, retain_graph, create_graph, accumulate=True)


@autograd_rule(torch.autograd.grad)
def _grad(
    func: Callable[..., object],
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    grad_outputs: Gradients = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
) -> tuple[Tensor | None, ...]:
    if is_grads_batched:  # a pass for each row of the gradients, since vmap cannot batch the collectives
        passes = []
        for row in zip(*_as_list(grad_outputs), strict=True):
            gradients = _grad(
                func,
                outputs,
                inputs,
                row,
                retain_graph=True,
                create_graph=create_graph,
                allow_unused=allow_unused,
                materialize_grads=materialize_grads,
            )
            passes.append(gradients)
        return tuple(None if rows[0] is None else torch.stack(rows) for rows in zip(*passes, strict=True))

    with torch.enable_grad():
        roots = _roots_of(outputs, grad_outputs)
    routes = [routes_of(up_to_date(x)) for x in inputs]
    targets = [target for each in routes for target in each.tensors]
    found = iter(_run_engine(roots, targets, retain_graph, create_graph, accumulate=False))

    results = []
    for x, its_routes in zip(inputs, routes, strict=True):
        gradient = _take_gradient(x, its_routes, found)
        if gradient is None and materialize_grads:
            gradient = torch.zeros_like(x)
        if gradient is None and not allow_unused:
            raise RuntimeError("One of the differentiated Tensors appears to not have been used in the graph.")
        results.append(gradient)
    return tuple(results)


def _take_gradient(x: Tensor, routes: Routes, found: Iterator[Tensor | None]) -> Tensor | None:
    """Take the gradients of a tensor's routes from those that the engine found, and return their sum."""
    terms: list[Tensor | None] = []
    if type(x) is Sharded and routes.shards:
        terms.append(from_gradients([next(found) for _ in routes.shards], placement_of(x)))
    if routes.whole is not None:
        terms.append(next(found))
    present = [term for term in terms if term is not None]
    return reduce(torch.add, present) if present else None


def _as_list(value: Item | Sequence[Item]) -> list[Item]:
    if isinstance(value, list | tuple):
        return list(value)
    return [value]  # type: ignore[list-item]


class _Root(NamedTuple):
    """A plain tensor that a backward pass starts from, and its gradient. None stands for a scalar's 1."""

    tensor: Tensor
    gradient: Tensor | None


def _roots_of(outputs: Tensors, gradients: Gradients) -> list[_Root]:
    tensors: list[Tensor] = _as_list(outputs)
    seeds: list[Tensor | None] = [None] * len(tensors)
    if gradients is not None:
        seeds = _as_list(gradients)
    return [_root_of(up_to_date(output), up_to_date(seed)) for output, seed in zip(tensors, seeds, strict=True)]


def _root_of(output: Tensor, gradient: Tensor | None) -> _Root:
    collectives.refuse_batched(gradient)
    if type(output) is not Sharded or output.replicated is not None or not output.requires_grad:
        return _Root(collectives.full_tensor(output), collectives.full_tensor(gradient))
    if gradient is None:
        raise RuntimeError("grad can be implicitly created only for scalar outputs")
    # Start from one replicated scalar, so that the gradients reach the shards through a collective, as all others do.
    seeds = collectives.local_shards_of(gradient, output.shard_dim, output.partition)
    terms = [_Seed.apply(shard, [seed]) for shard, seed in zip(output.local_shards, seeds, strict=True)]
    return _Root(collectives.all_reduce(output.partition.mesh, terms), None)


class _Seed(torch.autograd.Function):
    """A scalar whose backward pass gives a shard its gradient. That comes in a list, so autograd sees no input."""

    @staticmethod
    def forward(ctx: Context, shard: Tensor, seed: list[Tensor]) -> Tensor:
        ctx.seed = seed[0]
        return shard.new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Context, _: Tensor) -> tuple[Tensor, None]:
        return ctx.seed, None


def _run_engine(
    roots: list[_Root], targets: list[Tensor], retain_graph: bool | None, create_graph: bool, accumulate: bool
) -> tuple[Tensor | None, ...]:
    """Run a backward pass. Returns the targets' gradients, or with `accumulate` adds them to their `grad`.

    This calls the engine itself. That goes past `__torch_function__`, but leaves it switched on for the hooks and
    custom Functions of the pass.
    """
    tensors = tuple(root.tensor for root in roots)
    gradients = torch.autograd._make_grads(tensors, [root.gradient for root in roots], is_grads_batched=False)
    if retain_graph is None:
        retain_graph = create_graph
    return torch.autograd.graph._engine_run_backward(
        tensors,
        gradients,
        retain_graph,
        create_graph,
        tuple(targets),
        allow_unreachable=True,
        accumulate_grad=accumulate,
    )
