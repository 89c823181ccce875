"""Keeps evaluation from changing BatchNorm's running statistics."""

from torch import Tensor, nn


class RunningStats:
    """A copy of BatchNorm's statistics. Evaluation must leave them alone, even if its step turns train mode on."""

    def __init__(self, module: nn.Module) -> None:
        self._buffers: list[Tensor] = []
        for layer in module.modules():
            if hasattr(layer, "track_running_stats"):
                self._buffers += filter(_has_version, layer.buffers(recurse=False))
        self._copies = [buffer.clone() for buffer in self._buffers]
        self._versions = [buffer._version for buffer in self._buffers]

    def changed(self) -> bool:
        return self._versions != [buffer._version for buffer in self._buffers]

    def restore(self) -> None:
        for buffer, values in zip(self._buffers, self._copies, strict=True):
            buffer.copy_(values)


def _has_version(buffer: Tensor) -> bool:
    return not nn.parameter.is_lazy(buffer) and not buffer.is_inference()
