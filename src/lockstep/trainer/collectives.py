"""Lightning's collectives. Each names itself, so ranks that part ways get an error and not a hang."""

from typing import Any

import torch
from torch import Tensor

from lockstep.distributed.group import Group
from lockstep.lightning_api import pl
from lockstep.sharding import batch_state, lifetime
from lockstep.trainer.runner import Runner

_REDUCTIONS: dict[str, Any] = {"sum": torch.sum, "max": torch.amax, "min": torch.amin, "product": torch.prod}


class Collectives(pl.strategies.ParallelStrategy):
    """The part of a strategy through which Lightning and the user's code talk to the other ranks."""

    group: Group
    runner: Runner

    def barrier(self, name: str | None = None) -> None:
        self.group.exchange(f"a barrier ({name})")

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return self.group.broadcast("a broadcast", lifetime.to_replicated(obj), src)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        votes = self.group.exchange("a decision", bool(decision))
        return False not in votes if all else True in votes

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        """With ranks, a first dimension is added. It has one entry for values that are the whole batch's already."""
        if self.group.size == 1:
            return tensor
        return tensor[None] if batch_state.current else torch.stack(self._by_rank("all_gather", tensor))

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if not isinstance(tensor, Tensor) or self.group.size == 1 or batch_state.current:
            return tensor
        values, name = torch.stack(self._by_rank("reduce", tensor)), str(reduce_op or "sum").lower().rpartition(".")[2]
        return values.sum(0) / len(values) if name in ("mean", "avg") else _REDUCTIONS[name](values, 0)

    def _by_rank(self, topic: str, tensor: Tensor) -> list[Tensor]:
        """In an end hook, values that are equal on all ranks come from whole batches, and must count once."""
        values = self.group.exchange(topic, lifetime.to_replicated(tensor))
        hook = getattr(self.lightning_module, "_current_fx_name", None) or ""
        is_whole = hook.startswith("on_") and hook.endswith("_end") and all(_same(each, values[0]) for each in values)
        return [values[self.group.rank]] if is_whole else values


def _same(one: Tensor, other: Tensor) -> bool:
    """Up to the last bits, in which two GPUs may differ."""
    tolerance = 16 * torch.finfo(one.dtype).eps if one.is_floating_point() else 0
    return one.shape == other.shape and torch.allclose(one, other, tolerance, 0, equal_nan=True)
