"""Reads and changes a sharded tensor's place in autograd's graph: `requires_grad`, `grad`, `grad_fn`, `detach_`.

While a sharded tensor is a leaf that requires a gradient, `x.leaf` holds these for it. See Note [Two graphs].
"""

import copy
from collections.abc import Callable

import torch
from torch import Tensor

from lockstep.messages import UsageError
from lockstep.sharding import fallback, identity, views
from lockstep.sharding.backward.routes import autograd_rule, up_to_date
from lockstep.sharding.lines import user_line
from lockstep.sharding.links import open_shards
from lockstep.sharding.tensor import Sharded, natively

PROPERTIES = vars(torch._C.TensorBase)  # `__torch_function__` gets their `__get__` or `__set__` as its function


def _leaf_or_self(x: Sharded) -> Sharded:
    return x if x.leaf is None else x.leaf


@autograd_rule(PROPERTIES["requires_grad"].__set__)
def _set_requires_grad(func: Callable[..., object], x: Sharded, value: bool) -> None:
    _require_grad(func, x, value)  # without its result, since torch never frees what a setter returns


@autograd_rule(Tensor.requires_grad_)
def _require_grad(func: Callable[..., object], x: Sharded, *args: bool, **kwargs: bool) -> Sharded:
    up_to_date(x)
    with natively():
        before = x.requires_grad
        func(_leaf_or_self(x), *args, **kwargs)
        if x.leaf is None and x.requires_grad == before:
            return x
    open_shards(x)
    if x.replicated is not None and x.replicated.requires_grad != x.local_shards[0].requires_grad:
        x.bypassed = False
        views.regather(x)
    return x


@autograd_rule(Tensor.detach_, torch.detach_)
def _detach_in_place(_: Callable[..., object], x: Sharded) -> Tensor:
    if not up_to_date(x).requires_grad:
        return x
    if x.leaf is not None:
        return x.requires_grad_(False)
    if x.replicated is None:
        return identity.become_view(x, x.detach())  # type: ignore[arg-type]
    identity.leave_family(x)
    identity.become_plain([x])
    return x.detach_()


@autograd_rule(Tensor.__deepcopy__)
def _deep_copy(func: Callable[..., object], x: Sharded, memo: dict[int, object]) -> Tensor:
    if x.leaf is None:
        return fallback.run_replicated(func, (x, memo), {})
    # torch copies only leaves, and the gathered copy of a leaf is not one.
    result = x.detach().clone().requires_grad_()
    result.grad = copy.deepcopy(x.grad, memo)
    return result


@autograd_rule(PROPERTIES["is_leaf"].__get__, PROPERTIES["grad_fn"].__get__)
def _get_from_graph(func: Callable[[Tensor], object], x: Sharded) -> object:
    holder: Tensor = x
    if x.replicated is not None:
        holder = views.refresh_link(x)
    if x.leaf is not None:
        holder = x.leaf
    with natively():
        return func(holder)


@autograd_rule(PROPERTIES["output_nr"].__get__)
def _get_output_number(_: Callable[..., object], x: Sharded) -> int:
    """`output_nr` serves to name one edge of the graph, and the gradients of a sharded tensor take several."""
    if x.requires_grad and x.leaf is None:
        raise UsageError(
            f"The line at {user_line()} asks for the gradient edge of a tensor of the batch. Pass the tensor itself."
        )
    return 0


@autograd_rule(PROPERTIES["grad"].__get__)
def _get_grad(_: Callable[..., object], x: Sharded) -> Tensor | None:
    return identity.gradient_of(x)


@autograd_rule(PROPERTIES["grad"].__set__)
def _set_grad(func: Callable[..., object], x: Sharded, value: Tensor | None) -> None:
    holder = _leaf_or_self(x)
    with natively():
        if holder.is_leaf:
            func(holder, value)
        else:
            x.retained = value


def _set_grad_dtype(func: Callable[..., object], x: Sharded, value: torch.dtype | None) -> None:
    with natively():
        func(_leaf_or_self(x), value)


if "grad_dtype" in PROPERTIES:  # not every release of torch has it
    autograd_rule(PROPERTIES["grad_dtype"].__get__)(_get_from_graph)
    autograd_rule(PROPERTIES["grad_dtype"].__set__)(_set_grad_dtype)
