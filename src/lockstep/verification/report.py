"""How far each layout is from one device."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from lockstep.tables import table

if TYPE_CHECKING:
    from lockstep.verification.trials import Trace

TOLERANCE = 1e-9
METRIC_TOLERANCE = 1e-6  # many metrics are computed in float32 whatever the model's precision


def _gap(one: float | None, other: float | None) -> float:
    """Absolute below 1, relative above."""
    if one is None or other is None or not (math.isfinite(one) and math.isfinite(other)):
        return 0.0 if repr(one) == repr(other) else math.inf
    return abs(one - other) / max(1.0, abs(one))


def gaps(reference: "Trace", trace: "Trace") -> dict[str, float]:
    found = {
        "loss": max(map(_gap, reference.losses, trace.losses), default=0.0),
        "weights": max((gap for step in trace.weight_gaps for gap in step.values()), default=0.0),
    }
    for name in reference.metrics | trace.metrics:
        found[f"logged {name}" if name in found else name] = _gap(reference.metrics.get(name), trace.metrics.get(name))
    return found


def too_large(name: str, gap: float) -> bool:
    return not gap <= (TOLERANCE if name in ("loss", "weights") else METRIC_TOLERANCE)


class Difference(NamedTuple):
    step: float  # infinite if only a logged value differs
    text: str


def first_difference(reference: "Trace", trace: "Trace", weights: bool = True) -> Difference | None:
    for step, (one, other, by_tensor) in enumerate(zip(reference.losses, trace.losses, trace.weight_gaps, strict=True)):
        parts = [f"the loss ({one:.9g} against {other:.9g})"] if too_large("loss", _gap(one, other)) else []
        if tensor := next((name for name, gap in by_tensor.items() if weights and too_large("weights", gap)), None):
            parts.append(f"the tensor {tensor} (by {by_tensor[tensor]:.1e})")
        if parts:
            return Difference(step, f"step {step}, in {' and '.join(parts)}")
    differing = [name for name, gap in gaps(reference, trace).items() if name != "weights" and too_large(name, gap)]
    return Difference(math.inf, f"the logged value {differing[0]}") if differing else None


@dataclass
class Report:
    differences: dict[str, dict[str, float]]  # by layout, then "loss", "weights" and each logged value
    first: str | None = None
    cause: str | None = None

    @property
    def ok(self) -> bool:
        return self.first is None

    def __str__(self) -> str:
        names = dict.fromkeys(name for found in self.differences.values() for name in found)
        rows = [[name, *(_cell(name, found.get(name, 0.0)) for found in self.differences.values())] for name in names]
        shown = table([["largest difference from one device", *self.differences], *rows])
        if self.ok:
            return f"{shown}\n\nOK: every layout computes what one device does."
        return f"{shown}\n\nMISMATCH. First difference: {self.first}.\nLikely cause: {self.cause}"


def _cell(name: str, gap: float) -> str:
    shown = f"{gap:.1e}" if gap else "0"
    return f"{shown} !" if too_large(name, gap) else shown
