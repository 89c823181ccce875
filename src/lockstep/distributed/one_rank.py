"""What `torch.distributed` and the environment tell the user's code about ranks.

Note [One program]: under ddp every rank runs the user's program, and each value in it is one device's already. Code
that splits or adds up by rank would lose data, or count it twice. So during a run the program finds one rank:

                          world size   rank   barrier, broadcast   other collectives
    in a hook                  1       true          real           among one rank
    in a step                  1        0            real           among one rank
    while making a loader      1        0            real           among one rank
    while reading one          1        0       among one rank      among one rank

The rank is true in hooks so that one of them writes files. Whatever still differs between the ranks is taken from
rank 0, or ends the run: see batches/comparison.py, trainer/module_state.py and sharding/operands.py.
"""

import os
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _create_work_from_future
from torch.distributed import distributed_c10d
from torch.utils._pytree import tree_leaves
from torch.utils.data import Dataset, DistributedSampler

from lockstep.distributed.group import Group

_SIZES = """
    WORLD_SIZE LOCAL_WORLD_SIZE GROUP_WORLD_SIZE ROLE_WORLD_SIZE SLURM_NTASKS SLURM_NPROCS SLURM_STEP_NUM_TASKS
    SLURM_NNODES SLURM_JOB_NUM_NODES OMPI_COMM_WORLD_SIZE OMPI_COMM_WORLD_LOCAL_SIZE PMI_SIZE
""".split()
# Not LOCAL_RANK, by which code picks its GPU.
_RANKS = "RANK GROUP_RANK ROLE_RANK NODE_RANK SLURM_PROCID SLURM_NODEID OMPI_COMM_WORLD_RANK PMI_RANK".split()

Tensors = Tensor | Sequence["Tensors"]


class View:
    """Where the user's code stands in the table of Note [One program]."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.in_step = False
        self.is_loading = False
        self.is_alone = False  # the other ranks are not running this code
        self.rank_variables = {name: "0" for name in _RANKS if os.environ.get(name, "0") != "0"}

    @property
    def rank(self) -> int:
        return 0 if self.in_step or self.is_loading else self.group.rank


current: View | None = None  # during a run on several ranks


@contextmanager
def shown(group: Group) -> Iterator[None]:
    """Wraps a run."""
    global current
    if current is not None or group.size == 1:
        yield
        return
    current = View(group)
    sampler_init = DistributedSampler.__init__

    def init_for_one_rank(
        sampler: DistributedSampler, dataset: Dataset, num_replicas: Any = None, rank: Any = None, *args: Any, **kw: Any
    ) -> None:
        """`setup` sees the true rank, which torch would refuse among one."""
        is_of_this_run = num_replicas in (None, 1)
        sampler_init(sampler, dataset, num_replicas, 0 if is_of_this_run else rank, *args, **kw)

    try:
        with ExitStack() as undo:
            undo.enter_context(_environment({name: "1" for name in _SIZES if name in os.environ}))
            undo.enter_context(mock.patch.object(DistributedSampler, "__init__", init_for_one_rank))
            undo.enter_context(mock.patch.object(distributed_c10d, "_new_group_with_tag", _new_group))
            dist.GroupMember.WORLD = OneRank(current)
            yield
    finally:
        if isinstance(dist.group.WORLD, OneRank):  # else the user has destroyed it
            dist.GroupMember.WORLD = group.torch_group
        for each in [each for each in distributed_c10d._world.pg_map if isinstance(each, OneRank)]:
            dist.destroy_process_group(each)
        current = None


@contextmanager
def hidden() -> Iterator[None]:
    """For code of ours that needs torch's true default group."""
    with ExitStack() as undo:
        if current is not None:
            undo.callback(setattr, dist.GroupMember, "WORLD", dist.group.WORLD)
            dist.GroupMember.WORLD = current.group.torch_group
        yield


@contextmanager
def stepping() -> Iterator[None]:
    view = current
    if view is None:
        yield
        return
    before = view.in_step
    view.in_step = True
    try:
        yield
    finally:
        view.in_step = before


@contextmanager
def loading(is_alone: bool) -> Iterator[None]:
    """For making a loader, which all ranks do together, or for reading one. Workers that start meanwhile stay so."""
    view = current
    if view is None:
        yield
        return
    before = view.is_loading, view.is_alone
    view.is_loading = True
    view.is_alone |= is_alone
    try:
        with _environment(view.rank_variables):
            yield
    finally:
        view.is_loading, view.is_alone = before


