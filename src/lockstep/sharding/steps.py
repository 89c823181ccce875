"""The settings under which a step runs on a sharded batch."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from lockstep.messages import UsageError
from lockstep.sharding import batch_state, lifetime
from lockstep.sharding.mesh import Mesh


@contextmanager
def stepping(mesh: Mesh) -> Iterator[None]:
    """Mark code that all ranks run together, so that the rules apply to it. It may be nested."""
    if mesh.batch.in_step:
        yield
        return
    outer_mesh = batch_state.current
    batch_state.current = mesh
    mesh.batch.in_step = True
    try:
        with (
            torch.autograd.set_multithreading_enabled(False),  # threads would reorder the collectives
            # A compiler fuses the work of the shards that a process holds, so the bits would depend on who holds them.
            torch.compiler.set_stance("force_eager") if mesh.ordered else nullcontext(),
            torch.jit.optimized_execution(False),  # a fused kernel would read the wrapper's memory, and it has none
        ):
            yield
    finally:
        batch_state.current = outer_mesh
        mesh.batch.in_step = False
        mesh.batch.in_per_shard = False
    mesh.batch.held = lifetime.alive(mesh) if mesh.peers else {}  # see Note [Outside a step]
    _refuse_lost_writes(mesh)


def _refuse_lost_writes(mesh: Mesh) -> None:
    """Raise if TorchScript has written to a gathered copy, since that write never reached the shards."""
    loans = mesh.batch.lent
    mesh.batch.lent = []
    for copy, values_before, line in loans:
        if not torch.equal(copy.nan_to_num(), values_before.nan_to_num()):
            raise UsageError(
                f"The TorchScript code at {line} writes to a view of a tensor. Pass it lockstep.gather_rows(tensor)."
            )
