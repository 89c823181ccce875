"""What Lightning tells the user's code about ranks, and its collectives. See Note [One program].

Each collective names itself, so ranks that part ways get an error and not a hang.
"""

from contextlib import ExitStack
from typing import Any, NamedTuple

from torch import Tensor

from lockstep.distributed import one_rank, processes
from lockstep.distributed.group import Group
from lockstep.lightning_api import pl
from lockstep.sharding import lifetime
from lockstep.trainer import internals
from lockstep.trainer.one_program import module_state
from lockstep.trainer.one_program.origins import Origins, SizeWatch
from lockstep.trainer.step.runner import Runner


class Place(NamedTuple):
    """A rank's true place."""

    global_rank: int
    local_rank: int
    node_rank: int
    world_size: int


class Collectives(pl.strategies.ParallelStrategy):
    """The part of a strategy through which Lightning and the user's code talk to the other ranks."""

    group: Group
    runner: Runner
    num_nodes: int
    _undo_last: ExitStack  # closed after a run's last hook
    size_was_read = False  # during a run, by code that may then split the data
    _place: Place | None = None  # kept while a run hides the variables that a cluster environment reads

    @property
    def place(self) -> Place:
        if self._place is not None:
            return self._place
        return Place(super().global_rank, super().local_rank, super().node_rank, super().world_size)

    @property
    def global_rank(self) -> int:
        return self.place.global_rank

    @property
    def local_rank(self) -> int:
        return super().local_rank if self._place is None else self._place.local_rank

    @property
    def node_rank(self) -> int:
        return super().node_rank if self._place is None else self._place.node_rank

    @property
    def world_size(self) -> int:
        """The true number of ranks. `trainer.world_size` is 1."""
        self.size_was_read |= self._place is not None
        return self.place.world_size

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int]:
        return {"num_replicas": 1, "rank": 0}

    def become_one_program(self, trainer: pl.Trainer) -> None:
        """Until the run's last hook. See Note [One program]."""
        self.origins = Origins(trainer, self.group, self._ranks_were_known())
        if self.group.size == 1:
            return
        undo = self._undo_last
        self._place = self.place
        undo.callback(setattr, self, "_place", None)
        undo.enter_context(one_rank.shown(self.group))
        if processes.has_started_the_ranks():
            undo.callback(SizeWatch.install)
        internals.after_the_last_hook(trainer, undo)
        first = self.group.broadcast("the first rank's generators", module_state.global_generators(self.root_device))
        module_state.set_global_generators(first, self.root_device)

    def _ranks_were_known(self) -> bool:
        """Whether rank 0 could tell, before this run, that there are others."""
        if one_rank.current is not None:  # the whole program runs as one, as under train.py
            return False
        return self.num_nodes > 1 or not processes.has_started_the_ranks() or SizeWatch.was_asked

    def barrier(self, name: str | None = None) -> None:
        one_rank.reachable(self.group).all_gather_object(f"a barrier ({name})")

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return one_rank.reachable(self.group).broadcast("a broadcast", lifetime.to_replicated(obj), src)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        votes = self.group.all_gather_object("a decision", bool(decision))
        return False not in votes if all else True in votes

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        """As among one rank, since every rank has one device's values."""
        return tensor

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        return tensor


def _world_size(trainer: pl.Trainer) -> int:
    return 1 if isinstance(trainer.strategy, Collectives) else getattr(trainer.strategy, "world_size", 1)


def _global_rank(trainer: Any) -> int:
    return 0 if one_rank.is_loading() else trainer.strategy.global_rank


# For good, since a script may scale its rate before it calls `fit`. Other strategies keep their answers.
pl.Trainer.global_rank = property(_global_rank)  # type: ignore[assignment, method-assign]
pl.Trainer.world_size = property(_world_size)  # type: ignore[assignment, method-assign]
