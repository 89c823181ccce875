"""Finds a replicated tensor that is not the same on all ranks, as one from a generator without a seed is.

Such a tensor does harm only where it meets the shards, since each rank then takes its rows from other values. So in
a checked step each is summed up there in three numbers, which the ranks compare when the batch is over. A hash would
not do: on GPUs the ranks' values may differ in their last bits.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep.messages import UsageError
from lockstep.sharding.lines import user_line
from lockstep.sharding.memory import has_plain_memory

ELEMENTS = 2048  # that are read of a tensor, evenly spread
LARGEST = 1e6  # so that a mask's huge values do not drown the others

Name = tuple[int, tuple[int, ...], int]  # the call's `op_hash`, the operand's shape, and its number among those
Report = dict[Name, list[float]]


def is_checked(step: int) -> bool:
    """Steps count from 1. Checks wait for the GPU, so they get rarer."""
    return step <= 4 or step.bit_count() == 1 or step % 256 == 0


class _Operand(NamedTuple):
    summary: Tensor  # its norm, and its lengths in two directions
    tolerance: float  # as a share of the norm
    line: str


class Operands:
    """The replicated operands of one batch. The model's `weights` are left out, since drift.py keeps them equal."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        self._weight_ids = set(map(id, weights))
        self._found: dict[Name, _Operand] = {}
        self._counts: Counter[tuple] = Counter()
        self._directions: dict[torch.device, Tensor] = {}

    def note(self, x: Tensor, op_hash: int, line: str = "") -> None:
        if id(x) in self._weight_ids or not has_plain_memory(x) or x.is_meta or not x.numel():
            return
        if torch._C._functorch.is_functorch_wrapped_tensor(x) or torch.compiler.is_compiling():
            return
        kind = op_hash, tuple(x.shape)
        self._counts[kind] += 1
        self._found[*kind, self._counts[kind]] = _Operand(self._summary(x), _tolerance(x), line or user_line())

    @torch.no_grad()
    def _summary(self, x: Tensor) -> Tensor:
        values = torch.view_as_real(x.detach()) if x.is_complex() else x.detach()
        count = min(values.numel(), ELEMENTS)
        if count < values.numel():
            places = torch.arange(count, device=x.device) * (values.numel() - 1) // (count - 1)
            values = values[torch.unravel_index(places, values.shape)] if values.ndim > 1 else values[places]
        values = values.flatten().double()
        if x.is_floating_point():
            values = values.nan_to_num(1.0, 2.0, -2.0).clamp(-LARGEST, LARGEST)
        if x.device not in self._directions:
            steps = torch.arange(1, 2 * ELEMENTS + 1, dtype=torch.float64, device=x.device)
            self._directions[x.device] = steps.square().sin().view(2, ELEMENTS)  # as good as random, without a draw
        return torch.cat([values.norm()[None], (self._directions[x.device][:, :count] * values).sum(1)])

    def report(self) -> Report:
        report: Report = {}
        for device in self._directions:
            names = [name for name, each in self._found.items() if each.summary.device == device]
            report.update(zip(names, torch.stack([self._found[name].summary for name in names]).tolist(), strict=True))
        return report

    def check(self, reports: Sequence[Report]) -> None:
        """A rank without rows may have skipped a call, so only operands that two ranks have are compared."""
        for name, operand in self._found.items():
            summaries = [report[name] for report in reports if name in report]
            allowed = operand.tolerance * max(summary[0] for summary in summaries)
            if any(max(values) - min(values) > allowed for values in zip(*summaries, strict=True)):
                raise UsageError(
                    f"At {operand.line}, the batch meets a tensor of shape {list(name[1])} that differs between the "
                    "ranks, so they would mix different values. It usually comes from a generator without a seed, "
                    "a set's order or the rank. Draw with torch.rand or np.random.rand, which are seeded for each "
                    "step, or make the generator once, as an attribute of the module."
                )


def _tolerance(x: Tensor) -> float:
    if not (x.is_floating_point() or x.is_complex()) or x.dtype in (torch.float64, torch.complex128):
        return 1e-9 if x.is_cpu or not x.is_floating_point() else 1e-6
    # GPUs may choose different kernels, and a float32 tensor may have come from half precision.
    return 1e-4 if x.is_cpu and x.itemsize >= 4 else 5e-2
