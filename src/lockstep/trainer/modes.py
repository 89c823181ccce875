"""Train and eval mode."""

import torch
from torch import nn

from lockstep.messages import notice


def start_training(module: nn.Module) -> None:
    """A network that arrives in eval mode, as a loaded one does, trains in train mode. What is frozen on purpose stays.

    That is a part whose parameters are all frozen, and a layer in eval mode inside a parent that trains.
    """
    asleep = [part for part in module.modules() if not part.training]
    frozen = [part for part in asleep if (flags := [p.requires_grad for p in part.parameters()]) and not any(flags)]
    frozen += [
        layer
        for parent in module.modules()
        if parent.training
        for layer in parent.children()
        if not layer.training and _is_layer(layer)
    ]
    module.train()
    for part in frozen:
        part.eval()
    if any(part.training for part in asleep):
        notice(
            "The model arrived in eval mode and trains in train mode. Freeze a part's parameters to keep it in eval."
        )


def _is_layer(part: nn.Module) -> bool:
    """As opposed to a network, whose layers have weights of their own."""
    return not any(True for child in part.children() for _ in child.parameters())


class Statistics:
    """A copy of BatchNorm's statistics. Evaluation must leave them alone, even if its step turns train mode on."""

    def __init__(self, module: torch.nn.Module) -> None:
        layers = [layer for layer in module.modules() if hasattr(layer, "track_running_stats")]
        buffers = [buffer for layer in layers for buffer in layer.buffers(False) if not nn.parameter.is_lazy(buffer)]
        self._buffers = [buffer for buffer in buffers if not buffer.is_inference()]
        self._copies = [buffer.clone() for buffer in self._buffers]
        self._versions = [buffer._version for buffer in self._buffers]

    def changed(self) -> bool:
        return self._versions != [buffer._version for buffer in self._buffers]

    def restore(self) -> None:
        for buffer, values in zip(self._buffers, self._copies, strict=True):
            buffer.copy_(values)
