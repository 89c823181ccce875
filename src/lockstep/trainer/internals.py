"""Ways into Lightning that use its private names. tests/parallel/test_internals.py lists all that the core uses."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import pytorch_lightning as pl
import torch
from lightning_fabric.plugins.precision.utils import _DtypeContextManager
from pytorch_lightning.strategies.launchers import _SubprocessScriptLauncher as ScriptLauncher
from pytorch_lightning.trainer.connectors.logger_connector.fx_validator import _FxValidator
from pytorch_lightning.utilities.model_helpers import is_overridden

__all__ = ["ScriptLauncher"]

logging_levels = cache(_FxValidator.check_logging_and_get_default_levels)
_CONTEXTS = {"training_step": "train_step_context", "validation_step": "val_step_context"}


def results(trainer: pl.Trainer) -> Any:
    return trainer._results


def logger_step(trainer: pl.Trainer) -> int:
    """The step at which Lightning logs now."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def training_loaders(trainer: pl.Trainer) -> int:
    combined = trainer.fit_loop._combined_loader
    return len(combined.flattened) if combined else 0


def on_signal_setup(trainer: pl.Trainer, install: Callable[[], None]) -> None:
    """Lightning's own handlers broadcast, save and requeue from inside a step. It still restores the old ones."""
    connector: Any = trainer._signal_connector

    def register() -> None:
        connector._original_handlers = connector._get_current_signal_handlers()
        install()

    connector.register_signal_handlers = register


def precision_context(trainer: pl.Trainer, hook: str) -> Callable[[], AbstractContextManager]:
    return getattr(trainer.precision_plugin, _CONTEXTS.get(hook, f"{hook}_context"))


def default_dtype(trainer: pl.Trainer) -> AbstractContextManager:
    return _DtypeContextManager(torch.float64) if trainer.precision == "64-true" else nullcontext()


class Transfer:
    """Lightning's three batch transfer hooks, for one shard, with its replica and its device."""

    def __init__(self, trainer: pl.Trainer) -> None:
        self._convert = trainer.precision_plugin.convert_input
        self._data: Any = getattr(trainer, "datamodule", None)
        names = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
        self._in_data = {name: self._data is not None and is_overridden(name, self._data) for name in names}

    def __call__(self, module: pl.LightningModule, device: torch.device, batch: Any, loader: int) -> Any:
        before, move, after = (getattr(self._data if own else module, name) for name, own in self._in_data.items())
        return after(move(before(self._convert(batch), loader), device, loader), loader)
