"""Prints a run's first error once, however many ranks fail with it or because of it."""

import sys
import threading
import time
from contextlib import suppress

from lockstep.distributed.group import Group

GRACE = 2.0  # seconds that failing ranks give each other


def report_failure(group: Group, text: str) -> None:
    """Print `text` as the run's error, unless another rank has failed first. Call it just before the process exits."""
    if group.size == 1:
        _print_error(text)
        return
    count = _FailureCount(group)
    count.start()
    count.has_answer.wait(GRACE)
    if count.is_first:
        _print_error(text)
        count.join(GRACE)  # ranks that fail alike get to clean up, and still find the store
    else:
        time.sleep(GRACE)  # an exit would have the launcher end the rank that is printing


def rank_name(rank: int, size: int) -> str:
    """What a message calls this rank, at the start of a sentence."""
    return f"Rank {rank}" if size > 1 else "The run"


def _print_error(text: str) -> None:
    print(f"\nError: {text}", file=sys.stderr, flush=True)


class _FailureCount(threading.Thread):
    """Counts this rank's failure in the store. If it is the first, the thread lasts until all ranks have failed.

    It is a thread because the store blocks when its host is the one that is frozen.
    """

    def __init__(self, group: Group) -> None:
        super().__init__(daemon=True)
        self._ranks = group
        self.is_first = True  # without an answer, an error is better printed twice than never
        self.has_answer = threading.Event()

    def run(self) -> None:
        with suppress(RuntimeError):  # the store's host has ended
            store = self._ranks.store.clone()
            self.is_first = store.add("failures", 1) == 1
            self.has_answer.set()
            while self.is_first and store.add("failures", 0) < self._ranks.size:
                time.sleep(0.02)
