"""What a step can reach while it runs on a shard of a cut batch."""

import linecache
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

from torch import Tensor

from lockstep.batches.shards import ShardContext, running
from lockstep.engine.plan import Plan
from lockstep.merging.marks import Counted, Mark
from lockstep.merging.reports import Report

_LIBRARIES = ("torch", "lockstep", "lightning", "pytorch_lightning", "lightning_utilities", "contextlib")


class MustMeet(BaseException):
    """A shard has reached a sync point while the shards were running in turn. The batch is run again, side by side."""


class Meeting(NamedTuple):
    """A shard's arrival at a sync point. See Note [Sync points] in meetings.py."""

    name: str  # with the line of code. Shards whose names differ have parted ways.
    value: Any  # goes to every rank
    combine: Callable[[list["Arrival"]], Any]  # runs once in each process, and gives every shard's answer
    local: Any = None  # stays in this process
    optional: bool = False  # a shard that never comes is left out


class Arrival(NamedTuple):
    """What a shard brought to a meeting."""

    number: int
    rows: int
    value: Any
    local: Any  # None from another rank


@dataclass
class Observations:
    """What a rehearsal wants to know about a shard's step."""

    sums: dict[str, Tensor] = field(default_factory=dict)  # scalar sums, by call
    held_draws: bool = False  # it asked for random numbers, and got constants
    uniform_draws: int = 0  # their constants differ from call to call, so a loop over the samples gets other ones
    written: str | None = None  # a file's name
    talked: bool = False  # to the other ranks, by itself


@dataclass(kw_only=True)
class CutContext(ShardContext):
    """One shard's step."""

    replica: Any
    plan: Plan
    share: float  # of the batch's samples
    report: Report
    scale: Callable[[Tensor, Any], Tensor]  # weighs a loss for the backward pass
    arrive: Callable[[Meeting], Any] | None = None  # set if the shards run side by side
    is_stand_in: bool = False
    in_backward: bool = False
    in_hook: bool = False  # a batch hook under ddp, which has this rank's rows as one shard
    observations: Observations | None = None
    marks: list[tuple[Tensor, int, Mark]] = field(default_factory=list)  # scalars that are not plain means
    met: list[Tensor] = field(default_factory=list)  # means that are already the whole batch's
    logged: list[Any] = field(default_factory=list)  # the value of each of the report's logs
    calls: Counter[str] = field(default_factory=Counter)

    @property
    def number(self) -> int | None:
        return None if self.is_stand_in else self.shard.number

    def meet(self, meeting: Meeting) -> Any:
        if self.arrive is None:
            raise MustMeet
        return self.arrive(meeting)

    def numbered(self, site: str) -> str:
        """Tells the calls from one line of code apart."""
        self.calls[site] += 1
        return f"{site} #{self.calls[site]}"

    def mark(self, scalar: Tensor, mark: Mark) -> None:
        self.marks.append((scalar, _version(scalar), mark))

    def marked(self, value: Any) -> Any:
        """The value without its graph, inside its mark if it has one. A mark survives `.detach()` and `.item()`."""
        plain = value.detach() if isinstance(value, Tensor) else value
        mark = self.mark_of(value)
        return plain if mark is None else replace(mark, value=plain)

    def mark_of(self, value: Any) -> Mark | None:
        for scalar, version, mark in reversed(self.marks):
            if version != _version(scalar):  # `loss += term`
                continue
            if isinstance(value, Tensor):
                if value.numel() == 1 and value.data_ptr() == scalar.data_ptr():
                    return mark
            elif (
                isinstance(value, float) and (value or isinstance(mark, Counted)) and repr(value) == repr(scalar.item())
            ):
                return mark
        return None


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def current() -> CutContext | None:
    context = running.context
    return context if isinstance(context, CutContext) else None


def call_site() -> str:
    """The user's line of code that is running, and the lines that called it."""
    frame, lines = sys._getframe(1), []
    while frame is not None and frame.f_code.co_name != "run_shard":
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES:
            lines.append((frame.f_code, frame.f_lineno))
        frame = frame.f_back  # type: ignore[assignment]
    return _described(tuple(lines))


@cache
def _described(lines: tuple[tuple[CodeType, int], ...]) -> str:
    places = [f"{Path(code.co_filename).name}:{line}" for code, line in lines]
    text = linecache.getline(lines[0][0].co_filename, lines[0][1]).strip() if lines else ""
    return " from ".join(places) + (f" `{text}`" if text else "")
