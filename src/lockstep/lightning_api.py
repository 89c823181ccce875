"""Lightning, in the spelling that `lockstep.spelling` chose. The rest of Lockstep imports it from here."""

from importlib import import_module
from typing import TYPE_CHECKING

from lockstep import spelling

if TYPE_CHECKING:
    import pytorch_lightning as pl
else:
    pl = import_module(spelling.chosen())

# Lightning does not import this package by itself.
LightningEnvironment = import_module(f"{pl.__name__}.plugins.environments").LightningEnvironment
is_overridden = pl.utilities.model_helpers.is_overridden
rank_zero_only = pl.utilities.rank_zero_only

__all__ = ["LightningEnvironment", "is_overridden", "pl", "rank_zero_only"]
