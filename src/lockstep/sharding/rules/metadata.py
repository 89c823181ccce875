"""Questions about a tensor that need none of its values, as `x.numel()` and `x.is_cuda`.

They need no plan. A sharded tensor has the whole's shape, strides and dtype, so it answers them itself.
"""

import torch
from torch import Tensor

from lockstep.sharding import views
from lockstep.sharding.calls import TorchFunction
from lockstep.sharding.dispatch import NATIVE, WRAPPER_RULES
from lockstep.sharding.rules.table import functions
from lockstep.sharding.tensor import Sharded

_ATTRIBUTES = """requires_grad layout is_cuda is_cpu is_meta is_mps is_xpu is_xla is_nested is_sparse is_sparse_csr
    is_quantized is_mkldnn itemsize nbytes _version"""
_METHODS = """numel nelement ndimension stride is_contiguous is_floating_point is_complex is_signed is_conj is_neg
    is_inference element_size get_device is_pinned _is_zerotensor result_type is_same_size"""
NATIVE.update(getattr(Tensor, name).__get__ for name in _ATTRIBUTES.split())
NATIVE.update(functions(_METHODS))

_DETACHING = (Tensor.detach, torch.detach, torch.ops.aten.detach.default, views.GET_DATA)


def base_of(_: TorchFunction, x: Sharded) -> Sharded | None:
    """`x._base`: the tensor that autograd takes `x` for a view of. A `detach` ends the chain of views."""
    base = None
    while x.source is not None and x.source.func not in _DETACHING:
        if not x.source.is_former_self:
            base = x.source.base
        x = x.source.base
    return base


def is_view(func: TorchFunction, x: Sharded) -> bool:
    return base_of(func, x) is not None


WRAPPER_RULES[Tensor._base.__get__] = base_of  # type: ignore[union-attr]
WRAPPER_RULES[Tensor._is_view] = is_view
