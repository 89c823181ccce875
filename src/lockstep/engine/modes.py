"""Train and eval mode."""

from torch import nn

from lockstep.messages import notice


def cut_dependent_layers(module: nn.Module) -> list[str]:
    """The kinds of layer in train mode whose result depends on how a batch is cut."""
    kinds = set()
    for part in (part for part in module.modules() if part.training):
        if isinstance(part, nn.modules.batchnorm._BatchNorm):
            kinds.add("BatchNorm")
        rate = part.p if isinstance(part, nn.modules.dropout._DropoutNd) else getattr(part, "dropout", 0)
        if isinstance(rate, float) and rate > 0:
            kinds.add("dropout")
    return sorted(kinds)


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
