"""Keeps a gradient that is not finite from the weights, without reading it.

Note [Finite without waiting]
To read a value, the host must wait for the GPU. Fused Adam and AdamW skip a step by themselves when their `found_inf`
is 1. So with those, a flag on the device holds the weights still from the first bad gradient on, and the host reads it
only before something is logged, validated or saved. All ranks set it from the same numbers.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

MOST_UNREAD = 100  # backward passes, so that a run that has diverged ends soon even if it never logs


def fits(optimizer: Any) -> bool:
    """Other optimizers mishandle `found_inf`."""
    adam = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
    return adam and all(group["fused"] for group in optimizer.param_groups)


class Latch:
    """The flag, and for each backward pass since it was last read, a check that raises if that one set it."""

    def __init__(self) -> None:
        self._optimizer: Any = None
        self._checks: list[Callable[[], None]] = []

    def watch(self, optimizer: Any, values: Tensor, check: Callable[[], None]) -> None:
        """From now on the optimizer does nothing, unless all `values` are finite."""
        if optimizer is not self._optimizer:
            self.read()
            self.release()
            self._optimizer, self._one = optimizer, values.new_ones((), dtype=torch.float32)
            optimizer.found_inf = torch.zeros_like(self._one)
        # GradScaler's kernel, which sets the flag and never clears it.
        values = values.float() if values.dtype == torch.bfloat16 else values  # for which CUDA lacks the kernel
        torch._amp_foreach_non_finite_check_and_unscale_([values], optimizer.found_inf, self._one)
        self._checks.append(check)
        if len(self._checks) >= MOST_UNREAD:
            self.read()

    def read(self) -> None:
        checks, self._checks = self._checks, []
        if checks and self._optimizer.found_inf.item():
            for check in checks:
                check()
            raise AssertionError("The weights are held still, and no check says why.")

    def release(self) -> None:
        if self._optimizer is not None:
            del self._optimizer.found_inf
        self._optimizer, self._checks = None, []
