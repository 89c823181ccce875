"""Sees the torch functions that a step calls, also deep inside a library's model."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from lockstep.batches.randomness import seed_device
from lockstep.engine import losses
from lockstep.engine.context import CutContext, call_site, current

_HELD_DRAW = 0.7  # any value but 0 will do
_LOSSES = [getattr(F, name) for name in dir(F) if name.endswith(("_loss", "kl_div")) or "cross_entropy" in name]


class Interceptor(TorchFunctionMode):
    """Calls `handlers[function](context, function, *args, **kwargs)` in place of a function."""

    def __init__(self, handlers: dict[Callable, Callable]) -> None:
        super().__init__()
        self.handlers = handlers

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func in self.handlers:
            return _handle(self.handlers[func], func, args, kwargs or {})
        return func(*args, **(kwargs or {}))


@torch.compiler.disable
def _handle(handler: Callable, func: Callable, args: tuple, kwargs: dict) -> Any:
    context = current()
    if context is None or torch._C._are_functorch_transforms_active():  # under vmap, a scalar is one for each row
        return func(*args, **kwargs)
    return handler(context, func, *args, **kwargs)


def _sum(context: CutContext, func: Callable, *args: Any, **kwargs: Any) -> Tensor:
    """A scalar sum is rescaled if the rehearsal found that it runs over the batch and is a term among means."""
    total, wanted = func(*args, **kwargs), context.plan.summed or context.observations
    if not wanted or total.ndim or not total.is_floating_point():
        return total
    call = context.numbered(f"a sum at {call_site()}")
    if context.observations:
        context.observations.sums[call] = total.detach().clone()
    return losses.as_mean(context, total) if call in context.plan.summed else total


def _loss(context: CutContext, func: Callable, *args: Any, **kwargs: Any) -> Tensor:
    if kwargs.get("reduction") == "sum" or kwargs.get("size_average") is False:
        return _sum(context, func, *args, **kwargs)
    value = func(*args, **kwargs)
    if func not in (F.cross_entropy, F.nll_loss) or value.ndim or args[1].is_floating_point():
        return value
    site = f"{func.__name__} at {call_site()}"
    call, target, weight = context.numbered(site), args[1], kwargs.get("weight")
    if site in context.plan.per_sample:
        return value
    kept = target != kwargs.get("ignore_index", -100)
    count = kept.sum() if weight is None else weight.detach()[target[kept].long()].double().sum()
    return losses.counted(context, value, float(count), call)


def _normal(context: Any, func: Callable, *args: Any, **kwargs: Any) -> Tensor:
    """Constant noise leaves a step's values comparable, as in a VAE whose loss is a sum."""
    context.observations.held_draws = True
    if func is torch.randn_like:
        return torch.full_like(args[0], _HELD_DRAW, **{key: kwargs[key] for key in kwargs if key != "generator"})
    if func is Tensor.normal_ and len(args) == 1 and not kwargs:
        return args[0].fill_(_HELD_DRAW)
    if func is torch.randn and kwargs.get("generator") is None:
        drawn = torch.empty(*args, **{key: kwargs[key] for key in kwargs if key != "generator"})
        drawn.detach().fill_(_HELD_DRAW)
        return drawn
    return func(*args, **kwargs)


def _uniform(context: Any, func: Callable, *args: Any, **kwargs: Any) -> Tensor:
    """One real draw for all elements. It differs from call to call, or drawing until two differ would not end."""
    if kwargs.get("generator") is not None:
        return func(*args, **kwargs)
    observations, device = context.observations, context.replica.device
    observations.held_draws, observations.uniform_draws = True, observations.uniform_draws + 1
    with torch.random.fork_rng([device] if device.type == "cuda" else [], device_type="cuda"):
        torch.default_generator.manual_seed(observations.uniform_draws)
        seed_device(device, observations.uniform_draws)
        if func is torch.bernoulli and len(args) == 1:
            return (args[0] > torch.rand(()).item()).to(args[0].dtype)
        drawn = func(*args, **kwargs)
    drawn.detach().copy_(drawn.detach().flatten()[:1].clone().view([1] * drawn.ndim) if drawn.numel() else drawn)
    return drawn


def _dropout(context: Any, func: Callable, *args: Any, **kwargs: Any) -> Tensor:
    context.observations.held_draws |= bool(kwargs.get("p") and kwargs.get("training"))
    return func(*args, **kwargs | {"training": False})


def _attention(context: Any, func: Callable, *args: Any, **kwargs: Any) -> Tensor:
    context.observations.held_draws |= bool(kwargs.get("dropout_p"))
    return func(*args, **kwargs | ({"dropout_p": 0.0} if "dropout_p" in kwargs else {}))


def _collective(context: Any, func: Callable, *args: Any, **kwargs: Any) -> Any:
    context.observations.talked = True
    return func(*args, **kwargs)


def _table(*rows: tuple[Callable, Sequence[Any]]) -> dict[Callable, Callable]:
    return {function: handler for handler, functions in rows for function in functions}


IN_STEPS = _table((_loss, _LOSSES), (_sum, [torch.sum, Tensor.sum]))
IN_REHEARSALS = IN_STEPS | _table(
    (_normal, [torch.randn, torch.randn_like, Tensor.normal_]),
    (_uniform, [torch.rand, torch.rand_like, torch.randint, torch.randint_like, torch.bernoulli, Tensor.uniform_]),
    (_dropout, [F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout]),
    (_attention, [F.scaled_dot_product_attention]),
    (_collective, [dist.all_reduce, dist.all_gather, dist.broadcast]),
)
