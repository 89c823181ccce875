"""torch.func, forward-mode AD and the tracers. They know nothing of shards, so they get whole tensors."""

from typing import Any

import torch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves, tree_map_only

from lockstep.messages import UsageError
from lockstep.sharding import lifetime, views
from lockstep.sharding.lines import user_line
from lockstep.sharding.mesh import Mesh
from lockstep.sharding.tensor import Sharded, natively

_PROXY = torch._C._TorchDispatchModeKey.PROXY


def are_active(mesh: Mesh) -> bool:
    is_dual = forward_ad._current_level >= 0
    return is_dual or torch._C._are_functorch_transforms_active() or torch._C._is_tracing() or _makes_fx(mesh)


def _makes_fx(mesh: Mesh) -> bool:
    """While a segment is recorded, the `make_fx` is our own."""
    return torch._C._get_dispatch_mode(_PROXY) is not None and not mesh.sync.is_sealed


def call(mesh: Mesh, func: Any, args: tuple, kwargs: dict) -> Any:
    if _makes_fx(mesh):  # it would record the shards as constants
        raise UsageError(f"The line at {user_line()} is traced on a tensor of the batch. Pass lockstep.gather_rows(x).")
    if torch._C._is_tracing():  # it follows the wrappers, as TorchScript does
        # Its check compares two graphs, and the line numbers in this one would be ours.
        torch.Graph.set_global_print_source_ranges(False)  # type: ignore[attr-defined]
        with natively():
            return func(*args, **kwargs)
    with temporarily_clear_interpreter_stack():
        if not mesh.batch.in_step:
            lifetime.touch([x for x in tree_leaves((args, kwargs)) if type(x) is Sharded])
        args, kwargs = tree_map_only(Sharded, views.make_replicated, (args, kwargs))
    return func(*args, **kwargs)
