"""BatchNorm over the whole batch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from lockstep.engine import sync_points
from lockstep.engine.context import CutContext


@contextmanager
def replaced(layers: Sequence[nn.Module], function: Callable[..., Tensor]) -> Iterator[None]:
    """These layers call `function` where they would call `F.batch_norm`, also when a backward pass runs them again."""
    own = [vars(layer).get("forward") for layer in layers]
    for layer in layers:
        # nn.SyncBatchNorm would talk to the other ranks by itself.
        is_stock = type(layer).forward is nn.SyncBatchNorm.forward
        forward = partial(_BatchNorm.forward, layer) if is_stock else layer.forward  # type: ignore[arg-type]
        vars(layer)["forward"] = _Replacing(forward, function)
    try:
        yield
    finally:
        for layer, earlier in zip(layers, own, strict=True):
            vars(layer).pop("forward")
            if earlier is not None:
                vars(layer)["forward"] = earlier


class _Replacing(TorchFunctionMode):
    """A layer's own `forward`, since a subclass may do more than normalise."""

    def __init__(self, forward: Callable, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.forward, self.function = forward, function

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self:
            return self.forward(*args, **kwargs)

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        return (self.function if func is F.batch_norm else func)(*args, **(kwargs or {}))


def held_still(x: Tensor, running_mean: Any, running_var: Any, **options: Any) -> Tensor:
    """For a rehearsal: each row by itself, and no statistics change."""
    if running_mean is None:
        running_mean, running_var = x.new_zeros(x.shape[1]), x.new_ones(x.shape[1])
    options["training"] = False
    return F.batch_norm(x, running_mean, running_var, **options)


def whole_batch(context: CutContext, x: Tensor, running_mean: Any, running_var: Any, **options: Any) -> Tensor:
    """Takes the arguments of `F.batch_norm`. One meeting gives every shard each shard's count, mean and spread."""
    if not options["training"]:
        return F.batch_norm(x, running_mean, running_var, **options)
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    dims, shape, own = [0, *range(2, x.ndim)], (1, -1, *[1] * (x.ndim - 2)), x.numel() // x.shape[1]
    variance, mean = torch.var_mean(wide, dims, correction=0) if own else (wide.sum(dims),) * 2
    rows = torch.stack([torch.full_like(mean, own), mean, variance])[None]
    counts, means, variances = sync_points.gather(context, rows, f"BatchNorm of {x.shape[1]} channels").unbind(1)
    count = counts.sum(0).detach()
    if own <= 1 and count[0] == 1:
        raise ValueError(f"Expected more than 1 value per channel when training, got input size {x.shape}")
    shares = counts.detach() / count
    mean = (shares * means).sum(0)
    variance = (shares * (variances + (means - mean).square())).sum(0)
    if running_mean is not None:
        with torch.no_grad():
            running_mean.lerp_(mean.to(running_mean.dtype), options["momentum"])
            running_var.lerp_((variance * count / (count - 1)).to(running_var.dtype), options["momentum"])
    scale, weight, bias = (variance + options["eps"]).rsqrt(), options["weight"], options["bias"]
    scale, centred = (scale if weight is None else scale * weight).view(shape), wide - mean.view(shape)
    return (centred * scale if bias is None else torch.addcmul(bias.view(shape), centred, scale)).to(x.dtype)
