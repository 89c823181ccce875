"""What Lightning tells the user's code about ranks, and its collectives. See Note [One program].

Each collective names itself, so ranks that part ways get an error and not a hang.
"""

import weakref
from contextlib import ExitStack
from typing import NamedTuple, TypeVar

from torch import Tensor

from lockstep.distributed import children, one_rank
from lockstep.distributed.group import Group
from lockstep.lightning_api import pl
from lockstep.patches import patch
from lockstep.sharding import lifetime
from lockstep.trainer import internals
from lockstep.trainer.one_program.origins import Origins, size_watch
from lockstep.trainer.one_program.state_sync import GlobalGenerators

T = TypeVar("T")


class Place(NamedTuple):
    """A rank's true place."""

    global_rank: int
    local_rank: int
    node_rank: int
    world_size: int


class Collectives(pl.strategies.ParallelStrategy):
    """The part of a strategy through which Lightning and the user's code talk to the other ranks."""

    group: Group
    num_nodes: int
    origins: Origins  # of the current run's data
    size_was_read = False  # during a run, by code that may then split the data
    _undo_last: ExitStack  # closed after a run's last hook
    _place: Place | None = None  # kept while a run hides the variables that a cluster environment reads

    @property
    def trainer(self) -> pl.Trainer:
        assert self.lightning_module is not None
        return self.lightning_module.trainer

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
        """Not through `place`: this and `node_rank` are asked for before the cluster environment knows the rest."""
        if self._place is not None:
            return self._place.local_rank
        return super().local_rank

    @property
    def node_rank(self) -> int:
        if self._place is not None:
            return self._place.node_rank
        return super().node_rank

    @property
    def world_size(self) -> int:
        """The true number of ranks. `trainer.world_size` is 1."""
        if self._place is not None:
            self.size_was_read = True
        return self.place.world_size

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int]:
        return {"num_replicas": 1, "rank": 0}

    def become_one_program(self, trainer: pl.Trainer) -> None:
        """Have the user's code find one rank, from now until the run's last hook."""
        self.origins = Origins(trainer, self.group, self._ranks_were_known())
        if self.group.size == 1:
            return
        undo = self._undo_last
        self._place = self.place
        undo.callback(setattr, self, "_place", None)
        undo.enter_context(one_rank.as_one_rank(self.group))
        patch(pl.Trainer, "global_rank", property(_global_rank), undo)
        if children.has_started_the_ranks():
            size_watch.stop()
            undo.callback(size_watch.start)
        internals.close_after_last_hook(trainer, undo)
        first = self.group.broadcast("the first rank's generators", GlobalGenerators.capture(self.root_device))
        first.restore(self.root_device)

    def _ranks_were_known(self) -> bool:
        """Whether rank 0 could tell, before this run, that there are others."""
        if one_rank.current is not None:  # the whole program runs as one, as under train.py
            return False
        return self.num_nodes > 1 or not children.has_started_the_ranks() or size_watch.was_asked

    # These are real.

    def barrier(self, name: str | None = None) -> None:
        one_rank.reachable(self.group).barrier(f"a barrier ({name})")

    def broadcast(self, obj: T, src: int = 0) -> T:
        return one_rank.reachable(self.group).broadcast("a broadcast", lifetime.to_replicated(obj), src)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        votes = self.group.all_gather_object("a decision", bool(decision))
        if all:
            return False not in votes
        return True in votes

    # These are as among one rank, since every rank has one device's values.

    def all_gather(self, tensor: Tensor, group: object = None, sync_grads: bool = False) -> Tensor:
        return tensor

    def reduce(self, tensor: T, group: object = None, reduce_op: object = "mean") -> T:
        return tensor


def _global_rank(trainer: pl.Trainer) -> int:
    if one_rank.is_loading():
        return 0
    return trainer.strategy.global_rank  # type: ignore[attr-defined]


def _world_size(trainer: pl.Trainer) -> int:
    if isinstance(trainer.strategy, Collectives):
        return 1
    return getattr(trainer.strategy, "world_size", 1)  # Lightning's own answer


class WorldSizePatch:
    """Makes `trainer.world_size` 1 under our strategies, for as long as one that can have several ranks exists.

    The span of a run would be too short. A script may scale its rate or its batch by `trainer.world_size` before it
    calls `fit`, or between two calls, and the result would then depend on the number of ranks.
    """

    def __init__(self) -> None:
        self._strategy_count = 0
        self._undo = ExitStack()

    def keep_while_alive(self, strategy: Collectives) -> None:
        self._strategy_count += 1
        if self._strategy_count == 1:
            patch(pl.Trainer, "world_size", property(_world_size), self._undo)
        weakref.finalize(strategy, self._release)

    def _release(self) -> None:
        self._strategy_count -= 1
        if self._strategy_count == 0:
            self._undo.close()


world_size_patch = WorldSizePatch()
