"""The settings of the whole process that a run changes."""

import os
from contextlib import ExitStack

import torch
from torch._inductor import config as inductor

from lockstep.distributed.threads import use_cores
from lockstep.lightning_api import pl

_NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"


def set_up(undo: ExitStack, devices_on_node: int, deterministic: bool) -> None:
    """Set the process up for a run. Closing `undo` leaves its settings and generators as they were."""
    threads = torch.get_num_threads()
    undo.callback(use_cores, threads)
    undo.enter_context(pl.utilities.seed.isolate_rng(include_cuda=False))
    # Lightning sets this for its launchers. Left on, every optimizer step asks the driver for its GPUs anew.
    if _NVML_CHECK in os.environ:
        undo.callback(os.environ.update, {_NVML_CHECK: os.environ.pop(_NVML_CHECK)})
    undo.enter_context(inductor.patch(fallback_random=True))  # compiled code draws what eager code draws
    if deterministic:
        use_cores(1)  # a kernel's order of addition depends on its threads
        _use_exact_kernels(undo)
    elif "OMP_NUM_THREADS" not in os.environ:
        use_cores(max(1, threads // devices_on_node))


def _use_exact_kernels(undo: ExitStack) -> None:
    """Turn off TF32, and cuDNN's choice of kernels by their speed."""
    cudnn = torch.backends.cudnn
    # Only torch's newer settings, since it refuses to read the older ones once a user has set these.
    for operation in (torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn):  # type: ignore[attr-defined]
        _set(operation, "fp32_precision", "ieee", undo)
    _set(cudnn, "benchmark", False, undo)


def _set(owner: object, setting: str, value: object, undo: ExitStack) -> None:
    """Not `patch`: these settings are properties, which cannot be deleted."""
    undo.callback(setattr, owner, setting, getattr(owner, setting))
    setattr(owner, setting, value)
