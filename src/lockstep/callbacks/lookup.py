"""Typed access to what a callback often needs from the Trainer. Lightning sets these without declaring them."""

from typing import TypeVar

from lockstep.lightning_api import pl

Kind = TypeVar("Kind")


def callbacks_of(trainer: pl.Trainer, kind: type[Kind]) -> list[Kind]:
    """Return the trainer's callbacks of one class."""
    return [each for each in trainer.callbacks if isinstance(each, kind)]  # type: ignore[attr-defined]


def datamodule_of(trainer: pl.Trainer) -> pl.LightningDataModule | None:
    """Return the trainer's data module, or None if it was given loaders."""
    return trainer.datamodule  # type: ignore[attr-defined]
