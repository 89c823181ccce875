"""Lightning's collectives. Each names itself, so ranks that part ways get an error and not a hang."""

from typing import Any

import torch
from torch import Tensor

from lockstep.distributed.group import Group
from lockstep.engine import sync_points
from lockstep.engine.context import current
from lockstep.lightning_api import pl
from lockstep.trainer.runner import Runner

_REDUCTIONS: dict[str, Any] = {"sum": torch.sum, "max": torch.amax, "min": torch.amin, "product": torch.prod}


class Collectives(pl.strategies.ParallelStrategy):
    """The part of a strategy through which Lightning and the user's code talk to the other ranks."""

    group: Group
    executor: Runner

    def barrier(self, name: str | None = None) -> None:
        self.group.exchange(f"a barrier ({name})")

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return self.group.broadcast("a broadcast", obj, src)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        votes = self.group.exchange("a decision", bool(decision))
        return False not in votes if all else True in votes

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if hasattr(self, "executor"):
            return self.executor.all_gather(tensor, sync_grads)
        return tensor if self.group.size == 1 else torch.stack(self.group.exchange("all_gather", tensor))

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        """In a step, over the shards, with a mean weighted by their rows. Elsewhere, over the ranks."""
        context, name = current(), str(reduce_op or "sum").lower().rpartition(".")[2]
        if not isinstance(tensor, Tensor):
            return tensor
        if context is not None and not context.in_hook:
            if name in ("mean", "avg"):
                tensor, name = tensor * context.share, "sum"
            return _REDUCTIONS[name](sync_points.gather(context, tensor[None], "reduce"), 0)
        if self.group.size == 1:
            return tensor
        values = torch.stack(self.group.exchange("reduce", tensor))
        if name == "sum" and context is None and _in_an_end_hook(self.lightning_module):
            self.executor.check_not_whole("reduce", values)
        return values.sum(0) / len(values) if name in ("mean", "avg") else _REDUCTIONS[name](values, 0)


def _in_an_end_hook(module: Any) -> bool:
    """Lightning itself adds up the lengths of the loaders, which are rightly equal, but never in such a hook."""
    return (module._current_fx_name or "").startswith("on_") and module._current_fx_name.endswith("_end")
