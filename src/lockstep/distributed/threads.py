"""How threads share the cores."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch


def use_cores(count: int) -> None:
    """As `torch.set_num_threads`, but for the calling thread only, and without its side effect on MKL.

    That function makes MKL insist on its threads even inside a parallel loop. On Intel processors, a batched
    `torch.linalg.solve` or `inv` then hangs or is wrong: https://github.com/pytorch/pytorch/issues/141358.
    """
    torch.get_num_threads()  # a thread's first call sets the default, which would later overwrite ours
    library = ctypes.CDLL(torch._C.__file__)
    with suppress(AttributeError):  # a torch without MKL
        library.MKL_Set_Num_Threads_Local(1 if count == 1 else 0)  # 0 has MKL follow OpenMP
        library.omp_set_num_threads(count)
    if torch.get_num_threads() != count:  # no MKL, or another OpenMP library was preloaded
        torch.set_num_threads(count)


@contextmanager
def patient_threads() -> Iterator[None]:
    """Threads that are started in here do not preempt others when they wake.

    gloo's network thread would, and then spin until its time is up, for a lock that the preempted thread holds.
    """
    with ExitStack() as undo:
        with suppress(AttributeError, OSError):  # not every system has this
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # which new threads inherit
                undo.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield
