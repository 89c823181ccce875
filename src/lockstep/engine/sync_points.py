"""The places at which a step sees the whole batch. See Note [Sync points] in meetings.py."""

from typing import Any

import torch
from torch import Tensor

from lockstep.engine.context import Arrival, CutContext, Meeting, call_site, current
from lockstep.messages import UsageError


def gather_rows(rows: Tensor) -> Tensor:
    """The whole batch's rows, in order. Gradients flow back to the shard that each came from.

    The first dimension may differ between shards. On a batch that is not cut, this returns its argument.
    """
    context = current()
    return rows if context is None else gather(context, rows, "gather_rows")


def batch_sum(value: Tensor) -> Tensor:
    """A tensor or number, added up over the batch's shards. It is differentiable.

    On a batch that is not cut, this returns its argument.
    """
    context = current()
    return value if context is None else _batch_sum(context, value)


@torch.compiler.disable
def gather(context: CutContext, rows: Tensor, what: str) -> Tensor:
    name = f"{what} at {call_site()}"
    if not isinstance(rows, Tensor) or rows.ndim == 0:
        raise UsageError(f"{name} needs a tensor with rows. To add up a scalar, use lockstep.batch_sum.")
    return _Gather.apply(rows, context, name)


@torch.compiler.disable
def _batch_sum(context: CutContext, value: Any) -> Any:
    name = f"batch_sum at {call_site()}"
    return _Sum.apply(value, context, name) if isinstance(value, Tensor) else context.meet(Meeting(name, value, _add))


class _Sum(torch.autograd.Function):
    """Every shard's loss depends on the sum, so the gradient of each term is the sum of the shards' gradients."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, context: CutContext, name: str) -> Tensor:
        ctx.context, ctx.name = context, name
        return context.meet(Meeting(name, value.detach(), _add)).to(value.device, copy=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        return _Sum.apply(grad, ctx.context, f"the gradient of {ctx.name}"), None, None


class _Gather(torch.autograd.Function):
    """A row's gradient is the sum of what every shard's loss makes of it."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, context: CutContext, name: str) -> Tensor:
        whole, starts = context.meet(Meeting(name, rows.detach(), _concatenate))
        ctx.context, ctx.name, ctx.start, ctx.shape = context, name, starts.get(context.number), rows.shape
        return whole.to(rows.device, copy=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        total = _Sum.apply(grad, ctx.context, f"the gradient of {ctx.name}")
        if ctx.start is None:  # A stand-in has no rows in it, but must come along to a second backward pass.
            return total.new_zeros(ctx.shape) + total[:0].sum(), None, None
        return total[ctx.start : ctx.start + ctx.shape[0]], None, None


def _add(arrivals: list[Arrival]) -> Any:
    """In shard order, so that every layout rounds alike."""
    values = _on_one_device(arrivals, 0)
    return sum(values[1:], values[0] + 0)  # which makes counts of flags


def _concatenate(arrivals: list[Arrival]) -> tuple[Tensor, dict[int | None, int]]:
    starts: dict[int | None, int] = {}
    length = 0
    for arrival in arrivals:
        starts[arrival.number], length = length, length + len(arrival.value)
    return torch.cat(_on_one_device(arrivals, 1)), starts


def _on_one_device(arrivals: list[Arrival], free_dimensions: int) -> list[Any]:
    values = [arrival.value for arrival in arrivals]
    if not isinstance(values[0], Tensor):
        return values
    if len({value.shape[free_dimensions:] for value in values}) > 1:
        shapes = " and ".join(str(tuple(value.shape)) for value in values)
        raise UsageError(
            f"The shards brought tensors of the shapes {shapes} to a sync point. Pad them to one size first."
        )
    return [value.to(values[0].device) for value in values]
