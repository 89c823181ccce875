"""Compares a trial on some rows whole with one on the same rows in parts."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric

from lockstep.engine.plan import Plan
from lockstep.engine.steps import Step
from lockstep.engine.trials import Trial
from lockstep.merging import reports
from lockstep.merging.joiner import Evidence, Joiner, Misfit, Path
from lockstep.merging.snapshots import Scope
from lockstep.merging.trees import gap

GRADIENT_ROUNDING = 100  # times a value's: rounding can put a ReLU or a maximum on its other side


class Verdict(NamedTuple):
    """How well the parts gave the whole under one plan."""

    plan: Plan
    parts: Trial
    evidence: Evidence
    misfits: list[Misfit]

    @property
    def off(self) -> set[Path]:
        return {*(misfit.path for misfit in self.misfits), *self.evidence.suspects}

    @property
    def faults(self) -> tuple[int, int]:
        """To choose between plans. The loss comes first."""
        return sum(path[0] == "loss" for path in self.off), len(self.off)


@dataclass
class Judge:
    """For one rehearsal."""

    module: Any
    named: dict[str, Metric]
    step: Step
    scope: Scope
    device: torch.device
    rounding: float
    backward: bool
    is_random: bool = False
    noisy: set[Path] = field(default_factory=set)

    def verdict(self, plan: Plan, whole: Trial, parts: Trial, evidence: Evidence) -> Verdict:
        """It narrows the `evidence`."""
        joiner = Joiner(evidence, self.device, self.rounding, self.noisy, self.is_random)
        for report in (*whole.reports, *parts.reports):
            report.changes = {key: value for key, value in report.changes.items() if not self.scope.ignores(key[1])}
        if self.backward:
            self._compare_losses(joiner, whole, parts)
        reports.join(joiner, self.module, self.named, parts.reports, whole.reports[0])
        if self.step.outputs_wanted:
            outputs = [self.step.without_loss(outcome.output) for outcome in (*parts.outcomes, *whole.outcomes)]
            reports.join_outputs(joiner, outputs[:-1], parts.reports, outputs[-1])
        return Verdict(plan, parts, evidence, joiner.misfits)

    def _compare_losses(self, joiner: Joiner, whole: Trial, parts: Trial) -> None:
        if len(whole.passes) != len(parts.passes):
            joiner.check(("loss", 0), f"{len(parts.passes)} backward passes", f"{len(whole.passes)} backward passes")
        for at, ((wanted, wanted_grad), (found, grad)) in enumerate(zip(whole.passes, parts.passes, strict=False)):
            off = self._off(grad, wanted_grad)
            distance = max(gap(found, wanted, self.rounding), off / self.rounding / GRADIENT_ROUNDING)
            if math.isfinite(wanted + wanted_grad.sum()):
                joiner.check(("loss", at), f"{found:.7g} (with a gradient {off:.1%} off)", f"{wanted:.7g}", distance)
        if joiner.misfits or joiner.evidence.suspects:
            return
        # A step may set or change `.grad` by itself.
        for wanted_grad, grad in zip(whole.stepped, parts.stepped, strict=False):
            if wanted_grad.isfinite().all():
                distance = self._off(grad, wanted_grad) / self.rounding / GRADIENT_ROUNDING
                joiner.check(
                    ("gradient",), f"of length {grad.norm():.4g}", f"of length {wanted_grad.norm():.4g}", distance
                )

    def _off(self, grad: Tensor, wanted: Tensor) -> float:
        return ((grad - wanted).norm() / wanted.norm().clamp(min=self.rounding)).nan_to_num(math.inf, math.inf).item()
