"""Finds out which ranks are behind, once a run has stalled. See Note [Stalls].

All ranks run out of time together, and each says in the store where it is. Those that are not waiting for the others
are behind, and so are those that say nothing.
"""

import json
import threading
import time
from contextlib import suppress

from lockstep.distributed.group import Group

ANSWER_SECONDS = 5.0  # that the other ranks get to answer
TICK = 0.25


def who_is_behind(group: Group, own_place: str, doing: str) -> str:
    """Return the lines that say where the run is stuck. `own_place` is what they say of this rank, if it is behind."""
    if group.size == 1:
        return own_place
    report = own_place  # the best so far, since the thread may never finish

    def call_the_roll() -> None:
        nonlocal report
        with suppress(RuntimeError):  # the store's host has ended
            own_answer = own_place
            if group.waiting:
                own_answer = ""
                report = "Rank 0 or its machine does not answer: it is stopped, frozen or cut off.\n"
            answers = _gather_answers(group, own_answer)
            if any(answers):
                report = "".join(answers)
            else:
                report = (
                    f"Every rank waits for the network, at {doing}. Check the links between the machines, and "
                    "between the GPUs: NCCL_DEBUG=INFO shows which ones NCCL uses.\n"
                )

    # In a thread, because the store blocks when its host is the one that froze, and so can a GPU's driver.
    thread = threading.Thread(target=call_the_roll, daemon=True)
    thread.start()
    thread.join(3 * ANSWER_SECONDS)
    return report


def _gather_answers(group: Group, own_answer: str) -> list[str]:
    """Return each rank's place if it is behind, and "" if it waits for others."""
    store = group.store.clone()
    keys = [f"stall {rank}" for rank in range(group.size)]
    store.set(keys[group.rank], json.dumps(own_answer))
    deadline = time.monotonic() + ANSWER_SECONDS
    while not store.check(keys) and time.monotonic() < deadline:
        time.sleep(TICK)

    answers = []
    for rank, key in enumerate(keys):
        if store.check([key]):
            answers.append(json.loads(store.get(key)))
        else:
            answers.append(f"Rank {rank} is behind and does not answer: it is stopped, frozen or cut off.\n")
    return answers
