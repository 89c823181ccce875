"""Counts what a step asks of one simulated GPU among many. The other ranks are stand-ins, which hold what it holds."""

import gc
from collections import Counter
from contextlib import ExitStack
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from simulated_gpu import counts
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from lockstep import trees
from lockstep.sharding import interceptors, splitting, steps
from lockstep.sharding.draws import rnn_dropout
from lockstep.sharding.mesh import Mesh
from lockstep.sharding.replicas.weights import Weights
from lockstep.sharding.rules.layers.vision import add_torchvision
from lockstep.sharding.tensor import Sharded, from_local

GPU = torch.device("cuda", 0)


class Program(NamedTuple):
    net: nn.Module
    batch: tuple  # of one rank: tensors with a row for each sample, and lists with an item for each
    loss: Any  # of the net and the batch's items
    dtype: torch.dtype | None = None  # of autocast


class Peers:
    """The last rank's view of the others. Its own rows begin furthest into a draw."""

    def __init__(self, size):
        self.size = size
        self.rank = size - 1
        self._sent = {}

    def all_gather_object(self, topic, value=None, where=""):
        return [value] * self.size

    def announce(self, kind, topic, where, size=0, may_pad=False):
        return size

    def all_gather(self, tensor):
        return tensor.expand(self.size, *tensor.shape).contiguous()

    def broadcast_bytes(self, message, source):
        """Another rank sends what this one last sent of that size."""
        if source == self.rank:
            self._sent[len(message)] = message.cpu()
        elif len(message) in self._sent:
            message.copy_(self._sent[len(message)])

    def all_reduce_async(self, tensor):
        return lambda: None


class Arithmetic(TorchDispatchMode):
    flops = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if Sharded in types:
            return NotImplemented
        result = func(*args, **kwargs or {})
        if func._opname == "_grouped_mm":
            self.flops += 2 * args[0].numel() * args[1].shape[-1]
        elif func.overloadpacket in flop_registry:
            self.flops += flop_registry[func.overloadpacket](*args, **kwargs or {}, out_val=result)
        return result


def measured(net, step):
    """The counts of a second step. The peak of the memory includes the weights and their gradients."""
    step()
    net.zero_grad()
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = counts()
    with Arithmetic() as arithmetic:
        step()
    return counts() - before + Counter(flops=arithmetic.flops, memory=torch.cuda.max_memory_allocated())


def _on_gpu(batch):
    return trees.map_leaves(torch.Tensor, lambda x: x.to(GPU), batch)


def _backward(program, net, batch):
    with torch.autocast("cuda", program.dtype, enabled=program.dtype is not None):
        loss = program.loss(net, *batch)
    loss.backward()


def _gather_copies(output, own, *_, **__):
    output.view(-1, len(own)).copy_(own)


def under_stock_ddp(program, ranks, sync_batchnorm=False):
    net = program.net.train().to(GPU)
    if sync_batchnorm:
        net = nn.SyncBatchNorm.convert_sync_batchnorm(net)
    batch = _on_gpu(program.batch)
    dist.init_process_group("fake", rank=ranks - 1, world_size=ranks, store=FakeStore())
    try:
        ddp = nn.parallel.DistributedDataParallel(net, init_sync=False, gradient_as_bucket_view=True)
        ddp.register_comm_hook(None, noop_hook)  # torch's fake ranks return no sum
        with mock.patch.object(dist, "all_gather_single", _gather_copies):  # nor what SyncBatchNorm gathers
            _backward(program, ddp, batch)  # it makes its buckets anew in the next step
            return measured(net, lambda: _backward(program, ddp, batch))
    finally:
        dist.destroy_process_group()


def under_lockstep(program, ranks):
    net = program.net.train().to(GPU)
    own = _on_gpu(program.batch)
    mesh = Mesh(ranks, [GPU], Peers(ranks))
    rows = len(own[0])
    mesh.batch.rows = rows * ranks
    weights = mesh.batch.model.weights = Weights(mesh, net.parameters())

    def of_sample(x, shard_id):
        """As a loader sends it: a large tensor stays with its sample's rank, and all get a small one."""
        if x.nbytes <= 2**14:
            return x
        dim = next(dim for dim, size in enumerate(x.shape) if size > 1)
        shard = x if shard_id == ranks - 1 else x.narrow(dim, 0, 0)
        return from_local([shard], dim, mesh.held_by(shard_id, x.shape[dim]), range(x.ndim))

    def whole(item):
        if isinstance(item, list):
            return [
                trees.map_leaves(torch.Tensor, lambda x, at=at: of_sample(x, at), each)
                for at in range(ranks)
                for each in item
            ]
        return from_local([item], 0, mesh.even(rows * ranks))

    def step():
        with steps.stepping(mesh):
            _backward(program, net, [whole(item) for item in own])
        weights.end_batch()
        mesh.batch.held = {}
        mesh.batch.tensors = []
        mesh.batch.mirrors.clear()

    with ExitStack() as undo:
        interceptors.install(undo)
        add_torchvision()
        undo.enter_context(rnn_dropout.in_layers())
        undo.enter_context(splitting.splitting_at(splitting.layers_of(net)))
        undo.callback(weights.close)
        return measured(net, step)
