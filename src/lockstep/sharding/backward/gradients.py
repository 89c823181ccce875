"""Autograd's own functions on sharded tensors: `backward`, `grad`, hooks and leaves."""

import copy
import weakref
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from lockstep.messages import UsageError
from lockstep.sharding import fallback, identity, lifetime, views
from lockstep.sharding.backward.hooks import BatchHook, ShardsHook
from lockstep.sharding.communication import collectives
from lockstep.sharding.dispatch import WRAPPER_RULES
from lockstep.sharding.lines import user_line
from lockstep.sharding.tensor import (
    Context,
    Sharded,
    from_gradients,
    in_function,
    natively,
    open_shards,
    placement_of,
    version,
)

_PROPERTIES = vars(torch._C.TensorBase)


def _rule(*functions: Callable) -> Callable[[Callable], Callable]:
    """These rules get the wrappers as they are, since a tensor's place in the graph matters to them."""

    def register(rule: Callable) -> Callable:
        WRAPPER_RULES.update(dict.fromkeys(functions, rule))
        return rule

    return register


def _ready(x: Any) -> Any:
    if type(x) is Sharded:
        if not x.partition.mesh.batch.in_step:
            lifetime.touch([x])
        if x.link_is_stale:
            views.refresh_link(x)
    return x


class _Routes(NamedTuple):
    """Where a tensor's gradient passes by. It is the sum of what reaches the shards and the single tensor."""

    shards: list[Tensor]
    single: Tensor | None

    @property
    def all(self) -> list[Tensor]:
        return self.shards if self.single is None else [*self.shards, self.single]


def _routes(x: Tensor) -> _Routes:
    if type(x) is not Sharded:
        return _Routes([], x)
    if x.leaf is not None:
        return _Routes([], x.leaf)
    if x.replicated is not None:
        is_written = version(x.replicated) != x.replicated_version
        if is_written or not x.local_shards[0].requires_grad:
            return _Routes([], x.replicated)
    if x.opened:
        return _Routes([], x)
    return _Routes(x.local_shards, x.replicated if x.bypassed else None)


def node_of(x: Sharded) -> Node | None:
    """The node that stands for all of a tensor's routes. It may be a `Join`, which gradients go past."""
    shards, single = _routes(_ready(x))
    holder = x if shards or single is None else single
    with natively():
        if holder is not x.leaf:
            return holder.grad_fn
        return x.local_shards[0].grad_fn.next_functions[0][0]  # past `Open`


# Backward passes


def _listed(value: Any) -> list:
    return list(value) if isinstance(value, list | tuple) else [value]


def _start(outputs: Tensor | Sequence[Tensor], seeds: Any) -> tuple[list[Tensor], list[Tensor | None]]:
    """The plain tensors that a pass starts from, and their gradients."""
    outputs = _listed(outputs)
    seeds = [None] * len(outputs) if seeds is None else _listed(seeds)
    starts: list[Tensor] = []
    gradients: list[Tensor | None] = []
    for y, seed in zip(map(_ready, outputs), map(_ready, seeds), strict=True):
        collectives.refuse_batched(seed)
        if type(y) is not Sharded or y.replicated is not None or not y.requires_grad:
            starts.append(collectives.full_tensor(y))
            gradients.append(collectives.full_tensor(seed))
        elif seed is None:
            raise RuntimeError("grad can be implicitly created only for scalar outputs")
        else:
            own_seeds = collectives.local_shards_of(seed, y.shard_dim, y.partition)
            terms = [_Seed.apply(shard, [own]) for shard, own in zip(y.local_shards, own_seeds, strict=True)]
            starts.append(collectives.all_reduce(y.partition.mesh, terms))
            gradients.append(None)
    return starts, gradients


class _Seed(torch.autograd.Function):
    """A scalar whose backward pass gives a shard its seed."""

    @staticmethod
    def forward(ctx: Context, shard: Tensor, seed: list[Tensor]) -> Tensor:
        ctx.seed = seed[0]
        return shard.new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Context, _: Tensor) -> tuple:
        return ctx.seed, None


@_rule(Tensor.backward)
def _backward_method(_: Callable, y: Tensor, gradient: Tensor | None = None, **options: Any) -> None:
    _backward(torch.autograd.backward, y, gradient, **options)


@_rule(torch.autograd.backward)
def _backward(
    _: Callable,
    tensors: Tensor | Sequence[Tensor],
    grad_tensors: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Any = None,
) -> None:
    with torch.enable_grad():
        starts, seeds = _start(tensors, grad_tensors)
    targets = []
    for x in [] if inputs is None else _listed(inputs):
        routes = _routes(_ready(x))
        if type(x) is Sharded:
            x.retain_grad()
        targets += routes.all
    _run(starts, seeds, retain_graph, create_graph, targets, accumulate=True)


@_rule(torch.autograd.grad)
def _grad(
    func: Callable,
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    grad_outputs: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
) -> tuple[Tensor | None, ...]:
    if is_grads_batched:  # a pass for each seed, since vmap cannot batch the collectives
        options = (True, create_graph, only_inputs, allow_unused, False, materialize_grads)
        passes = [_grad(func, outputs, inputs, each, *options) for each in zip(*_listed(grad_outputs), strict=True)]
        return tuple(None if each[0] is None else torch.stack(each) for each in zip(*passes, strict=True))
    with torch.enable_grad():
        starts, seeds = _start(outputs, grad_outputs)
    routes = [_routes(_ready(x)) for x in inputs]
    targets = [target for each in routes for target in each.all]
    found = iter(_run(starts, seeds, retain_graph, create_graph, targets, accumulate=False))
    results: list[Tensor | None] = []
    for x, (shards, single) in zip(inputs, routes, strict=True):
        terms: list[Tensor | None] = []
        if type(x) is Sharded and shards:
            terms.append(from_gradients([next(found) for _ in shards], placement_of(x)))
        if single is not None:
            terms.append(next(found))
        if present := [each for each in terms if each is not None]:
            results.append(reduce(torch.add, present))
        elif materialize_grads:
            results.append(torch.zeros_like(x))
        elif allow_unused:
            results.append(None)
        else:
            raise RuntimeError("One of the differentiated Tensors appears to not have been used in the graph.")
    return tuple(results)


