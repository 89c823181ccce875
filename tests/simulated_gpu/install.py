"""Puts the simulated kernels in the place of CUDA's. `import torch` calls `install`; see launch.py."""

import atexit
import contextlib
import ctypes
import functools
import importlib
import importlib.util
import os
import warnings

import torch

from . import arithmetic, attention, counting, draws, memory, norms, recurrent  # noqa: F401  # they supply kernels
from .kernels import BORROWED, FILLED, Kernel, bare
from .library import variable

# These launch no kernel, or only serve the host code of a filled one.
LEFT_ALONE = set(
    """empty empty_strided as_strided as_strided_ view _reshape_alias unfold resize_ set_ is_set_to record_stream
    view_as_real view_as_complex _local_scalar_dense _efficientzerotensor _pin_memory is_pinned _resize_output_
    _assert_tensor_metadata _use_cudnn_ctc_loss _use_miopen_ctc_loss _fused_sdp_choice _flash_attention_forward
    _flash_attention_backward _efficient_attention_forward _efficient_attention_backward""".split()
)

# Of the operators on sparse COO tensors, these launch kernels of their own. The others call dense ones.
SPARSE = set(
    """_coalesce add add_ sub sub_ mul mul_ mm addmm bmm sparse_mask _sparse_mask_projection index_select
    _sparse_softmax _sparse_softmax_backward_data _sparse_sum_backward _sparse_sparse_matmul""".split()
)

RACED = 70  # the exit status of a process in which streams have raced, and that would have succeeded

_libraries = {}  # a kernel is registered for as long as its library lives


@functools.cache
def install():
    _replace_kernels("aten")
    _libraries["aten"].impl("copy_", bare(memory.copy), "CUDA", allow_override=True)
    torch.cuda._lazy_call(_replace_torchvision)  # not now, since it may be torchvision that is importing torch
    torch.cuda._device_count_nvml = lambda: int(os.environ.get("SIM_GPUS", 2))
    torch.backends.cudnn.enabled = False  # attention's choice of cuDNN has a switch of its own, which stays on
    torch._C._jit_override_can_fuse_on_gpu(False)  # TorchScript would compile kernels of its own
    variable("sim_on_wait").value = ctypes.cast(memory.on_wait, ctypes.c_void_p).value
    atexit.register(_at_exit)
    os._exit = _after_finishing(os._exit)  # forked workers end this way, which skips `atexit`
    os.register_at_fork(after_in_child=counting.forget)


def _replace_torchvision():
    if importlib.util.find_spec("torchvision"):
        importlib.import_module("torchvision")
        _replace_kernels("torchvision")


def _replace_kernels(space):
    library = _libraries[space] = torch.library.Library(space, "IMPL")
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for full_name in torch._C._dispatch_get_all_op_names():
        if not full_name.startswith(f"{space}::"):
            continue
        name, _, overload = full_name.removeprefix(f"{space}::").partition(".")
        operator = getattr(getattr(getattr(torch.ops, space), name), overload or "default")
        with warnings.catch_warnings(action="ignore"):  # that a kernel is replaced
            if name not in LEFT_ALONE and (has_kernel(full_name, "CUDA") or operator in BORROWED):
                library.impl(operator, _stand_in(operator), "CUDA", allow_override=True)
            if name in SPARSE and has_kernel(full_name, "SparseCUDA"):
                library.impl(operator, _stand_in(operator), "SparseCUDA", allow_override=True)


def _stand_in(operator):
    if operator._opname.startswith("_foreach_"):
        return _one_by_one(operator)
    kernel = Kernel(operator)
    return bare(kernel.filled if operator in FILLED else kernel.borrowed)


def _one_by_one(operator):
    """torch's own slow path. It counts as one kernel where a GPU would fuse it: for one device and one dtype."""

    def run(*args, **kwargs):
        tensors = next(each for each in args if isinstance(each, list))
        is_fused = len({(x.device, x.dtype) for x in tensors}) == 1 and tensors[0].is_cuda
        if is_fused:
            counting.add_kernel(tensors[0].device.index)
        with counting.already_counted() if is_fused else contextlib.nullcontext():
            return operator._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)

    return run


def _after_finishing(exit_now):
    def finish_and_exit(status):
        try:
            _finish()
        finally:
            exit_now(status or (RACED if counting.has_raced() else 0))

    return finish_and_exit


def _at_exit():
    _finish()
    if counting.has_raced():
        os._exit(RACED)


def _finish():
    variable("sim_on_wait").value = 0  # C must not call an interpreter that is shutting down
    counting.report()
