"""Lets a stop signal save a checkpoint and end the run, even while a rank's loader hangs."""

from collections.abc import Callable, Iterator
from typing import NoReturn, TypeVar

from lockstep.distributed import stop_signals
from lockstep.distributed.group import Group

Item = TypeVar("Item")


class _Stuck(stop_signals.Interrupted):
    """Raised on all ranks at once: a stop signal has found the loader of one of them stuck."""


def unless_stuck(
    batches: Iterator[Item], group: Group, may_stop: Callable[[], bool], save: Callable[[], None]
) -> Iterator[Item]:
    """Yield the batches, until a stop signal finds a rank's loader stuck. All ranks then `save` and stop.

    `may_stop` says whether a run could resume from before the next batch.

    A rank that has begun a step has no state left to resume from. But no rank begins one without the stuck rank, since
    they exchange whatever they have loaded. So the others still wait for it, and serve its request to stop.
    """
    group.servers["stop"] = _raise_stuck
    while True:
        try:
            batch = _next_unless_stuck(batches, group) if may_stop() else next(batches, None)
        except _Stuck:
            save()
            stop_signals.received = 0
            raise
        if batch is None:
            return
        yield batch


def _next_unless_stuck(batches: Iterator[Item], group: Group) -> Item | None:
    try:
        with stop_signals.abandonable(may_leave=lambda: not group.is_talking):
            return next(batches, None)
    except _Stuck:  # another rank is the stuck one
        raise
    except stop_signals.Interrupted:
        # Raised inside this handler, so that the loader stays alive until after the save: to free it waits for its
        # workers.
        group.request("stop", stop_signals.received)
        _raise_stuck([stop_signals.received])  # a single rank serves no requests


def _raise_stuck(signal_numbers: list[int]) -> NoReturn:
    raise _Stuck(max(signal_numbers))
