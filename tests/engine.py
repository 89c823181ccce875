"""The sharded tensor without a Trainer."""

from contextlib import ExitStack, contextmanager

import torch

from lockstep.sharding import interceptors, lifetime, steps, strides
from lockstep.sharding.communication import collectives
from lockstep.sharding.tensor import from_local


@contextmanager
def one_batch(mesh):
    """A step, and then the end of its batch, after which the tensors that are still held are plain."""
    with ExitStack() as undo:
        interceptors.install(undo)
        with steps.stepping(mesh):
            yield mesh
        mesh.batch.at_end.close()
        mesh.batch.held = {}
        survivors = lifetime.alive(mesh)
        names = mesh.peers.all_gather_object("the end", list(survivors)) if mesh.peers else []
        lifetime.end_batch(mesh, survivors, names)


def sharded(x, mesh, dim=0, runs=None):
    """A copy of a tensor, with its gradient and its strides."""
    partition = mesh.even(x.shape[dim]) if runs is None else mesh.partition(runs)
    shards = [shard.clone() for shard in collectives.scatter(x, dim, partition)]
    return from_local(shards, dim, partition, strides.order_of(x.stride()))


def weighted_sum(y):
    """A loss in which no two elements count alike."""
    return (y * torch.arange(y.numel(), device=y.device).cos().view(y.shape)).sum()
