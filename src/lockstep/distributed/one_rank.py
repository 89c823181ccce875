"""What `torch.distributed` and the environment tell the user's code about ranks.

Note [One program]: under ddp every rank runs the user's program, and each value in it is one device's already. Code
that splits or adds up by rank would lose data, or count it twice. So during a run the program finds one rank:

                          world size   rank   barrier, broadcast   other collectives
    in a hook                  1       true          real           among one rank
    in a step                  1        0            real           among one rank
    while making a loader      1        0            real           among one rank
    while reading one          1        0       among one rank      among one rank

The rank is true in hooks so that one of them writes files. Whatever still differs between the ranks is taken from
rank 0, or ends the run: see batches/comparison.py, trainer/one_program/state_sync.py and
sharding/communication/operands.py.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.utils.data import Dataset, DistributedSampler

from lockstep.distributed.group import Group
from lockstep.distributed.one_rank_group import OneRankGroup, destroy_one_rank_groups
from lockstep.patches import patch

_SIZE_VARIABLES = """
    WORLD_SIZE LOCAL_WORLD_SIZE GROUP_WORLD_SIZE ROLE_WORLD_SIZE SLURM_NTASKS SLURM_NPROCS SLURM_STEP_NUM_TASKS
    SLURM_NNODES SLURM_JOB_NUM_NODES OMPI_COMM_WORLD_SIZE OMPI_COMM_WORLD_LOCAL_SIZE PMI_SIZE
""".split()
# Not LOCAL_RANK, by which code picks its GPU.
_RANK_VARIABLES = "RANK GROUP_RANK ROLE_RANK NODE_RANK SLURM_PROCID SLURM_NODEID OMPI_COMM_WORLD_RANK PMI_RANK".split()


class View:
    """Where the user's code stands in the table of Note [One program]."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.in_step = False
        self.is_loading = False  # making a loader, or reading one
        self.is_alone = False  # the other ranks are not running this code
        # What must change in the environment for this process to look like rank 0.
        self.rank_zero_variables = {name: "0" for name in _RANK_VARIABLES if os.environ.get(name, "0") != "0"}

    @property
    def rank(self) -> int:
        """The rank that the user's code finds now."""
        if self.in_step or self.is_loading:
            return 0
        return self.group.rank

    @property
    def reachable(self) -> Group:
        """The ranks that a barrier or a broadcast of the user's reaches now."""
        return Group() if self.is_alone else self.group


current: View | None = None  # during a run on several ranks


@contextmanager
def as_one_rank(group: Group) -> Iterator[None]:
    """Wrap a run, in which the user's code finds one rank. Inside another such block, it does nothing."""
    global current
    if current is not None or group.size == 1:
        yield
        return
    view = View(group)
    current = view
    try:
        with _environment(dict.fromkeys(_SIZE_VARIABLES, "1")), ExitStack() as undo:
            _patch_distributed_sampler(undo)
            _replace_process_groups(view, undo)
            yield
    finally:
        current = None


def _patch_distributed_sampler(undo: ExitStack) -> None:
    """Give rank 0 to a sampler among one rank. `setup` sees the true rank, which torch would refuse among one."""
    original_init = DistributedSampler.__init__

    def init(
        sampler: DistributedSampler[object],
        dataset: Dataset[object],
        num_replicas: int | None = None,
        rank: int | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if num_replicas in (None, 1):  # any other number is the user's own way to split, and stays
            rank = 0
        original_init(sampler, dataset, num_replicas, rank, *args, **kwargs)

    patch(DistributedSampler, "__init__", init, undo)


def _replace_process_groups(view: View, undo: ExitStack) -> None:
    """Make torch's default group a `OneRankGroup`, and every new group too: among one rank, all groups are alike."""

    def new_group(*_: object, **__: object) -> OneRankGroup:
        return OneRankGroup(view)

    def restore_default_group() -> None:
        if isinstance(dist.group.WORLD, OneRankGroup):  # else the user has destroyed it
            dist.GroupMember.WORLD = view.group.torch_group

    undo.callback(destroy_one_rank_groups)
    patch(distributed_c10d, "_new_group_with_tag", new_group, undo)
    # Not with `patch`: this is a setter of torch's, and a group that has been destroyed must not come back.
    undo.callback(restore_default_group)
    dist.GroupMember.WORLD = OneRankGroup(view)


@contextmanager
def true_default_group() -> Iterator[None]:
    """Wrap code of ours that needs torch's true default group."""
    if current is None:
        yield
        return
    shown_group = dist.group.WORLD
    dist.GroupMember.WORLD = current.group.torch_group
    try:
        yield
    finally:
        dist.GroupMember.WORLD = shown_group


@contextmanager
def stepping() -> Iterator[None]:
    """Wrap a step."""
    view = current
    if view is None:
        yield
        return
    was_in_step = view.in_step
    view.in_step = True
    try:
        yield
    finally:
        view.in_step = was_in_step


@contextmanager
def loading(is_alone: bool) -> Iterator[None]:
    """Wrap the making of a loader, which all ranks do together, or the reading of one, where a rank `is_alone`.

    Loader workers that start in here keep this view.
    """
    view = current
    if view is None:
        yield
        return
    was_loading = view.is_loading
    was_alone = view.is_alone
    view.is_loading = True
    view.is_alone = was_alone or is_alone
    try:
        with _environment(view.rank_zero_variables):
            yield
    finally:
        view.is_loading = was_loading
        view.is_alone = was_alone


def loader_environment() -> dict[str, str]:
    """The variables about ranks, as they are now. A loader worker from a fork server has older ones, and needs them."""
    if current is None:
        return {}
    return {name: os.environ[name] for name in (*_SIZE_VARIABLES, *_RANK_VARIABLES) if name in os.environ}


def is_loading() -> bool:
    return current is not None and current.is_loading


def reachable(group: Group) -> Group:
    """The part of `group` that a barrier or a broadcast of the user's reaches now: all of it, or only this rank."""
    if current is not None and current.is_alone:
        return Group()
    return group


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    """Change those of these variables that are set. Afterwards, restore those that nobody else has changed."""
    originals = {name: os.environ[name] for name in values if name in os.environ}
    for name in originals:
        os.environ[name] = values[name]
    try:
        yield
    finally:
        for name, original in originals.items():
            if os.environ.get(name) == values[name]:
                os.environ[name] = original
