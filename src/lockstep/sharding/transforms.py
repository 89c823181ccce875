"""Calls under torch.func, forward-mode AD and the tracers. These know nothing of shards, so they get whole tensors."""

import torch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves, tree_map_only

from lockstep.messages import UsageError
from lockstep.sharding import lifetime, views
from lockstep.sharding.calls import Args, Kwargs, TorchFunction
from lockstep.sharding.lines import user_line
from lockstep.sharding.mesh import Mesh
from lockstep.sharding.tensor import Sharded, natively

_PROXY = torch._C._TorchDispatchModeKey.PROXY


def are_active(mesh: Mesh) -> bool:
    """Whether the running code is under forward-mode AD, torch.func, `torch.jit.trace` or `make_fx`."""
    return (
        forward_ad._current_level >= 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or _in_users_make_fx(mesh)
    )


def _in_users_make_fx(mesh: Mesh) -> bool:
    """While the mesh is sealed, the `make_fx` is our own. See Note [Segments]."""
    return torch._C._get_dispatch_mode(_PROXY) is not None and not mesh.sync.is_sealed


def call(mesh: Mesh, func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
    """Run a call while `are_active`."""
    if _in_users_make_fx(mesh):  # it would record the shards as constants
        raise UsageError(f"The line at {user_line()} is traced on a tensor of the batch. Pass lockstep.gather_rows(x).")
    if torch._C._is_tracing():  # `torch.jit.trace` follows the wrappers, as TorchScript does
        _hide_source_lines(mesh)
        with natively():
            return func(*args, **kwargs)
    with temporarily_clear_interpreter_stack():  # torch.func must not see the gathering
        if not mesh.batch.in_step:
            lifetime.touch([x for x in tree_leaves((args, kwargs)) if type(x) is Sharded])
        args, kwargs = tree_map_only(Sharded, views.make_replicated, (args, kwargs))
    return func(*args, **kwargs)


def _hide_source_lines(mesh: Mesh) -> None:
    """Until the batch ends. `torch.jit.trace` compares the text of two graphs, and one would name our lines."""
    if torch.Graph.global_print_source_ranges:  # type: ignore[attr-defined]
        show_source_lines = torch.Graph.set_global_print_source_ranges  # type: ignore[attr-defined]
        show_source_lines(False)
        mesh.batch.at_end.callback(show_source_lines, True)
