"""What the engine has to remember during one batch."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from lockstep.sharding.communication.operands import Operands
from lockstep.sharding.replicas.gpu_copies import GpuCopies
from lockstep.sharding.replicas.mirrors import Mirrors

if TYPE_CHECKING:
    from lockstep.sharding.backward.hooks import ShardsHook
    from lockstep.sharding.mesh import Mesh
    from lockstep.sharding.tensor import LocalShards, Sharded

Name = tuple[int, int, int]  # of a tensor: its `op_hash`, its number among those with that hash, and their count


class WeightReplicator(Protocol):
    """Gives each shard the model's weights, in a quicker way than any tensor's. See weights.py."""

    def replicate(self, weight: Tensor) -> LocalShards | None: ...
    def refresh(self) -> None: ...


@dataclass
class ModelState:
    """What the engine knows of the model that the batches run on."""

    module: nn.Module = field(default_factory=nn.Module)  # whose weights `per_shard` replicates
    weights: WeightReplicator | None = None
    is_compiled: bool = False  # something has been, so far
    copies: GpuCopies = field(default_factory=GpuCopies)
    agreed: set[int] = field(default_factory=set)  # ids of the weights whose gradients are sums over all shards
    per_shard_norms: set[int] = field(default_factory=set)  # ids of tensors of BatchNorms that see one shard at a time
    verdicts: dict[tuple, bool] = field(
        default_factory=dict
    )  # of rehearsals and probes: whether shards may do the work


class Call(NamedTuple):
    func: Callable
    args: tuple
    kwargs: dict


class Loan(NamedTuple):
    """A whole copy of which TorchScript has taken a view. A write to that view would be lost."""

    copy: Tensor
    values: Tensor  # as they were then
    line: str


class BatchState:
    """The state of the batch that is under way on a mesh."""

    def __init__(self) -> None:
        self.model = ModelState()
        self.rows = 0
        self.gathered = 0  # elements, since the run began
        self.in_step = False  # all ranks run the same code, so rules apply
        self.in_per_shard = False  # `per_shard` is running a function on one shard
        self.call: Call | None = None  # that a rule is working on
        self.tensors: list[weakref.ref[Sharded]] = []  # in the order in which they were made
        self.held: dict[Name, Sharded] = {}  # those that were alive when the step ended; see lifetime.py
        self.lent: list[Loan] = []
        self.hooks: list[ShardsHook] = []
        self.mirrors = Mirrors()
        self.operands: Operands | None = None  # in a checked step
        self.at_end = ExitStack()  # closed when the batch is over
        self._last_pass = -1

        # For debuggers; see peeking.py
        self.peek: Callable[[str, list[Tensor]], list[Tensor]] | None = None  # from a name and our shards to all
        self.on_new_values: Callable[[Sharded], None] | None = None

    def before_backward(self) -> None:
        """Call whenever a gradient is about to reach the shards."""
        task = torch._C._current_graph_task_id()
        if task != self._last_pass:
            self._last_pass = task
            self.mirrors.refresh()
            if self.model.weights is not None:
                self.model.weights.refresh()
        for hook in self.hooks:
            hook.prepare()


@dataclass
class Samples:
    """Whose rows the running code works on. `lockstep.randn_like` gives each its own noise."""

    indices: list[int]
    seed: int
    draws: int = 0  # calls of `randn_like` so far


current: Mesh | None = None  # while a step runs on a sharded batch
samples: Samples | None = None  # while any step runs
