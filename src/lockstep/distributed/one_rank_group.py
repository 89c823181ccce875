"""The process group that the user's code finds during a run. See Note [One program]."""

import uuid
from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _create_work_from_future
from torch.distributed import distributed_c10d

from lockstep import trees
from lockstep.sharding import lifetime

if TYPE_CHECKING:
    from lockstep.distributed.one_rank import View

Tensors = Tensor | Sequence["Tensors"]


class OneRankGroup(dist.ProcessGroup):
    """A group of size 1 whose barrier and broadcast still reach the other ranks.

    The functions of `torch.distributed` call these methods, and each returns work that is already finished.
    """

    def __init__(self, view: "View") -> None:
        super().__init__(view.group.rank, 1)  # type: ignore[call-arg]
        self._view = view
        self._name = cast("distributed_c10d.GroupName", f"lockstep {uuid.uuid4().hex}")
        # torch looks a group up in these tables. Ours gets the true group's backend and ranks, under its own name.
        true_group = view.group.torch_group
        assert true_group is not None
        world = distributed_c10d._world
        world.pg_map[self] = world.pg_map[true_group]
        world.pg_group_ranks[self] = world.pg_group_ranks[true_group]
        world.pg_backend_config[self] = world.pg_backend_config[true_group]
        world.pg_names[self] = self._name
        world.pg_to_tag[self] = self._name
        torch._C._distributed_c10d._register_process_group(self._name, self)

    def rank(self) -> int:
        return self._view.rank

    def size(self) -> int:
        return 1

    @property
    def group_name(self) -> "distributed_c10d.GroupName":
        return self._name

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu")]  # so torch sends objects without a GPU

    def barrier(self, *_: object, **__: object) -> dist.Work:
        self._view.reachable.barrier("a barrier (None)")  # the topic of the strategy's `barrier()`, which it may meet
        return _finished_work()

    def broadcast(self, tensors: list[Tensor], options: dist.BroadcastOptions) -> dist.Work:  # type: ignore[override]
        return self._copy_from_rank(options.rootRank, tensors, tensors)

    def scatter(self, outputs: list[Tensor], inputs: Tensors, options: dist.ScatterOptions) -> dist.Work:  # type: ignore[override]
        return self._copy_from_rank(options.rootRank, outputs, inputs)

    def _copy_from_rank(self, source: int, outputs: list[Tensor], inputs: Tensors) -> dist.Work:
        # Older releases of torch pass a sharded tensor on as it is. It cannot be gathered in the midst of an exchange.
        own = lifetime.to_replicated(trees.leaves(Tensor, inputs))
        values = self._view.reachable.broadcast("a broadcast", own, source)
        # While a loader is made, every rank takes itself for the source, and may hold an object of another length.
        if outputs[0].numel() != values[0].numel():
            return _finished_work()
        return _copy_tensors(outputs, values)

    def _leave_unchanged(self, tensors: Tensors, *_: object, **__: object) -> dist.Work:
        """A reduction in place, among one rank."""
        return _finished_work(tensors)

    def _copy(self, outputs: Tensors, inputs: Tensors, *_: object, **__: object) -> dist.Work:
        """Any other collective, among one rank."""
        return _copy_tensors(outputs, inputs)

    # Older releases of torch have other names for some.
    monitored_barrier = barrier
    allreduce = allreduce_coalesced = reduce = _leave_unchanged  # type: ignore[assignment]
    allgather = all_gather_single = _allgather_base = _copy  # type: ignore[assignment]
    allgather_coalesced = all_gather_single_coalesced = allgather_into_tensor_coalesced = _copy  # type: ignore[assignment]
    reduce_scatter = reduce_scatter_single = _reduce_scatter_base = _copy  # type: ignore[assignment]
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced = _copy  # type: ignore[assignment]
    gather = gather_single = alltoall = all_to_all_single = alltoall_base = _copy  # type: ignore[assignment]


def destroy_one_rank_groups() -> None:
    """Take every `OneRankGroup` out of torch's tables. None of them may be the default group by then."""
    ours = [group for group in distributed_c10d._world.pg_map if isinstance(group, OneRankGroup)]
    for group in ours:
        dist.destroy_process_group(group)


@torch.no_grad()
def _copy_tensors(outputs: Tensors, inputs: Tensors) -> dist.Work:
    targets = trees.leaves(Tensor, outputs)  # none, on a rank that is not a gather's destination
    sources = trees.leaves(Tensor, inputs)
    if len(targets) > len(sources):
        raise ValueError(f"The world size is 1 under Lockstep, and this collective expects {len(targets)} results.")
    for target, source in zip(targets, sources, strict=False):
        target.copy_(source.reshape(target.shape))
    return _finished_work(targets)


def _finished_work(result: Tensors | None = None) -> dist.Work:
    future: torch.futures.Future[Tensors | None] = torch.futures.Future()
    future.set_result(result)
    return _create_work_from_future(future)
