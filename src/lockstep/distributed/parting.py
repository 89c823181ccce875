"""Ends a run in which some ranks wait at an exchange, and the others at a collective. See Note [Known paths].

A rank that has waited at an exchange for a while says in the store how long its trail is. A rank that is stuck with a
longer trail has passed that place. Its main thread cannot be woken, so this thread joins the exchange for it. Then all
ranks have each other's lines.
"""

import threading
from contextlib import suppress

import torch.distributed as dist

from lockstep.distributed.group import Group
from lockstep.messages import UsageError

PATIENCE = 0.5  # seconds without a collective or an exchange, before the store is used


def watch(group: Group, stopped: threading.Event) -> UsageError | None:
    """Runs in a thread until it is stopped, or has found that the ranks have parted. Returns the error in that case."""
    store = None
    before = told = None
    with suppress(RuntimeError):  # the store's host has ended, which the next collective reports
        while not stopped.wait(PATIENCE):
            progress = group.progress()
            is_stuck = progress == before
            before = progress
            if not is_stuck or progress == told or not (progress.is_exchanging or progress.trail_length):
                continue
            store = store or group.store.clone()
            key = f"trails at exchange {progress.exchanges}"
            if progress.is_exchanging:
                store.append(key, f"{progress.trail_length} ")
                told = progress
            elif _has_shorter_trail(store, key, progress.trail_length) and (error := group.join_exchange(progress)):
                return error
    return None


def _has_shorter_trail(store: dist.Store, key: str, length: int) -> bool:
    return store.check([key]) and min(map(int, store.get(key).split())) < length
