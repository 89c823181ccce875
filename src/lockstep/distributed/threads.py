"""How many cores a thread's kernels use."""

import ctypes
from contextlib import suppress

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
