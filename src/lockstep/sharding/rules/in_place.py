"""Methods that change a tensor's own shape. Each is the view of the same name, which the tensor then becomes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lockstep.sharding import identity
from lockstep.sharding.dispatch import RULES
from lockstep.sharding.rules import shapes  # noqa: F401  # it has the views' rules
from lockstep.sharding.rules.table import rule
from lockstep.sharding.tensor import Sharded


@rule("squeeze_ unsqueeze_ transpose_ t_ swapaxes_ swapdims_")
def view_in_place(func: Callable, input: Sharded, *args: Any, **kwargs: Any) -> Any:
    if input.leaf is not None or (input.requires_grad and not torch.is_grad_enabled()):  # it must keep its gradient
        return NotImplemented
    method = getattr(Tensor, func.__name__.removesuffix("_"))
    view = RULES[method](method, input, *args, **kwargs)
    return NotImplemented if view is NotImplemented else identity.become_view(input, view)
