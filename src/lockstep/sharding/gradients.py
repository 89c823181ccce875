"""Autograd's own functions on sharded tensors: `backward`, `grad`, hooks and leaves."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from lockstep.sharding import collectives, lifetime, views
from lockstep.sharding.dispatch import RULES
from lockstep.sharding.hooks import ShardsHook
from lockstep.sharding.tensor import Sharded, from_gradients, in_function, natively, open_shards, placement_of


def _rule(*functions: Any) -> Callable:
    """These rules get the wrappers as they are, since a tensor's place in the graph matters to them."""

    def register(rule: Any) -> Any:
        rule.takes_wrappers = True
        RULES.update(dict.fromkeys(functions, rule))
        return rule

    return register


def _ready(x: Any) -> Any:
    if type(x) is Sharded:
        if not x.partition.mesh.batch.in_step:
            lifetime.touch([x])
        if x.link_is_stale:
            views.refresh_link(x)
    return x


def _routes(x: Any) -> tuple[list[Tensor], Tensor | None]:
    """The shards and the single tensor through which the gradient of `x` flows."""
    if type(x) is not Sharded:
        return [], x
    if x.replicated is not None and (
        views.version(x.replicated) != x.replicated_version or not x.local_shards[0].requires_grad
    ):
        return [], x.replicated
    return ([], x) if x.opened else (x.local_shards, x.replicated if x.bypassed else None)


def _listed(value: Any) -> list:
    return list(value) if isinstance(value, list | tuple) else [value]


def _start(outputs: Any, seeds: Any) -> tuple[list, list]:
    """A pass starts from the wrappers, whose links bring the seeds to the shards."""
    outputs = [
        y.replicated if type(y) is Sharded and y.replicated is not None else y for y in map(_ready, _listed(outputs))
    ]
    seeds = [None] * len(outputs) if seeds is None else _listed(seeds)
    starts: list[Tensor] = []
    gradients: list[Tensor | None] = []
    for y, seed in zip(outputs, map(_ready, seeds), strict=True):
        collectives.refuse_batched(seed)
        if type(y) is Sharded and seed is None:
            raise RuntimeError("grad can be implicitly created only for scalar outputs")
        if type(y) is Sharded and y.requires_grad:
            starts.append(collectives.all_reduce(y.partition.mesh, [_Seed.apply(*each) for each in _pairs(y, seed)]))
            gradients.append(None)
        else:
            starts.append(collectives.full_tensor(y))
            gradients.append(collectives.full_tensor(seed))
    return starts, gradients


def _pairs(y: Sharded, seed: Tensor) -> Any:
    return zip(
        y.local_shards, [[each] for each in collectives.local_shards_of(seed, y.shard_dim, y.partition)], strict=True
    )


class _Seed(torch.autograd.Function):
    """A scalar whose backward pass gives a shard its seed."""

    @staticmethod
    def forward(ctx: Any, shard: Tensor, seed: list[Tensor]) -> Tensor:
        ctx.seed = seed[0]
        return shard.new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple:
        return ctx.seed, None


@_rule(Tensor.backward)
def _backward_method(_: Any, y: Tensor, gradient: Any = None, *args: Any, **kwargs: Any) -> None:
    _backward(torch.autograd.backward, y, gradient, *args, **kwargs)


@_rule(torch.autograd.backward)
def _backward(
    _: Any, tensors: Any, grad_tensors: Any = None, retain_graph: Any = None, create_graph: bool = False, **kwargs: Any
) -> None:
    with torch.enable_grad():
        starts, seeds = _start(tensors, grad_tensors)
    targets = []
    for x in [] if kwargs.get("inputs") is None else _listed(kwargs["inputs"]):
        shards, single = _routes(_ready(x))
        targets += shards if single is None else [*shards, single]
        if shards:
            x.retain_grad()
    _run(starts, seeds, retain_graph, create_graph, targets, accumulate=True)


@_rule(torch.autograd.grad)
def _grad(
    _: Any,
    outputs: Any,
    inputs: Any,
    grad_outputs: Any = None,
    retain_graph: Any = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: Any = None,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
) -> Any:
    if is_grads_batched:  # a pass for each seed, since vmap cannot batch the collectives
        options = (True, create_graph, only_inputs, allow_unused, False, materialize_grads)
        passes = [_grad(_, outputs, inputs, each, *options) for each in zip(*_listed(grad_outputs), strict=True)]
        return tuple(None if each[0] is None else torch.stack(each) for each in zip(*passes, strict=True))
    with torch.enable_grad():
        starts, seeds = _start(outputs, grad_outputs)
    routes = [_routes(_ready(x)) for x in inputs]
    targets = [each for shards, single in routes for each in (*shards, single) if each is not None]
    found, results = iter(_run(starts, seeds, retain_graph, create_graph, targets, accumulate=False)), []
    for x, (shards, single) in zip(inputs, routes, strict=True):
        terms: list[Any] = [from_gradients([next(found) for _ in shards], *placement_of(x))] if shards else []
        terms = [each for each in (*terms, None if single is None else next(found)) if each is not None]
        if not (terms or allow_unused or materialize_grads):
            raise RuntimeError("One of the differentiated Tensors appears to not have been used in the graph.")
        results.append(reduce(torch.add, terms) if terms else torch.zeros_like(x) if materialize_grads else None)
    return tuple(results)


def _run(starts: list, seeds: list, retain: Any, create: bool, targets: list, accumulate: bool) -> Any:
    """Past `__torch_function__`, but with it switched on for the hooks and custom Functions of the pass."""
    made = torch.autograd._make_grads(starts, seeds, False)
    return torch.autograd.graph._engine_run_backward(
        tuple(starts), made, create if retain is None else retain, create, tuple(targets), True, accumulate
    )


@_rule(Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
def _require_grad(func: Any, x: Sharded, *args: Any, **kwargs: Any) -> Any:
    """The wrapper is the leaf, so that torch gives it its `grad`."""
    _ready(x)
    with natively():
        result = func(x, *args, **kwargs)
        is_leaf, wanted = x.is_leaf, x.requires_grad
    if is_leaf:
        open_shards(x)
        if x.replicated is not None and x.replicated.requires_grad != wanted:
            with torch.enable_grad():
                x.replicated, x.link = collectives.all_gather(x, x.replicated.detach()), None
    return result


@_rule(vars(torch._C.TensorBase)["grad"].__get__)
def _get_grad(func: Any, x: Sharded) -> Any:
    with natively():
        return func(x) if x.is_leaf else x.retained


@_rule(vars(torch._C.TensorBase)["grad"].__set__)
def _set_grad(func: Any, x: Sharded, value: Any) -> None:
    with natively():
        func(x, value) if x.is_leaf else setattr(x, "retained", value)


@_rule(Tensor.retain_grad)
def _retain_grad(_: Any, x: Sharded) -> None:
    def retain(owner: Any, gradient: Tensor) -> None:
        if type(x := owner()) is Sharded:
            x.retained = gradient.clone() if x.retained is None else x.retained + gradient

    if not (x.requires_grad and x.is_leaf) and "retained" not in vars(x):
        x.register_hook(partial(retain, ref(x)))
        x.retained = None


@_rule(Tensor.register_hook)
def _register_hook(_: Any, x: Sharded, hook: Callable) -> Any:
    shards, single = _routes(x if in_function() else _ready(x))
    if not shards:
        with natively():
            return single.register_hook(hook)  # type: ignore[union-attr]
    handle = ShardsHook(x, hook)
    x.hooks = [*x.hooks, handle]
    if single is not None:
        handle.watch_replicated(single)
    return handle
