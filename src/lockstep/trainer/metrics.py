"""torchmetrics under our strategies. A metric sees whole batches on every rank, so it must not sync."""

from contextlib import ExitStack
from typing import Any

from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torchmetrics import Metric


def prepare(module: nn.Module, double: bool, undo: ExitStack) -> None:
    undo.callback(setattr, Metric, "sync", Metric.sync)
    Metric.sync = _no_sync  # type: ignore[method-assign]  # callbacks have metrics too, and make them at any time
    for part in module.modules():
        if isinstance(part, Metric):
            part.distributed_available_fn = _never  # which still holds when it is read after the run
            if double:  # `Module.double()` leaves metrics out
                part._defaults = apply_to_collection(part._defaults, Tensor, _double)
                vars(part).update(apply_to_collection(part.metric_state, Tensor, _double), _computed=None)


def _no_sync(*_: Any, **__: Any) -> None:
    pass


def _never() -> bool:
    return False


def _double(value: Tensor) -> Tensor:
    return value.double() if value.is_floating_point() else value
