"""What a program around the Trainer needs of its ranks. All ranks make each of these calls together.

A `topic` says what the call is for, as in "the run folder". Ranks that arrive with different topics get an error that
names both, where they would otherwise hang or mix their values. With one process, each call returns at once.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TypeVar

from torch import nn

from lockstep.distributed import group, one_rank
from lockstep.trainer import checks
from lockstep.trainer.fsdp import one_copy

__all__ = ["all_gather_object", "as_one_rank", "barrier", "broadcast", "broadcast_weights", "build_one_copy"]

Value = TypeVar("Value")
Model = TypeVar("Model", bound=nn.Module)


def barrier(topic: str) -> None:
    group.current.barrier(topic)


def all_gather_object(topic: str, value: Value) -> list[Value]:
    """Return every rank's value, in the order of the ranks."""
    return group.current.all_gather_object(topic, value)


def broadcast(topic: str, value: Value | None) -> Value:
    """Return rank 0's value. The other ranks may give None."""
    return group.current.broadcast(topic, value)


def broadcast_weights(model: nn.Module) -> None:
    """Give every rank's model the parameters and buffers of rank 0's."""
    named = [*model.named_parameters(), *model.named_buffers()]
    tensors = {name: tensor for name, tensor in named if not nn.parameter.is_lazy(tensor)}
    checks.check_same_layers(tensors, group.current)
    group.current.broadcast_tensors(list(tensors.values()))


def build_one_copy(make: Callable[[], Model], ranks_on_node: int) -> Model:
    """Build a model for fsdp, with real weights on rank 0 only. See Note [One copy of the model]."""
    return one_copy.build(make, group.current, ranks_on_node)


def as_one_rank() -> AbstractContextManager[None]:
    """In here the user's code finds one rank, as it does while a Trainer runs. See Note [One program]."""
    return one_rank.as_one_rank(group.current)
