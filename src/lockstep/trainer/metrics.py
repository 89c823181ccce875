"""torchmetrics under our strategies. A metric sees whole batches on every rank, so it must not sync."""

from contextlib import ExitStack

from torch import Tensor, nn
from torchmetrics import Metric

from lockstep import trees
from lockstep.patches import patch


def prepare(module: nn.Module, double: bool, undo: ExitStack) -> None:
    """Keep all metrics from syncing until `undo` is closed. With `double`, the module's count in float64."""
    patch(Metric, "sync", _no_sync, undo)  # on the class, since callbacks have metrics too, and make them at any time
    for part in module.modules():
        if isinstance(part, Metric):
            part.distributed_available_fn = _never  # for a `compute()` after the run
            if double:  # `Module.double()` leaves metrics out
                part._defaults = trees.map_leaves(Tensor, _double, part._defaults)
                vars(part).update(trees.map_leaves(Tensor, _double, part.metric_state), _computed=None)


def _no_sync(*_: object, **__: object) -> None:
    pass


def _never() -> bool:
    return False


def _double(value: Tensor) -> Tensor:
    return value.double() if value.is_floating_point() else value
