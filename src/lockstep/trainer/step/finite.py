"""Finds a loss or a gradient that is not finite."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakTensorKeyDictionary

from lockstep.messages import UsageError
from lockstep.sharding.lines import user_line


class NotFiniteError(UsageError):
    """Training diverged. `place` is the epoch and number of the batch, and `samples` are its indices."""

    place: tuple[int, int]
    samples: list[int]
    is_traced: bool  # whether anomaly detection was on


class Origins(TorchFunctionMode):
    """Follows NaN and infinity through a step, since autograd's anomaly mode sees only the backward pass."""

    def __init__(self) -> None:
        super().__init__()
        self.latest = ""  # where the last such value came from
        self._of = WeakTensorKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if getattr(func, "__name__", "") in ("__get__", "size", "dim", "__len__"):
            return func(*args, **kwargs or {})
        # Before the call, which may be in place. NaN first, since an infinity may be a harmless mask.
        inputs = list(filter(_can_be_nan, tree_leaves((args, kwargs))))
        causes = [x for test in (torch.isnan, torch.isinf) for x in inputs if test(x).any()]
        result = func(*args, **kwargs or {})
        for x in filter(_can_be_nan, tree_leaves(args[:1] if result is None else result)):
            if not x.isfinite().all():
                here = f"is in the data or a weight that {user_line()} uses" if causes else f"arises at {user_line()}"
                self.latest = self._of[x] = self._of.get(causes[0], here) if causes else here
        return result


def _can_be_nan(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point() and x.layout == torch.strided and not x.is_meta


def probe(loss: Tensor, grads: list[Tensor], device: torch.device) -> Tensor:
    """The loss, and for each gradient a number that is finite if and only if that is, short of overflow."""
    grads = [grad._values() if grad.is_sparse else grad for grad in grads]
    grads = [grad.detach() if grad.requires_grad else grad for grad in grads]
    # On a CPU a sum is several times faster than a norm. On a GPU one kernel takes all the norms.
    sums = torch._foreach_norm(grads) if grads and not grads[0].is_cpu else [grad.sum() for grad in grads]
    numbers = [loss.sum() if loss.ndim else loss, *sums]
    if device.type != "cpu":  # a loss may have been computed on the host, and a weight may be kept there
        numbers = [each if each.device == device else each.to(device) for each in numbers]
    values = torch.stack(numbers)
    return values.abs() if values.is_complex() else values


def take_gradients(parameters: Sequence[Tensor]) -> list[Tensor | None]:
    grads = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    return grads
