"""Tells whether a loader's data may have been split by rank before the Trainer ran. See Note [One program].

Inside a run the program finds one rank. So it did before, if rank 0 started the others itself. Then rank 0's data is
one device's. But under torchrun or srun a script knows its rank from its first line, and rank 0 may hold only a part:
of a loader that was passed in, or of one that a hook makes from what the script has prepared.
"""

import sys
from contextlib import ExitStack
from typing import NamedTuple

from torch.distributed import ProcessGroup, distributed_c10d

from lockstep.batches import comparison, holdings
from lockstep.batches.fingerprints import fingerprint
from lockstep.distributed.group import Group
from lockstep.lightning_api import datamodule_of, pl
from lockstep.patches import patch
from lockstep.sharding.lines import is_users

_DATA_HOOKS = "prepare_data setup train_dataloader val_dataloader test_dataloader predict_dataloader".split()
_LIGHTNINGS_ATTRIBUTES = {*vars(pl.LightningModule()), *vars(pl.LightningDataModule())} - {"_hparams"}


class SizeWatch:
    """Notes whether a script that started its own ranks calls `dist.get_world_size()` between two runs.

    torch gives the true number of ranks there, by which the script may split the next run's data. Unnoticed, that run
    would use rank 0's part alone. So this patch has to hold outside runs: it starts when one ends, and stops when the
    next begins or the script has asked. After the last run it stays, since nothing says that no other will follow. It
    changes no answer.
    """

    def __init__(self) -> None:
        self.was_asked = False
        self._undo = ExitStack()

    def start(self) -> None:
        self.stop()
        if self.was_asked:
            return
        get_group_size = distributed_c10d._get_group_size  # scripts may have imported `get_world_size` by name

        def listen(group: ProcessGroup | None) -> int:
            size = get_group_size(group)
            caller = sys._getframe(2)  # of `get_world_size`
            if size > 1 and is_users(caller.f_code.co_filename):
                self.was_asked = True
                self.stop()
            return size

        patch(distributed_c10d, "_get_group_size", listen, self._undo)

    def stop(self) -> None:
        self._undo.close()


size_watch = SizeWatch()


class _Prepared(NamedTuple):
    """What the data hooks will find on one rank."""

    data: str  # a fingerprint of all but the numbers
    numbers: list[int]  # whole numbers that are not items of a list or a dict


class Origins:
    """Where one run's data may come from. All ranks make this together, before any hook has run."""

    def __init__(self, trainer: pl.Trainer, group: Group, ranks_were_known: bool) -> None:
        self._ranks_were_known = False
        self._is_prepared_by_rank = False
        if group.size > 1:
            self._ranks_were_known = group.broadcast("how the ranks were started", ranks_were_known)
        if not self._ranks_were_known:
            return
        first, *others = group.all_gather_object("the check of what is prepared", _prepared(trainer))
        data_differs = any(other.data != first.data for other in others)
        numbers_differ = any(other.numbers != first.numbers for other in others)
        # A number that differs may be a seed. To split by it, a hook needs the number of ranks too.
        self._is_prepared_by_rank = data_differs or (numbers_differ and group.size in first.numbers)

    def may_be_split(self, is_from_hook: bool) -> bool:
        """For a loader that a hook such as `train_dataloader` has made, or else one that was passed to the Trainer."""
        if is_from_hook:
            return self._is_prepared_by_rank
        return self._ranks_were_known


def _prepared(trainer: pl.Trainer) -> _Prepared:
    """Sum up what the module and the data module hold, and what the code of their data hooks refers to."""
    module = trainer.lightning_module
    owners = [owner for owner in (module, datamodule_of(trainer)) if owner is not None]
    within_reach = []
    for owner in owners:
        attributes = {name: value for name, value in vars(owner).items() if name not in _LIGHTNINGS_ATTRIBUTES}
        hooks = {name: getattr(type(owner), name) for name in _DATA_HOOKS}
        within_reach.append((attributes, hooks))
    data = []
    numbers = []
    for path, value in holdings.holdings(within_reach, (trainer, *owners, *module.modules())):
        if type(value) is int and not path.endswith("]"):
            numbers.append(value)
        else:
            data.append(comparison.brief(value))
    return _Prepared(fingerprint(data), numbers)
