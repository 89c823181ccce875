"""What a shard's step did, and the joining of all shards' reports into what one device would have done."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lockstep.merging import logs, metrics, state
from lockstep.merging.joiner import UNKNOWN, Joiner
from lockstep.merging.logs import Log
from lockstep.merging.marks import Mark, weighted_mean
from lockstep.merging.metrics import Call
from lockstep.merging.rules import Parts
from lockstep.merging.state import Changes

UNEVEN_COUNTS, UNEVEN_DIVISORS = "uneven counts", "uneven divisors"


@dataclass(slots=True)
class Loss:
    """One backward pass of a shard. Its value and checksum are tensors until something must read them."""

    value: Any
    count: float | None  # what it is a mean over, if not over samples
    form: str  # the arithmetic that ends in it
    has_counted_term: bool
    divisors: list[float] = field(default_factory=list)  # of its means, as far as they are known without a wait
    checksum: Any = 0.0  # of the gradients


@dataclass(slots=True)
class Report:
    """What every rank needs to know about a shard."""

    number: int
    rows: int
    logs: list[Log] = field(default_factory=list)
    calls: dict[str, list[Call]] = field(default_factory=dict)  # by metric
    changes: Changes = field(default_factory=dict)
    losses: list[Loss] = field(default_factory=list)
    counts: dict[str, float] = field(default_factory=dict)  # what each mean over tokens or the like was over, by call
    output: Any = None  # if the other ranks need it


class Effects(NamedTuple):
    """The whole batch's, not yet applied."""

    logs: list[Log]
    calls: dict[str, list[Call]]
    changes: Changes
    output: Any = None  # of all ranks, if they sent theirs


def join(
    joiner: Joiner, module: nn.Module, named: dict[str, Metric], reports: Sequence[Report], whole: Report | None = None
) -> Effects:
    rows = [report.rows for report in reports]
    calls = {}
    for name in dict.fromkeys(name for report in (*reports, whole) if report for name in report.calls):
        parts = Parts([report.calls.get(name, []) for report in reports], rows)
        calls[name] = metrics.join(joiner, name, named[name], parts, whole.calls.get(name, []) if whole else UNKNOWN)
    return Effects(
        list(logs.join(joiner, Parts([report.logs for report in reports], rows), whole.logs if whole else UNKNOWN)),
        calls,
        state.join(
            joiner, module, Parts([report.changes for report in reports], rows), whole.changes if whole else UNKNOWN
        ),
    )


def join_outputs(joiner: Joiner, outputs: Sequence[Any], reports: Sequence[Report], whole: Any = UNKNOWN) -> Any:
    return joiner.join(("output",), Parts(outputs, [report.rows for report in reports]), whole)


def batch_loss(losses: Sequence[Loss], rows: Sequence[int], total_rows: int, unit: float) -> tuple[Any, float]:
    """The whole batch's loss, and the factor that the sum of the shards' gradients still needs."""
    if all(loss.count is None for loss in losses):
        return weighted_mean([loss.value for loss in losses], rows), 1
    counts = [own * unit if loss.count is None else loss.count for loss, own in zip(losses, rows, strict=True)]
    return weighted_mean([loss.value for loss in losses], counts), total_rows * unit / sum(counts) if sum(counts) else 1


def traits(reports: Sequence[Report]) -> set[str]:
    """What makes a mean over these shards differ from one over samples. Each calls for a rehearsal, once."""
    found = set() if counts_are_even(reports) else {UNEVEN_COUNTS}
    reports = [report for report in reports if report.losses]
    for divisors in zip(
        *([each for loss in report.losses for each in loss.divisors] for report in reports), strict=False
    ):
        per_row = {round(divisor / report.rows, 6) for divisor, report in zip(divisors, reports, strict=True)}
        if len({*divisors}) > 1 and len(per_row) > 1:
            found.add(UNEVEN_DIVISORS)
    return found


def counts_are_even(reports: Sequence[Report]) -> bool:
    """Whether every mean over tokens or the like is, on this batch, a mean over samples too."""
    first = reports[0]
    return all(
        report.counts.keys() == first.counts.keys()
        and all(
            abs(count * first.rows - first.counts[call] * report.rows) < 1e-9 for call, count in report.counts.items()
        )
        for report in reports[1:]
    )


def fetch_numbers(reports: Sequence[Report], device: torch.device) -> None:
    """Read the losses and logged values that are still tensors, waiting for the GPUs only once."""
    slots: list[tuple[Any, str]] = [
        (loss, name) for report in reports for loss in report.losses for name in ("value", "checksum")
    ]
    slots += [(log.value if isinstance(log.value, Mark) else log, "value") for each in reports for log in each.logs]
    pending = {at: value for at, slot in enumerate(slots) if isinstance(value := getattr(*slot), Tensor)}
    if not pending:
        return
    numbers = torch.stack([value.to(device, torch.float64) for value in pending.values()]).tolist()
    for (at, value), number in zip(pending.items(), numbers, strict=True):
        kind = float if value.is_floating_point() else bool if value.dtype == torch.bool else int
        setattr(*slots[at], kind(number))
