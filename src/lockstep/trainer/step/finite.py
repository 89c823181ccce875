"""Finds a loss or a gradient that is not finite, and the line that made the value."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakTensorKeyDictionary

from lockstep.messages import UsageError
from lockstep.sharding.lines import user_line

T = TypeVar("T")

_READS_NO_VALUES = ("__get__", "size", "dim", "__len__")


class NotFiniteError(UsageError):
    """Training diverged. `place` is the epoch and number of the batch, and `samples` are its indices."""

    place: tuple[int, int]
    samples: list[int]
    is_traced: bool  # whether anomaly detection was on


class NanTracer(TorchFunctionMode):
    """Follows NaN and infinity through a step, since autograd's anomaly mode sees only the backward pass."""

    def __init__(self) -> None:
        super().__init__()
        self.latest = ""  # where the last such value came from, to follow the words "The value"
        self._sources = WeakTensorKeyDictionary()  # the same for each tensor that has one

    def run(self, step: Callable[..., T], *arguments: object) -> T:
        with self:
            return step(*arguments)

    def __torch_function__(
        self,
        func: Callable[..., T],
        types: Sequence[type],
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> T:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in _READS_NO_VALUES:
            return func(*args, **kwargs)
        # Before the call, which may be in place. NaN first, since an infinity may be a harmless mask.
        inputs = _float_tensors(tree_leaves((args, kwargs)))
        causes = [x for x in inputs if torch.isnan(x).any()]
        causes += [x for x in inputs if torch.isinf(x).any()]
        result = func(*args, **kwargs)
        outputs = args[:1] if result is None else result  # `__setitem__` writes to its first argument
        for output in _float_tensors(tree_leaves(outputs)):
            if not output.isfinite().all():
                self.latest = self._source(causes)
                self._sources[output] = self.latest
        return result

    def _source(self, causes: list[Tensor]) -> str:
        """Say where an output's bad value came from. `causes` are the inputs that had one."""
        if not causes:
            return f"arises at {user_line()}"
        return self._sources.get(causes[0], f"is in the data or a weight that {user_line()} uses")


def _float_tensors(values: Iterable[object]) -> list[Tensor]:
    tensors = (x for x in values if isinstance(x, Tensor))
    return [x for x in tensors if x.is_floating_point() and x.layout == torch.strided and not x.is_meta]


def probe(loss: Tensor, grads: list[Tensor], device: torch.device) -> Tensor:
    """Return the loss, and for each gradient a number that is finite if and only if that is, short of overflow."""
    grads = [grad._values() if grad.is_sparse else grad for grad in grads]
    grads = [grad.detach() if grad.requires_grad else grad for grad in grads]
    if loss.ndim:
        loss = loss.sum()
    # On a GPU one kernel takes all the norms. On a CPU a sum is several times faster than a norm.
    if grads and not grads[0].is_cpu:
        numbers = [loss, *torch._foreach_norm(grads)]
    else:
        numbers = [loss, *[grad.sum() for grad in grads]]
    if device.type != "cpu":  # a loss may have been computed on the host, and a weight may be kept there
        numbers = [number if number.device == device else number.to(device) for number in numbers]
    values = torch.stack(numbers)
    if values.is_complex():
        return values.abs()
    return values
