"""Keeps a gradient that is not finite from the weights, without reading it.

Note [Finite without waiting]
To read a value, the host must wait for the GPU. Fused Adam and AdamW skip a step by themselves when their `found_inf`
is 1. So with those, a flag on the device holds the weights still from the first bad gradient on, and the host reads it
only before something is logged, validated or saved. All ranks set it from the same numbers.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.optim import Optimizer

MOST_UNREAD = 100  # backward passes, so that a run that has diverged ends soon even if it never logs


def honours_found_inf(optimizer: Optimizer) -> bool:
    """Whether it is fused Adam or AdamW. Other optimizers mishandle `found_inf`."""
    is_adam = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
    return is_adam and all(group["fused"] for group in optimizer.param_groups)


class DeferredNanCheck:
    """The flag, and for each backward pass since it was last read, a check that raises if that pass set it."""

    _found_inf: Tensor  # the flag, while there is an optimizer
    _scale: Tensor  # 1, since the kernel that sets the flag also multiplies

    def __init__(self) -> None:
        self._optimizer: Optimizer | None = None
        self._checks: list[Callable[[], None]] = []

    def watch(self, optimizer: Optimizer, values: Tensor, check: Callable[[], None]) -> None:
        """From now on the optimizer does nothing, unless all `values` are finite. `check` raises if they are not."""
        if optimizer is not self._optimizer:
            self.raise_if_found()
            self.release()
            self._optimizer = optimizer
            self._scale = values.new_ones((), dtype=torch.float32)
            self._found_inf = torch.zeros_like(self._scale)
            vars(optimizer)["found_inf"] = self._found_inf
        if values.dtype == torch.bfloat16:  # for which CUDA lacks the kernel
            values = values.float()
        # GradScaler's kernel, which sets the flag and never clears it.
        torch._amp_foreach_non_finite_check_and_unscale_([values], self._found_inf, self._scale)
        self._checks.append(check)
        if len(self._checks) >= MOST_UNREAD:
            self.raise_if_found()

    def raise_if_found(self) -> None:
        """Read the flag, which waits for the GPU. If it is set, raise the error of the first pass that set it."""
        checks = self._checks
        self._checks = []
        if checks and self._found_inf.item():
            for check in checks:
                check()
            raise AssertionError("The weights are held still, and no check says why.")

    def release(self) -> None:
        """Take the flag off the optimizer."""
        if self._optimizer is not None:
            del vars(self._optimizer)["found_inf"]
        self._optimizer = None
        self._checks = []
