"""`register_hook`, `retain_grad` and their like on a sharded tensor. The hooks themselves are in hooks.py."""

import weakref
from collections.abc import Callable
from functools import partial

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from lockstep.sharding.backward.attributes import PROPERTIES
from lockstep.sharding.backward.hooks import BatchHook, GradientHook, ShardsHook
from lockstep.sharding.backward.routes import autograd_rule, routes_of, up_to_date
from lockstep.sharding.tensor import Sharded, in_custom_function, natively


@autograd_rule(Tensor.register_hook)
def _register_hook(_: Callable[..., object], x: Sharded, hook: GradientHook) -> RemovableHandle | ShardsHook:
    if not in_custom_function():  # there, autograd has yet to record the call
        up_to_date(x)
    routes = routes_of(x)
    if routes.whole is not None and not routes.shards:
        if routes.whole is not x.leaf:
            hook = BatchHook(x, hook)
        with natively():
            return routes.whole.register_hook(hook)
    shards_hook = ShardsHook(x, hook)
    x.hooks = [*x.hooks, shards_hook]
    if routes.whole is not None:
        shards_hook.watch_replicated(routes.whole)
    return shards_hook


@autograd_rule(Tensor.register_post_accumulate_grad_hook)
def _register_post_accumulate_hook(
    func: Callable[..., RemovableHandle], x: Sharded, hook: Callable[[Tensor], None]
) -> RemovableHandle:
    leaf = up_to_date(x).leaf
    with natively():
        if leaf is None:
            return func(x, hook)  # which raises torch's own error
        return func(leaf, lambda _: hook(x))


@autograd_rule(Tensor.retain_grad)
def _retain_grad(_: Callable[..., object], x: Sharded) -> None:
    if x.requires_grad and x.is_leaf:  # a leaf keeps its gradient anyway
        return
    if "retained" not in vars(x):
        x.register_hook(partial(_add_to_retained, weakref.ref(x)))
        x.retained = None  # an attribute of its own marks the tensor


def _add_to_retained(reference: weakref.ref[Sharded], gradient: Tensor) -> None:
    x = reference()
    if type(x) is not Sharded:  # it has been freed, or has become a plain tensor
        return
    if x.retained is None:
        x.retained = gradient.clone()
    else:
        x.retained = x.retained + gradient


@autograd_rule(PROPERTIES["retains_grad"].__get__)
def _retains_grad(_: Callable[..., object], x: Sharded) -> bool:
    return "retained" in vars(x)
