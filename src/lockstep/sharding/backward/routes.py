"""Finds the places in autograd's graph that a sharded tensor's gradient passes. See Note [Two graphs].

The rules for autograd's own functions build on this: passes.py, attributes.py and hook_rules.py.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from torch import Tensor
from torch.autograd.graph import Node

from lockstep.sharding import lifetime, views
from lockstep.sharding.dispatch import WRAPPER_RULES
from lockstep.sharding.tensor import Sharded, natively, version

Rule = TypeVar("Rule", bound=Callable[..., object])
Value = TypeVar("Value")


def autograd_rule(*functions: Callable[..., object]) -> Callable[[Rule], Rule]:
    """Register a rule that is called as `rule(function, *args, **kwargs)`, in place of any of these functions.

    It gets the sharded tensors as they are, since a tensor's place in the graph matters to it.
    """

    def register(rule: Rule) -> Rule:
        for function in functions:
            WRAPPER_RULES[function] = rule
        return rule

    return register


def up_to_date(value: Value) -> Value:
    """Bring a sharded tensor's place in the graph up to date, and return it. Any other value is left alone."""
    x: object = value
    if type(x) is Sharded:
        if not x.partition.mesh.batch.in_step:
            lifetime.touch([x])  # see Note [Outside a step]
        if x.link_is_stale:
            views.refresh_link(x)
    return value


class Routes(NamedTuple):
    """The tensors that a tensor's gradient passes. It is the sum of what reaches the shards and `whole`."""

    shards: list[Tensor]
    whole: Tensor | None  # of the tensor's full shape: itself, its leaf or its replicated tensor

    @property
    def tensors(self) -> list[Tensor]:
        if self.whole is None:
            return self.shards
        return [*self.shards, self.whole]


def routes_of(x: Tensor) -> Routes:
    if type(x) is not Sharded:
        return Routes([], x)
    if x.leaf is not None:
        return Routes([], x.leaf)
    if x.replicated is not None:
        is_written = version(x.replicated) != x.replicated_version
        if is_written or not x.local_shards[0].requires_grad:
            return Routes([], x.replicated)
    if x.opened:  # the shards come from the wrapper, so their gradients reach it
        return Routes([], x)
    if x.bypassed:
        return Routes(x.local_shards, x.replicated)
    return Routes(x.local_shards, None)


def node_of(x: Sharded) -> Node | None:
    """Return the node that stands for all of a tensor's routes. It may be a `Join`, which gradients go past."""
    routes = routes_of(up_to_date(x))
    holder: Tensor = x
    if not routes.shards and routes.whole is not None:
        holder = routes.whole
    with natively():
        if holder is not x.leaf:
            return holder.grad_fn
        # A leaf's node is the one that follows `Open`.
        leaf_node, _ = x.local_shards[0].grad_fn.next_functions[0]
        return leaf_node