def loader_environment() -> dict[str, str]:
    """For a worker that comes from a fork server, and so has the environment from when that was started."""
    return {name: os.environ[name] for name in (*_SIZES, *_RANKS) if current is not None and name in os.environ}


def is_loading() -> bool:
    return current is not None and current.is_loading


def reachable(group: Group) -> Group:
    """The ranks that a barrier or a broadcast of the user's reaches now."""
    return Group() if current is not None and current.is_alone else group


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update({name: values[name] for name in before})
    try:
        yield
    finally:
        os.environ.update({name: value for name, value in before.items() if os.environ.get(name) == values[name]})


def _new_group(*_: object, **__: object) -> "OneRank":
    """Among one rank, all groups are alike."""
    assert current is not None
    return OneRank(current)


class OneRank(dist.ProcessGroup):
    """The process group that the user's code finds. torch calls these methods, and each returns finished work."""

    def __init__(self, view: View) -> None:
        super().__init__(view.group.rank, 1)  # type: ignore[call-arg]
        self._view = view
        self._name = f"lockstep {uuid.uuid4().hex}"
        world = distributed_c10d._world
        world.pg_map[self] = world.pg_map[view.group.torch_group]
        world.pg_group_ranks[self] = world.pg_group_ranks[view.group.torch_group]
        world.pg_backend_config[self] = world.pg_backend_config[view.group.torch_group]
        world.pg_names[self] = self._name  # type: ignore[assignment]
        world.pg_to_tag[self] = self._name
        torch._C._distributed_c10d._register_process_group(self._name, self)  # type: ignore[arg-type]

    def rank(self) -> int:
        return self._view.rank

    def size(self) -> int:
        return 1

    @property
    def group_name(self) -> Any:
        return self._name

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu")]  # so torch sends objects without a GPU

    def barrier(self, *_: object, **__: object) -> dist.Work:
        reachable(self._view.group).all_gather_object("a barrier (None)")
        return _finished()

    def broadcast(self, tensors: list[Tensor], options: dist.BroadcastOptions) -> dist.Work:  # type: ignore[override]
        return self._from(options.rootRank, tensors, tensors)

    def scatter(self, outputs: list[Tensor], inputs: Tensors, options: dist.ScatterOptions) -> dist.Work:  # type: ignore[override]
        return self._from(options.rootRank, outputs, inputs)

    def _from(self, source: int, outputs: list[Tensor], inputs: Tensors) -> dist.Work:
        values = reachable(self._view.group).broadcast("a broadcast", tree_leaves(inputs), source)
        # While a loader is made, every rank takes itself for the source, and may hold an object of another length.
        return _copied(outputs, values) if outputs[0].numel() == values[0].numel() else _finished()

    def _leave(self, tensors: Tensors, *_: object, **__: object) -> dist.Work:
        return _finished(tensors)

    def _copy(self, outputs: Tensors, inputs: Tensors, *_: object, **__: object) -> dist.Work:
        return _copied(outputs, inputs)

    # Older releases of torch have other names for some.
    monitored_barrier = barrier
    allreduce = allreduce_coalesced = reduce = _leave  # type: ignore[assignment]
    allgather = all_gather_single = _allgather_base = _copy  # type: ignore[assignment]
    allgather_coalesced = all_gather_single_coalesced = allgather_into_tensor_coalesced = _copy  # type: ignore[assignment]
    reduce_scatter = reduce_scatter_single = _reduce_scatter_base = _copy  # type: ignore[assignment]
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced = _copy  # type: ignore[assignment]
    gather = gather_single = alltoall = all_to_all_single = alltoall_base = _copy  # type: ignore[assignment]


@torch.no_grad()
def _copied(outputs: Tensors, inputs: Tensors) -> dist.Work:
    targets = tree_leaves(outputs)  # none, on a rank that is not a gather's destination
    sources = tree_leaves(inputs)
    if len(targets) > len(sources):
        raise ValueError(f"The world size is 1 under Lockstep, and this collective expects {len(targets)} results.")
    for target, source in zip(targets, sources, strict=False):
        target.copy_(source.reshape(target.shape))
    return _finished(targets)


def _finished(result: object = None) -> dist.Work:
    future: torch.futures.Future = torch.futures.Future()
    future.set_result(result)
    return _create_work_from_future(future)
