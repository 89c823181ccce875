"""Tells the user once if much of a step runs whole, and where."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from lockstep.messages import notice
from lockstep.sharding.lines import user_line

SKIPPED, MEASURED = 3, 20  # steps
LARGEST_SHARE = 0.1
LEAST_SECONDS = 0.005  # in each step. Less than that is not worth the user's time.


class Costs:
    """Measures on the host's clock, over some early steps. A GPU's queued work and the backward pass are left out."""

    def __init__(self) -> None:
        self.steps, self.seconds = 0, 0.0
        self.lines: Counter[str] = Counter()

    @contextmanager
    def timing(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if self.steps >= SKIPPED:
            self.lines[user_line()] += time.perf_counter() - start  # type: ignore[assignment]

    def add_step(self, seconds: float) -> bool:
        """Returns whether to go on measuring."""
        self.steps += 1
        self.seconds += seconds if self.steps > SKIPPED else 0
        if self.steps < SKIPPED + MEASURED:
            return True
        whole = sum(self.lines.values())
        if whole > max(LARGEST_SHARE * self.seconds, LEAST_SECONDS * MEASURED):
            lines = "".join(f"\n  {cost / self.seconds:4.0%}  {line}" for line, cost in self.lines.most_common(3))
            notice(
                f"{whole / self.seconds:.0%} of a step is calls that each device runs on the whole batch:{lines}\n"
                "The results are right. If that code treats each sample alone, lockstep.per_shard makes it faster.",
                once=True,
            )
        return False
