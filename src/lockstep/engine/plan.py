"""What the engine has learned about one kind of step."""

from dataclasses import dataclass, field
from typing import NamedTuple

from lockstep.merging.joiner import Evidence, Path
from lockstep.merging.snapshots import Scope

FIRST_LOOKS = 2  # one batch can show that a rule is wrong, never that it is right
LATER_LOOKS = {16 * 8**power for power in range(9)}  # steps. A trained model shows what an untrained one hides.
MOST_LOOKS = 12
MOST_REHEARSALS = 40


class Plan(NamedTuple):
    """How the shards must run for their results to add up. When it changes, the batch under way is run again."""

    meets: bool = False  # side by side, since there are sync points
    intercepts: bool = False  # calls of torch functions, which costs a few microseconds each
    counts_meet: bool = False  # a mean over tokens or the like is a term of something larger
    summed: frozenset[str] = frozenset()  # the calls, and the forms of loss, that are sums over the batch
    per_sample: frozenset[str] = (
        frozenset()
    )  # lines that take a cross-entropy for each sample, so have no batch's count
    unit: float = 1  # about how many things a loss counts in a sample. A power of two, so that no bit depends on it.


@dataclass
class Knowledge:
    """The same on all ranks, so that they rehearse and redo batches together."""

    plan: Plan = field(default_factory=Plan)
    evidence: Evidence = field(default_factory=Evidence)
    scope: Scope = field(default_factory=Scope)
    kept: set[Path] = field(default_factory=set)  # large tensors that a step changes, of which shard 0's are kept
    seen: set[str] = field(default_factory=set)  # the forms of loss, and the traits of batches, that were rehearsed
    asked: set[Path] = field(default_factory=set)  # values that a rehearsal was held for, and did not show
    draws: bool = False  # random numbers
    needs_autocast: bool = False
    cannot_rehearse: bool = False
    steps: int = 0
    looks: int = 0  # rehearsals on a few rows
    rehearsals: int = 0  # of any kind

    @property
    def is_audit_due(self) -> bool:
        """At steps 1, 2, 3, 4, 8, 16 and so on."""
        return self.steps == 3 or self.steps & (self.steps - 1) == 0

    @property
    def is_look_due(self) -> bool:
        is_unsure = self.looks < MOST_LOOKS // 2 and self.is_audit_due and self.evidence.is_weak
        return self.looks < FIRST_LOOKS or self.steps in LATER_LOOKS or is_unsure

    @property
    def may_rehearse(self) -> bool:
        return self.rehearsals < MOST_REHEARSALS and not self.cannot_rehearse
