"""The settings of the whole process that a run changes."""

import os
from contextlib import ExitStack
from typing import Any

import torch
from torch._inductor import config as inductor

from lockstep.distributed.threads import use_cores
from lockstep.lightning_api import pl


def set_up(undo: ExitStack, devices_on_node: int, deterministic: bool) -> None:
    """Share out the cores. Closing `undo` leaves the process's settings and generators as they were."""
    threads = torch.get_num_threads()
    undo.callback(use_cores, threads)
    undo.enter_context(pl.utilities.seed.isolate_rng(include_cuda=False))
    # Lightning sets this for its launchers. Left on, every optimizer step asks the driver for its GPUs anew.
    if (nvml := os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)) is not None:
        undo.callback(os.environ.update, PYTORCH_NVML_BASED_CUDA_CHECK=nvml)
    undo.enter_context(inductor.patch(fallback_random=True))  # compiled code draws what eager code draws
    if deterministic:
        use_cores(1)  # a kernel's order of addition depends on its threads
        # torch's newer settings alone: it refuses to read the older ones once a user has set these.
        operations: tuple[Any, ...] = (torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn)  # type: ignore[attr-defined]
        for operation in operations:
            undo.callback(setattr, operation, "fp32_precision", operation.fp32_precision)
            operation.fp32_precision = "ieee"
        torch.backends.cudnn.benchmark = False
    elif "OMP_NUM_THREADS" not in os.environ:
        use_cores(max(1, threads // devices_on_node))
