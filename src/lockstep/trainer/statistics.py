"""Keeps evaluation from changing BatchNorm's statistics."""

import torch
from torch import nn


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
