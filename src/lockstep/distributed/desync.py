"""Ends a run in which some ranks wait at an exchange, and the others at a collective. See Note [Known paths].

A rank that has waited at an exchange for a while says in the store how long its trail is. A rank that is stuck with a
longer trail has passed that place. Its main thread cannot be woken, so this thread joins the exchange for it. Then all
ranks have each other's lines, and the error can say where each one is.
"""

import threading
from contextlib import suppress

import torch.distributed as dist

from lockstep.distributed.group import Group
from lockstep.messages import UsageError

PATIENCE = 0.5  # seconds without a collective or an exchange, before the store is used


def watch(group: Group, stopped: threading.Event) -> UsageError | None:
    """Run in a thread until `stopped` is set, or the ranks are found to be out of sync. Returns the error then."""
    store = None
    previous = None
    published = None  # the progress whose trail this rank has put in the store
    with suppress(RuntimeError):  # the store's host has ended, which the next collective reports
        while not stopped.wait(PATIENCE):
            progress = group.progress()
            has_moved = progress != previous
            previous = progress
            if has_moved or progress == published:
                continue
            if not progress.is_exchanging and progress.trail_length == 0:
                continue  # it neither waits at an exchange, nor can have passed one
            if store is None:
                store = group.store.clone()
            key = f"trails at exchange {progress.exchanges}"
            if progress.is_exchanging:
                store.append(key, f"{progress.trail_length} ")  # type: ignore[attr-defined]
                published = progress
            elif _has_shorter_trail(store, key, progress.trail_length):
                error = group.join_exchange(progress)
                if error is not None:
                    return error
    return None


def _has_shorter_trail(store: dist.Store, key: str, own_length: int) -> bool:
    """Whether a rank waits at the exchange after fewer collectives than this rank has started."""
    if not store.check([key]):
        return False
    lengths = [int(word) for word in store.get(key).split()]
    return min(lengths) < own_length
