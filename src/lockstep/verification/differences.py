"""Measures how far a layout's trace is from that of one device, and finds the first thing that differs."""

import math
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import NamedTuple, get_args

import numpy as np

from lockstep.verification.snapshots import NUMERIC, NUMERIC_KINDS
from lockstep.verification.tracing import Kind, Trace

KINDS: tuple[Kind, ...] = get_args(Kind)


class Tolerance(NamedTuple):
    """The largest gaps that count as rounding."""

    training: float  # for the loss and the weights
    other: float  # many metrics are computed in float32 whatever the model's precision

    def allows(self, row: str, gap: float) -> bool:
        """Whether a gap in this row of the report is small enough. A NaN is not."""
        if row in ("loss", "weights"):
            return gap <= self.training
        return gap <= self.other


def tolerance_for(coarse: bool) -> Tolerance:
    """A model is `coarse` if it goes through float32 itself."""
    if coarse:
        return Tolerance(training=1e-6, other=1e-4)
    return Tolerance(training=1e-9, other=1e-6)


class Difference(NamedTuple):
    """The first thing that differs under a layout."""

    step: float  # infinite if the losses and weights agree
    text: str


class _Series(NamedTuple):
    """The name of one list in `Trace.values`."""

    kind: Kind
    name: str

    @property
    def row(self) -> str:
        """Its row in the report. Each logged value has its own, and the other kinds have one each."""
        if self.kind != "logged":
            return self.kind
        if self.name in ("loss", "weights", *KINDS):  # which would be taken for another row
            return f"logged {self.name}"
        return self.name

    @property
    def description(self) -> str:
        if self.kind == "state":
            return self.name
        if self.kind == "logged":
            return f"the logged value {self.name}"
        return f"the outputs of {self.name}"


@dataclass
class Comparison:
    """Measures traces against that of one device."""

    reference: Trace
    ignored: set[_Series] = field(default_factory=set)
    repeats: bool = True  # a second run on one device trains alike

    @property
    def tolerance(self) -> Tolerance:
        return tolerance_for(self.reference.coarse)

    def ignore_what_differs_in(self, again: Trace) -> None:
        """Take a second trace of one device, and ignore what varies by itself, such as the time that a step took."""
        difference = self.first_difference(again)
        self.repeats = difference is None or math.isinf(difference.step)
        if self.repeats:
            self.ignored = set(self._differing_series(again))

    def gaps(self, trace: Trace) -> dict[str, float]:
        """Return the largest gap for each row of the report."""
        loss_gaps = [_gap(expected, actual) for expected, actual in self._loss_pairs(trace)]
        weight_gaps: list[float] = []
        for by_tensor in self._weight_gaps(trace):
            weight_gaps += by_tensor.values()
        rows = {"loss": max(loss_gaps, default=0.0), "weights": max(weight_gaps, default=0.0)}
        for series, gap in self._series_gaps(trace).items():
            rows[series.row] = max(gap, rows.get(series.row, 0.0))
        return rows

    def first_difference(self, trace: Trace) -> Difference | None:
        """Return the first step whose loss or weights differ, or else any other value that does."""
        if trace.failed:
            return Difference(0, "the run fails")
        weight_gaps = [*self._weight_gaps(trace), {}]  # one more, for the first loss that a shorter trace lacks
        for step, (losses, by_tensor) in enumerate(zip(self._loss_pairs(trace), weight_gaps, strict=False)):
            parts = self._differences_in_step(*losses, by_tensor)
            if parts:
                return Difference(step, f"step {step}, in {' and '.join(parts)}")
        differing = self._differing_series(trace)
        if differing:
            return Difference(math.inf, differing[0].description)
        return None

    def _differences_in_step(self, expected: float | None, loss: float | None, gaps: dict[str, float]) -> list[str]:
        """Describe the step's loss if it differs, and the first of its tensors that does."""
        parts = []
        if not self.tolerance.allows("loss", _gap(expected, loss)):
            parts.append(f"the loss ({expected or 0:.9g} against {loss or 0:.9g})")
        for name, gap in gaps.items():
            if not self.tolerance.allows("weights", gap):
                parts.append(f"the tensor {name} (by {gap:.1e})")
                break
        return parts

    def _loss_pairs(self, trace: Trace) -> list[tuple[float | None, float | None]]:
        """For each step, the reference's loss and the trace's. None if it did not get that far."""
        return list(zip_longest(self.reference.losses, trace.losses))

    def _weight_gaps(self, trace: Trace) -> list[dict[str, float]]:
        """For each step, the gap of each tensor."""
        by_step = []
        for by_tensor in trace.weight_gaps:
            if self.reference.coarse:  # Adam blows up float32's rounding in the few weights whose gradient is nearly 0
                by_step.append({name: gap.typical for name, gap in by_tensor.items()})
            else:
                by_step.append({name: gap.largest for name, gap in by_tensor.items()})
        return by_step

    def _series_gaps(self, trace: Trace) -> dict[_Series, float]:
        gaps = {}
        for kind in KINDS:
            expected = self.reference.values.get(kind, {})
            actual = trace.values.get(kind, {})
            for name in expected | actual:
                series = _Series(kind, name)
                if series not in self.ignored:
                    gaps[series] = _gap(expected.get(name), actual.get(name))
        return gaps

    def _differing_series(self, trace: Trace) -> list[_Series]:
        gaps = self._series_gaps(trace)
        return [series for series, gap in gaps.items() if not self.tolerance.allows(series.row, gap)]


def _gap(expected: object, actual: object) -> float:
    """The largest difference between two snapshots. It is infinite if they differ in anything but their numbers."""
    if isinstance(expected, dict) and isinstance(actual, dict) and expected.keys() == actual.keys():
        return max((_gap(expected[key], actual[key]) for key in expected), default=0.0)
    if isinstance(expected, list) and isinstance(actual, list):
        if len(expected) != len(actual):
            return math.inf
        return max(map(_gap, expected, actual), default=0.0)
    # With NumPy alone: once torch has used its threads, this process cannot fork another trial.
    if _is_numeric(expected) and _is_numeric(actual):
        return _array_gap(np.asarray(expected), np.asarray(actual))
    if type(expected) is type(actual) and np.array_equal(np.asarray(expected), np.asarray(actual)):
        return 0.0
    return math.inf


def _is_numeric(value: object) -> bool:
    return isinstance(value, NUMERIC) and np.asarray(value).dtype.kind in NUMERIC_KINDS


def _array_gap(expected: np.ndarray, actual: np.ndarray) -> float:
    """The largest difference between elements: absolute below 1, and relative above. Two NaNs are equal."""
    if expected.shape != actual.shape:
        return math.inf
    # Booleans and integers become floats, and complex numbers stay.
    expected = expected * 1.0
    actual = actual * 1.0
    both_nan = np.isnan(expected) & np.isnan(actual)
    differ = (expected != actual) & ~both_nan
    with np.errstate(invalid="ignore"):
        gaps = np.abs(expected - actual)[differ] / np.maximum(1, np.abs(expected[differ]))
    return float(np.nan_to_num(gaps, nan=math.inf, posinf=math.inf).max(initial=0))
