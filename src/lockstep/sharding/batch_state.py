"""What the engine has to remember during one batch."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from lockstep.sharding.calls import Call
from lockstep.sharding.communication.operands import Operands
from lockstep.sharding.replicas.gpu_copies import GpuCopies
from lockstep.sharding.replicas.mirrors import Mirrors

if TYPE_CHECKING:
    from lockstep.sharding.backward.hooks import ShardsHook
    from lockstep.sharding.mesh import Mesh
    from lockstep.sharding.tensor import LocalShards, Sharded

# Identifies a tensor on every rank: its `op_hash`, its number among the tensors with that hash, and their count.
# It is a plain tuple, since the ranks pickle and exchange these after every batch.
Name = tuple[int, int, int]


class WeightReplicator(Protocol):
    """A quicker `collectives.replicate` for the model's weights. See replicas/weights.py."""

    def replicate(self, weight: Tensor) -> LocalShards | None:
        """The weight for each local shard, or None if the tensor is not one that this object handles."""

    def refresh(self) -> None:
        """Bring the copies on other devices up to date. Called before each backward pass."""


@dataclass
class ModelState:
    """What the engine knows of the model that the batches run on."""

    module: nn.Module = field(default_factory=nn.Module)  # whose weights `per_shard` replicates
    weights: WeightReplicator | None = None
    is_compiled: bool = False  # `torch.compile` has compiled something in this run
    copies: GpuCopies = field(default_factory=GpuCopies)  # of weights, on this process's other GPUs
    agreed: set[int] = field(default_factory=set)  # ids of the weights whose gradients are sums over all shards
    per_shard_norms: set[int] = field(default_factory=set)  # ids of tensors of BatchNorms that see one shard at a time
    # Whether the shards may do a piece of work, as a rehearsal of `per_shard` or a probe of a GPU kernel has found
    verdicts: dict[Hashable, bool] = field(default_factory=dict)


class Loan(NamedTuple):
    """A temporary whole copy of which TorchScript has taken a view. A write to that view would be lost."""

    copy: Tensor
    values: Tensor  # what the copy held when the view was taken
    line: str


class BatchState:
    """The state of the batch that is under way on a mesh."""

    def __init__(self) -> None:
        # These two last for the whole run.
        self.model = ModelState()
        self.gathered = 0  # elements that have been gathered

        self.rows = 0  # samples in the whole batch
        self.in_step = False  # all ranks run the same code, so rules apply
        self.in_per_shard = False  # `per_shard` is running a function on one shard
        self.call: Call | None = None  # the call whose plan is running, for `strides.order_of_result`
        self.tensors: list[weakref.ref[Sharded]] = []  # all sharded tensors, in the order in which they were made
        self.held: dict[Name, Sharded] = {}  # those that were alive when the step ended; see lifetime.py
        self.lent: list[Loan] = []  # checked for writes when the step ends
        self.hooks: list[ShardsHook] = []  # the user's gradient hooks on sharded tensors
        self.mirrors = Mirrors()  # see Note [Writes without a version]
        self.operands: Operands | None = None  # set in a step whose replicated operands the ranks compare
        self.at_end = ExitStack()  # closed when the batch is over
        self._last_backward_pass = -1

        # For debuggers; see peeking.py. `peek` takes a tensor's name and its local shards, and returns all shards.
        self.peek: Callable[[str, list[Tensor]], list[Tensor]] | None = None
        self.on_new_values: Callable[[Sharded], None] | None = None  # called when a tensor is made or written to

    def before_backward(self) -> None:
        """Call whenever a gradient is about to reach the shards."""
        backward_pass = torch._C._current_graph_task_id()
        if backward_pass != self._last_backward_pass:
            self._last_backward_pass = backward_pass
            self.mirrors.refresh()
            if self.model.weights is not None:
                self.model.weights.refresh()
        for hook in self.hooks:
            hook.prepare()


@dataclass
class Samples:
    """The samples that the running code works on. `lockstep.randn_like` gives each its own noise."""

    indices: list[int]
    seed: int
    draws: int = 0  # calls of `randn_like` so far


# For code that is called without a sharded tensor to lead it to the mesh. Both are None again after the step.
current: Mesh | None = None  # while a step runs on a sharded batch
samples: Samples | None = None  # while any step runs
