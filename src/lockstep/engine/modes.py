"""Train and eval mode, and the layers that they change."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from lockstep.messages import notice


def dropout_rates(module: nn.Module) -> list[tuple[nn.Module, str]]:
    """The layers in train mode that drop things at random, each with the name of its rate."""
    return [
        (layer, name)
        for layer in module.modules()
        if layer.training
        for name, rate in vars(layer).items()
        if isinstance(rate, float) and 0 < rate <= 1
        if "dropout" in name
        or name == "drop_prob"
        or (name == "p" and re.search("Drop|Stochastic", type(layer).__name__))
    ]


def cut_dependent_layers(module: nn.Module, whole_batch_norm: bool = False) -> list[str]:
    """The kinds of layer in train mode whose result depends on how a batch is cut."""
    norms = [
        layer for layer in module.modules() if isinstance(layer, _BatchNorm) and not isinstance(layer, nn.SyncBatchNorm)
    ]
    by_shard = not whole_batch_norm and any(map(uses_batch_statistics, norms))
    return ["BatchNorm"] * by_shard + ["dropout"] * bool(dropout_rates(module))


def uses_batch_statistics(layer: nn.Module) -> bool:
    return layer.training or layer._buffers.get("running_mean") is None


@contextmanager
def without_dropout(module: nn.Module) -> Iterator[None]:
    rates = [(layer, name, getattr(layer, name)) for layer, name in dropout_rates(module)]
    for layer, name, _ in rates:
        setattr(layer, name, 0.0)
    try:
        yield
    finally:
        for layer, name, rate in rates:
            setattr(layer, name, rate)


def start_training(module: nn.Module) -> None:
    """Train mode, except for parts that are in eval mode with all their parameters frozen."""
    frozen = [
        part
        for part in module.modules()
        if not part.training and (flags := [p.requires_grad for p in part.parameters()]) and not any(flags)
    ]
    asleep = [part for part in module.modules() if not part.training]
    module.train()
    for part in frozen:
        part.eval()
    if any(part.training for part in asleep):
        notice(
            "The model arrived in eval mode and trains in train mode. Freeze a part's parameters to keep it in eval."
        )
