"""Tells whether a loader's data may have been split by rank before the Trainer ran. See Note [One program].

Inside a run the program finds one rank. So it did before, if rank 0 started the others itself. Then rank 0's data is
one device's. But under torchrun or srun a script knows its rank from its first line, and rank 0 may hold only a part:
of a loader that was passed in, or of one that a hook makes from what the script has prepared.
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.distributed import distributed_c10d

from lockstep.batches import comparison, holdings
from lockstep.batches.loaders.bookmarks import fingerprint
from lockstep.distributed.group import Group
from lockstep.lightning_api import pl
from lockstep.sharding.lines import is_users

_DATA_HOOKS = "prepare_data setup train_dataloader val_dataloader test_dataloader predict_dataloader".split()
_BUILT_IN = {*vars(pl.LightningModule()), *vars(pl.LightningDataModule())} - {"_hparams"}


class _Prepared(NamedTuple):
    """What the data hooks will find on one rank."""

    data: str  # a fingerprint
    numbers: list[int]


class SizeWatch:
    """Between the runs of a script that started its own ranks, torch.distributed gives their true number.

    This takes the place of the function behind `get_world_size`, and notes whether the script has asked.
    """

    was_asked = False

    def __init__(self, function: Callable) -> None:
        self._function = function

    @classmethod
    def install(cls) -> None:
        if not isinstance(distributed_c10d._get_group_size, cls):
            distributed_c10d._get_group_size = cls(distributed_c10d._get_group_size)

    def __call__(self, group: object) -> int:
        size = self._function(group)
        SizeWatch.was_asked |= size > 1 and is_users(sys._getframe(2).f_code.co_filename)
        return size


class Origins:
    """All ranks make this together, before any hook has run."""

    def __init__(self, trainer: Any, group: Group, ranks_were_known: bool) -> None:
        self._ranks_were_known = group.size > 1 and group.broadcast("how the ranks were started", ranks_were_known)
        self._is_prepared_by_rank = False
        if not self._ranks_were_known:
            return
        first, *others = group.all_gather_object("the check of what is prepared", _prepared(trainer))
        # A number that differs may be a seed. To split by it, a hook needs the number of ranks too.
        may_split = group.size in first.numbers
        self._is_prepared_by_rank = any(
            other.data != first.data or (may_split and other.numbers != first.numbers) for other in others
        )

    def may_be_split(self, is_from_hook: bool) -> bool:
        return self._is_prepared_by_rank if is_from_hook else self._ranks_were_known


def _prepared(trainer: Any) -> _Prepared:
    owners = [each for each in (trainer.lightning_module, trainer.datamodule) if each is not None]
    within_reach = [
        (
            {name: value for name, value in vars(owner).items() if name not in _BUILT_IN},
            {name: getattr(type(owner), name) for name in _DATA_HOOKS},
        )
        for owner in owners
    ]
    data = []
    numbers = []
    for path, value in holdings.holdings(within_reach, (trainer, *owners, *trainer.lightning_module.modules())):
        if type(value) is int and not path.endswith("]"):
            numbers.append(value)
        else:
            data.append(comparison.brief(value))
    return _Prepared(fingerprint(data), numbers)
