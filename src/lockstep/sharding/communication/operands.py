"""Finds a replicated tensor that is not the same on all ranks, as one from a generator without a seed is.

Such a tensor does harm only where it meets the shards, since each rank then takes its rows from other values. So in
a checked step each such operand is summarised in three numbers, which the ranks compare when the batch is over. A hash
would not do: on GPUs the ranks' values may differ in their last bits.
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
LARGEST = 1e6  # values are clamped to this, so that a mask's huge values do not drown the others

# Identifies an operand on every rank: the call's `op_hash`, the operand's shape, and its number among those with both.
# It is a plain tuple, since the ranks pickle and exchange these.
Name = tuple[int, tuple[int, ...], int]
Report = dict[Name, list[float]]  # one rank's summaries


def is_checked(step: int) -> bool:
    """Whether to check this step: 1, 2, 3, 4, 8, 16 and so on, and every 256th. A check waits for the GPU."""
    return step <= 4 or step.bit_count() == 1 or step % 256 == 0


class _Operand(NamedTuple):
    summary: Tensor  # its norm, and its projections on two fixed directions
    tolerance: float  # as a share of the norm
    line: str


class Operands:
    """The replicated operands of one batch. The model's `weights` are left out, since drift.py keeps them equal."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        self._weight_ids = set(map(id, weights))
        self._found: dict[Name, _Operand] = {}
        self._counts: Counter[tuple[int, tuple[int, ...]]] = Counter()
        self._directions: dict[torch.device, Tensor] = {}

    def note(self, x: Tensor, op_hash: int, line: str = "") -> None:
        """Record an operand of the call that has this hash."""
        if id(x) in self._weight_ids or not has_plain_memory(x) or x.is_meta or not x.numel():
            return
        if torch._C._functorch.is_functorch_wrapped_tensor(x) or torch.compiler.is_compiling():
            return
        shape = tuple(x.shape)
        self._counts[op_hash, shape] += 1
        name = (op_hash, shape, self._counts[op_hash, shape])
        self._found[name] = _Operand(self._summary(x), _tolerance(x), line or user_line())

    @torch.no_grad()
    def _summary(self, x: Tensor) -> Tensor:
        values = x.detach()
        if x.is_complex():
            values = torch.view_as_real(values)
        values = _sample(values).double()
        if x.is_floating_point():
            values = values.nan_to_num(nan=1.0, posinf=2.0, neginf=-2.0).clamp(-LARGEST, LARGEST)
        directions = self._directions_on(x.device)[:, : len(values)]
        projections = (directions * values).sum(1)
        return torch.cat([values.norm()[None], projections])

    def _directions_on(self, device: torch.device) -> Tensor:
        """Two vectors that are as good as random, and made without a draw from the generator."""
        if device not in self._directions:
            integers = torch.arange(1, 2 * ELEMENTS + 1, dtype=torch.float64, device=device)
            self._directions[device] = integers.square().sin().view(2, ELEMENTS)
        return self._directions[device]

    def report(self) -> Report:
        """This rank's summaries, read from each device in one copy."""
        report: Report = {}
        for device in self._directions:
            names = [name for name, operand in self._found.items() if operand.summary.device == device]
            summaries = torch.stack([self._found[name].summary for name in names])
            report.update(zip(names, summaries.tolist(), strict=True))
        return report

    def check(self, reports: Sequence[Report]) -> None:
        """Raise if the ranks' reports differ.

        A rank without rows may have skipped a call, so each operand is compared among the ranks that have it.
        """
        for name, operand in self._found.items():
            summaries = [report[name] for report in reports if name in report]
            largest_norm = max(summary[0] for summary in summaries)
            allowed = operand.tolerance * largest_norm
            if any(max(values) - min(values) > allowed for values in zip(*summaries, strict=True)):
                _, shape, _ = name
                raise UsageError(
                    f"At {operand.line}, the batch meets a tensor of shape {list(shape)} that differs between the "
                    "ranks, so they would mix different values. It usually comes from a generator without a seed, "
                    "a set's order or the rank. Draw with torch.rand or np.random.rand, which are seeded for each "
                    "step, or make the generator once, as an attribute of the module."
                )


def _sample(values: Tensor) -> Tensor:
    """At most `ELEMENTS` of the values, in one dimension. A large tensor is indexed, since flattening may copy it."""
    if values.numel() <= ELEMENTS:
        return values.flatten()
    positions = torch.arange(ELEMENTS, device=values.device) * (values.numel() - 1) // (ELEMENTS - 1)
    if values.ndim == 1:
        return values[positions]
    return values[torch.unravel_index(positions, values.shape)]


def _tolerance(x: Tensor) -> float:
    """How far the ranks' summaries may differ, as a share of the norm."""
    if x.dtype == torch.float64:
        return 1e-9 if x.is_cpu else 1e-6
    if x.dtype == torch.complex128 or not (x.is_floating_point() or x.is_complex()):
        return 1e-9
    if x.is_cpu and x.itemsize >= 4:
        return 1e-4
    return 5e-2  # GPUs may choose different kernels, and a float32 tensor there may have come from half precision