def _run(starts: list, seeds: list, retain: bool | None, create: bool, targets: list, accumulate: bool) -> tuple:
    """Past `__torch_function__`, but with it switched on for the hooks and custom Functions of the pass."""
    made = torch.autograd._make_grads(starts, seeds, False)
    return torch.autograd.graph._engine_run_backward(
        tuple(starts), made, create if retain is None else retain, create, tuple(targets), True, accumulate
    )


# A tensor's place in the graph


@_rule(_PROPERTIES["requires_grad"].__set__)
def _set_requires_grad(func: Callable, x: Sharded, value: bool) -> None:
    _require_grad(func, x, value)  # torch never frees what a setter returns


@_rule(Tensor.requires_grad_)
def _require_grad(func: Callable, x: Sharded, *args: bool, **kwargs: bool) -> Sharded:
    _ready(x)
    with natively():
        before = x.requires_grad
        func(x if x.leaf is None else x.leaf, *args, **kwargs)
        if x.leaf is None and x.requires_grad == before:
            return x
    open_shards(x)
    if x.replicated is not None and x.replicated.requires_grad != x.local_shards[0].requires_grad:
        x.bypassed = False
        views.regather(x)
    return x


@_rule(Tensor.detach_, torch.detach_)
def _detach(_: Callable, x: Sharded) -> Tensor:
    if not _ready(x).requires_grad:
        return x
    if x.leaf is not None:
        return x.requires_grad_(False)
    if x.replicated is None:
        return identity.become_view(x, x.detach())  # type: ignore[arg-type]
    identity.leave_family(x)
    identity.become_plain([x])
    return x.detach_()


@_rule(Tensor.__deepcopy__)
def _deep_copy(func: Callable, x: Sharded, memo: dict) -> Tensor:
    """torch copies only leaves, and a gathered leaf is none."""
    if x.leaf is None:
        return fallback.run_replicated(func, (x, memo), {})
    result = x.detach().clone().requires_grad_()
    result.grad = copy.deepcopy(x.grad, memo)
    return result


@_rule(*(_PROPERTIES[name].__get__ for name in ("is_leaf", "grad_fn", "grad_dtype") if name in _PROPERTIES))
def _ask_about_graph(func: Callable, x: Sharded) -> Any:
    holder = x if x.replicated is None else views.refresh_link(x)
    with natively():
        return func(holder if x.leaf is None else x.leaf)


@_rule(_PROPERTIES["output_nr"].__get__)
def _output_number(_: Callable, x: Sharded) -> int:
    """It serves to name an edge of the graph, and the gradients of a sharded tensor take several."""
    if x.requires_grad and x.leaf is None:
        raise UsageError(
            f"The line at {user_line()} asks for the gradient edge of a tensor of the batch. Pass the tensor itself."
        )
    return 0


@_rule(_PROPERTIES["grad"].__get__)
def _get_grad(_: Callable, x: Sharded) -> Tensor | None:
    return identity.gradient_of(x)


@_rule(_PROPERTIES["grad"].__set__)
def _set_grad(func: Callable, x: Sharded, value: Tensor | None) -> None:
    holder = x if x.leaf is None else x.leaf
    with natively():
        if holder.is_leaf:
            func(holder, value)
        else:
            x.retained = value


@_rule(*(_PROPERTIES[name].__set__ for name in ("grad_dtype",) if name in _PROPERTIES))
def _set_grad_dtype(func: Callable, x: Sharded, value: torch.dtype | None) -> None:
    with natively():
        func(x if x.leaf is None else x.leaf, value)


# Hooks


@_rule(Tensor.retain_grad)
def _retain_grad(_: Callable, x: Sharded) -> None:
    def retain(owner: weakref.ref[Sharded], gradient: Tensor) -> None:
        if type(x := owner()) is Sharded:
            x.retained = gradient.clone() if x.retained is None else x.retained + gradient

    if not (x.requires_grad and x.is_leaf) and "retained" not in vars(x):
        x.register_hook(partial(retain, weakref.ref(x)))
        x.retained = None


@_rule(_PROPERTIES["retains_grad"].__get__)
def _retains_grad(_: Callable, x: Sharded) -> bool:
    return "retained" in vars(x)


@_rule(Tensor.register_hook)
def _register_hook(_: Callable, x: Sharded, hook: Callable) -> Any:
    shards, single = _routes(x if in_function() else _ready(x))
    if single is not None and not shards:
        with natively():
            return single.register_hook(hook if single is x.leaf else BatchHook(x, hook))
    on_shards = ShardsHook(x, hook)
    x.hooks = [*x.hooks, on_shards]
    if single is not None:
        on_shards.watch_replicated(single)
    return on_shards


@_rule(Tensor.register_post_accumulate_grad_hook)
def _register_hook_on_grad(func: Callable, x: Sharded, hook: Callable) -> Any:
    leaf = _ready(x).leaf
    with natively():
        if leaf is None:
            return func(x, hook)  # which refuses it
        return func(leaf, lambda _: hook(x))
