"""Weighs a shard's loss, so that the shards' gradients add up to the whole batch's."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from lockstep.engine.context import Arrival, CutContext, Meeting, call_site, current
from lockstep.merging.logs import snapshot
from lockstep.merging.marks import Counted, Weighted, weighted_mean
from lockstep.merging.reports import Loss

_ARITHMETIC = (
    "Add",
    "Sub",
    "Rsub",
    "Mul",
    "Div",
    "Neg",
    "Sqrt",
    "Pow",
    "Log",
    "Exp",
    "Abs",
    "Clamp",
    "ToCopy",
    "Clone",
)
_ARITHMETIC_NODES = {f"{name}Backward{variant}" for name in _ARITHMETIC for variant in range(4)}


def summed(total: Tensor) -> Tensor:
    """Declare that a loss, a term of it or a logged value is a sum over the batch: `loss = lockstep.summed(loss)`."""
    context = current()
    return total if context is None else as_mean(context, total)


def mean_over(mean: Tensor, count: Tensor | float) -> Tensor:
    """Declare that a loss, a term of it or a logged value is a mean over `count` things, such as masked pixels.

    Go on with the result: `loss = lockstep.mean_over(loss, mask.sum())`.
    """
    context = current()
    return mean if context is None else _declare(context, mean, count)


@torch.compiler.disable
def as_mean(context: CutContext, total: Tensor) -> Tensor:
    """The mean of these estimates, weighted by samples, is the batch's sum."""
    if context.share == 1 or type(context.mark_of(total)) is Weighted:
        return total
    estimate = total / context.share
    if isinstance(estimate, Tensor) and estimate.numel() == 1:
        context.mark(estimate, Weighted(None, context.report.rows))
    return estimate


@torch.compiler.disable
def _declare(context: CutContext, mean: Tensor, count: Tensor | float) -> Tensor:
    if any(whole is mean or _feeds(whole, mean) for whole in context.met):
        return mean
    return counted(context, torch.as_tensor(mean), float(count), context.numbered(f"mean_over at {call_site()}"))


def counted(context: CutContext, mean: Tensor, count: float, call: str) -> Tensor:
    """A mean over `count` things. The host needs that number, since uneven counts can call for another plan."""
    context.report.counts[call] = count
    if count == 0:
        # The mean is 0/0, and so is its gradient, which a weight of 0 does not mend.
        for node in _ending(mean):
            node.register_hook(
                lambda grads, _: tuple(grad if grad is None else torch.zeros_like(grad) for grad in grads)
            )
    if not context.plan.counts_meet:
        if mean.numel() == 1:
            context.mark(mean, Counted(None, count))
        return mean
    whole, total = context.meet(Meeting(call, (mean.detach(), count), _weighted, optional=True))
    # The whole batch's value, with this shard's part of its gradient. So the backward pass needs no meeting.
    own = mean.nan_to_num() if count == 0 else mean
    part = own * (count / total / context.share if total else 0)
    context.met.append((mean.detach() if whole is None else whole.to(mean.device)) + (part - part.detach()))
    return context.met[-1]


def _weighted(arrivals: list[Arrival]) -> tuple[Tensor | None, float]:
    if not arrivals:  # only a stand-in came
        return None, 0
    means, counts = zip(*(arrival.value for arrival in arrivals), strict=True)
    return weighted_mean([mean.to(means[0].device) for mean in means], counts), sum(counts)


def backward(context: CutContext, loss: Any, run: Callable[[Tensor], None], unscaled: bool = False) -> Loss:
    """`run` is the backward pass. A loss that is a mean over a count is weighted by that, and rescaled later.

    `unscaled` is for a bare `loss.backward()`, which no gradient scaler sees on one device either.
    """
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)
        raise ValueError(
            f"The loss must be one scalar, which training_step returns alone or under the key 'loss', not {found}"
        )
    report, plan = context.report, context.plan
    nodes = list(_ending(loss))
    form = f"loss {len(report.losses)} of {_form(nodes)}"
    if form in plan.summed:
        loss = as_mean(context, loss)
    mark = context.mark_of(loss)
    count = mark.weight if isinstance(mark, Counted) else None
    terms = [term for term, _, other in context.marks if isinstance(other, Counted)] if count is None else []
    report.losses.append(Loss(snapshot(loss), count, form, any(_feeds(term, loss) for term in terms), _divisors(nodes)))
    weight = 0 if context.is_stand_in else context.share * (1 if count is None else count / report.rows / plan.unit)
    run(loss * weight if unscaled else context.scale(loss, weight))
    return report.losses[-1]


def _ending(scalar: Tensor) -> Iterator[Any]:
    """The nodes of the scalar arithmetic that ends in it, and the reductions that this starts from."""
    nodes, seen = [scalar.grad_fn], set()
    for node in nodes:
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            if type(node).__name__ in _ARITHMETIC_NODES:
                nodes += [parent for parent, _ in node.next_functions]


def _form(nodes: list[Any]) -> str:
    """Changes when a step takes another loss, adds a term, or makes one ten times as heavy; hardly with the rows."""
    kinds = Counter(type(node).__name__.partition("Backward")[0] for node in nodes)
    factors = [_constant(node) for node in nodes if type(node).__name__.startswith("MulBackward")]
    sizes = {math.floor(math.log10(abs(each))) if each else -99 for each in factors if each is not None}
    return " ".join([*(f"{kind}{min(count, 3)}" for kind, count in sorted(kinds.items())), *map(str, sorted(sizes))])


def _divisors(nodes: list[Any]) -> list[float]:
    means = [getattr(node, "_saved_self_sym_numel", None) for node in nodes]
    quotients = [_constant(node) for node in nodes if type(node).__name__.startswith("DivBackward")]
    return [float(each) for each in (*means, *quotients) if each is not None]


def _constant(node: Any) -> float | None:
    """What a node multiplies or divides by, if that has no gradient and can be read without waiting for a GPU."""
    for name in ("_saved_other", "_saved_self"):
        if getattr(getattr(node, f"_raw{name}", None), "unpack_hook", None) is not None:
            return None  # under activation checkpointing, reading it would run the function again
        value = getattr(node, name, None)
        if isinstance(value, Tensor) and value.is_cpu and value.numel() == 1 and not value.requires_grad:
            value = value.item()
        if isinstance(value, int | float) and math.isfinite(value):
            return value
    return None


def _feeds(term: Tensor, loss: Tensor) -> bool:
    """Whether the loss was computed from the term."""
    nodes, seen = [getattr(loss, "grad_fn", None)] if term.grad_fn else [], set()
    for node in nodes:
        if node is term.grad_fn:
            return True
        if node is not None and node not in seen:
            seen.add(node)
            nodes += [parent for parent, _ in node.next_functions]
    return False
