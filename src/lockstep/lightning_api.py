"""Lightning, in the spelling that `lockstep.spelling` chose. The rest of Lockstep imports it from here.

Type checkers always see `pytorch_lightning`, whose classes are the same.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from lockstep import spelling

if TYPE_CHECKING:
    import pytorch_lightning as pl
    from pytorch_lightning.plugins import environments
else:
    pl = import_module(spelling.chosen())
    environments = import_module(f"{pl.__name__}.plugins.environments")  # Lightning does not import it by itself

LightningEnvironment = environments.LightningEnvironment
is_overridden = pl.utilities.model_helpers.is_overridden
rank_zero_only = pl.utilities.rank_zero_only

__all__ = [
    "LightningEnvironment",
    "callbacks_of",
    "datamodule_of",
    "is_overridden",
    "pl",
    "profiler_of",
    "rank_zero_only",
]

# The Trainer does not declare these attributes. Its connectors set them, so type checkers cannot see them.


def callbacks_of(trainer: pl.Trainer) -> list[pl.Callback]:
    return trainer.callbacks  # type: ignore[attr-defined]


def datamodule_of(trainer: pl.Trainer) -> pl.LightningDataModule | None:
    return trainer.datamodule  # type: ignore[attr-defined]


def profiler_of(trainer: pl.Trainer) -> pl.profilers.Profiler:
    return trainer.profiler  # type: ignore[attr-defined]
