"""Methods that change a tensor's own shape. Each is the view of the same name, which the tensor then becomes."""

from collections.abc import Callable

import torch
from torch import Tensor

from lockstep.sharding import identity
from lockstep.sharding.dispatch import by_rule
from lockstep.sharding.rules.table import rewrite
from lockstep.sharding.tensor import Sharded


@rewrite("squeeze_ unsqueeze_ transpose_ t_ swapaxes_ swapdims_")
def view_in_place(func: Callable, input: Tensor, *args: object, **kwargs: object) -> Tensor:
    if not isinstance(input, Sharded):
        return NotImplemented
    if input.leaf is not None or (input.requires_grad and not torch.is_grad_enabled()):  # it must keep its gradient
        return NotImplemented
    view = by_rule(getattr(Tensor, func.__name__.removesuffix("_")), input, *args, **kwargs)
    return NotImplemented if view is NotImplemented else identity.become_view(input, view)
