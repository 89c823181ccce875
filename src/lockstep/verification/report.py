"""How far each layout is from one device."""

import math
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from lockstep.tables import table
from lockstep.verification.tracing import NUMERIC, Trace

TOLERANCE = 1e-9
METRIC_TOLERANCE = 1e-6  # many metrics are computed in float32 whatever the model's precision
COARSE_TOLERANCE = 1e-6, 1e-4  # for both, if the model itself goes through float32
_DESCRIBED = {"outputs": "the outputs of {}", "predictions": "the outputs of {}", "logged": "the logged value {}"}


def _gap(one: Any, other: Any) -> float:
    """Absolute below 1, relative above."""
    if isinstance(one, dict) and isinstance(other, dict) and one.keys() == other.keys():
        one, other = list(one.values()), [other[key] for key in one]
    if isinstance(one, list) and isinstance(other, list):
        return max(map(_gap, one, other), default=0.0) if len(one) == len(other) else math.inf
    # With NumPy alone: once torch has used its threads, this process cannot fork another trial.
    if not all(isinstance(each, NUMERIC) and np.asarray(each).dtype.kind in "biufc" for each in (one, other)):
        return 0.0 if type(one) is type(other) and np.array_equal(one, other) else math.inf
    one, other = np.asarray(one) * 1.0, np.asarray(other) * 1.0
    if one.shape != other.shape:
        return math.inf
    differ = (one != other) & ~(np.isnan(one) & np.isnan(other))
    with np.errstate(invalid="ignore"):
        gaps = np.abs(one - other)[differ] / np.maximum(1, np.abs(one[differ]))
    return float(np.nan_to_num(gaps, nan=math.inf, posinf=math.inf).max(initial=0))


def too_large(name: str, gap: float, coarse: bool) -> bool:
    exact, other = COARSE_TOLERANCE if coarse else (TOLERANCE, METRIC_TOLERANCE)
    return not gap <= (exact if name in ("loss", "weights") else other)


class Difference(NamedTuple):
    """The first thing that differs under a layout."""

    step: float  # infinite if the losses and weights agree
    text: str


@dataclass
class Comparison:
    """Measures traces against that of one device."""

    reference: Trace
    ignored: set[tuple[str, str]] = field(default_factory=set)
    repeats: bool = True  # a second run on one device trains alike

    def ignore_what_differs_in(self, again: Trace) -> None:
        """Such as the time that a step took."""
        first = self.first_difference(again)
        self.repeats = first is None or math.isinf(first.step)
        if self.repeats:
            self.ignored = {
                key for key, gap in self._values(again).items() if too_large("", gap, self.reference.coarse)
            }

    def _values(self, trace: Trace) -> dict[tuple[str, str], float]:
        found = {}
        for kind in ("logged", "outputs", "predictions", "state"):
            wanted, own = self.reference.values.get(kind, {}), trace.values.get(kind, {})
            for name in wanted | own:
                if (kind, name) not in self.ignored:
                    found[kind, name] = _gap(wanted.get(name), own.get(name))
        return found

    def _weights(self, trace: Trace) -> list[dict[str, float]]:
        # Adam blows up float32's rounding in the few weights whose gradient is nearly 0.
        return [{name: gaps[self.reference.coarse] for name, gaps in step.items()} for step in trace.weight_gaps]

    def _losses(self, trace: Trace) -> list[tuple]:
        return list(zip_longest(*(each.values.get("loss", {}).get("loss", []) for each in (self.reference, trace))))

    def gaps(self, trace: Trace) -> dict[str, float]:
        found = {
            "loss": max((_gap(*pair) for pair in self._losses(trace)), default=0.0),
            "weights": max((gap for step in self._weights(trace) for gap in step.values()), default=0.0),
        }
        for (kind, name), gap in self._values(trace).items():
            row = (
                kind
                if kind != "logged"
                else f"logged {name}"
                if name in ("loss", "weights", "state", *_DESCRIBED)
                else name
            )
            found[row] = max(gap, found.get(row, 0.0))
        return found

    def first_difference(self, trace: Trace) -> Difference | None:
        if trace.error:
            return Difference(0, "the run fails")
        coarse = self.reference.coarse
        for step, ((one, other), by_tensor) in enumerate(
            zip(self._losses(trace), [*self._weights(trace), {}], strict=False)
        ):
            parts = (
                [f"the loss ({one or 0:.9g} against {other or 0:.9g})"]
                if too_large("loss", _gap(one, other), coarse)
                else []
            )
            if tensor := next((name for name, gap in by_tensor.items() if too_large("weights", gap, coarse)), None):
                parts.append(f"the tensor {tensor} (by {by_tensor[tensor]:.1e})")
            if parts:
                return Difference(step, f"step {step}, in {' and '.join(parts)}")
        differing = (key for key, gap in self._values(trace).items() if too_large("", gap, coarse))
        return next((Difference(math.inf, _DESCRIBED.get(kind, "{}").format(name)) for kind, name in differing), None)


@dataclass
class Report:
    """The result of `verify`."""

    differences: dict[
        str, dict[str, float]
    ]  # by layout, then "loss", "weights", each logged value, "outputs" and so on
    first: str | None = None
    cause: str | None = None
    coarse: bool = False

    @property
    def ok(self) -> bool:
        return self.first is None

    def __str__(self) -> str:
        names = dict.fromkeys(name for found in self.differences.values() for name in found)
        rows = [
            [name, *(self._cell(name, found.get(name, 0.0)) for found in self.differences.values())] for name in names
        ]
        shown = table([["largest difference from one device", *self.differences], *rows])
        if self.coarse:
            shown += "\n\nThe model computes a part of its step in float32, so only that precision is asked of it."
        if self.ok:
            return f"{shown}\n\nOK: every layout computes what one device does."
        return f"{shown}\n\nMISMATCH. First difference: {self.first}.\nLikely cause: {self.cause}"

    def _cell(self, name: str, gap: float) -> str:
        shown = f"{gap:.1e}" if gap else "0"
        return f"{shown} !" if too_large(name, gap, self.coarse) else shown
