"""Ways into Lightning that use its private names. No code outside this package uses any.

tests/trainer/test_internals.py fails when one of them goes, or a method that we replace or copy changes.
"""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cache, partial
from importlib import import_module
from types import MethodType
from typing import Any

import torch

from lockstep.distributed.threads import use_cores
from lockstep.lightning_api import is_overridden, pl
from lockstep.messages import notice

TESTED_RELEASES = ("2.6",)

has_parameter = pl.utilities.signature_utils.is_param_in_hook_signature
sized_len = pl.utilities.data.sized_len
call_callbacks = pl.trainer.call._call_callback_hooks
call_module = pl.trainer.call._call_lightning_module_hook
_connectors: Any = import_module(f"{pl.__name__}.trainer.connectors")
LogMetadata = _connectors.logger_connector.result._Metadata
_FxValidator = _connectors.logger_connector.fx_validator._FxValidator
logging_levels = cache(_FxValidator.check_logging_and_get_default_levels)
_CONTEXTS = {"training_step": "train_step_context", "validation_step": "val_step_context"}


def note_untested_release() -> None:
    if ".".join(pl.__version__.split(".")[:2]) not in TESTED_RELEASES:
        notice(
            f"Lockstep is tested with Lightning {' and '.join(TESTED_RELEASES)}, and this is {pl.__version__}. "
            "Check your model with `lockstep verify`, and a resumed run against an unbroken one.",
            once=True,
        )


def results(trainer: pl.Trainer) -> Any:
    return trainer._results


def logger_step(trainer: pl.Trainer) -> int:
    """The step at which Lightning logs now."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def takes_iterator(fetcher: Any) -> bool:
    """Whether the step has the parameter `dataloader_iter`, and so fetches its batches by itself."""
    return isinstance(fetcher, pl.loops.fetchers._DataLoaderIterDataFetcher)


def is_batch_iterator(data: Any) -> bool:
    return type(data) is pl.loops.fetchers._DataFetcherWrapper


class ScriptLauncher(pl.strategies.launchers._SubprocessScriptLauncher):
    def launch(self, *args: Any, **kwargs: Any) -> Any:
        """Shares out the cores first, or Lightning would do it with `torch.set_num_threads`. See `use_cores`."""
        if "OMP_NUM_THREADS" not in os.environ:
            use_cores(count := max(1, torch.get_num_threads() // self.num_processes))
            os.environ["OMP_NUM_THREADS"] = str(count)
        return super().launch(*args, **kwargs)


class SignalConnector(_connectors.signal_connector._SignalConnector):
    """Lightning's own handlers broadcast, save and requeue from inside a step. It still restores the old ones."""

    def register_signal_handlers(self) -> None:
        self.received_sigterm = False
        self._original_handlers = self._get_current_signal_handlers()
        self.trainer.strategy.defer_signals()


def bind_compiled_steps(module: Any, undo: ExitStack) -> None:
    """After `torch.compile(module)` Lightning's steps are closures. As methods, they can be bound to a replica."""
    context = module._compiler_ctx or {}
    for name in ("forward", "training_step", "validation_step", "test_step", "predict_step"):
        if isinstance(original := context.get(f"original_{name}"), MethodType):
            undo.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, MethodType(context["dynamo_ctx"](original.__func__), module))


def clip_only_gradients_that_exist(plugin: Any, undo: ExitStack) -> None:
    """torch fails to clip by value when there are no gradients, as in a batch that is skipped."""
    vars(plugin)["clip_grad_by_value"] = partial(_clip_by_value, plugin)
    undo.callback(vars(plugin).pop, "clip_grad_by_value", None)


def _clip_by_value(plugin: Any, optimizer: Any, clip_val: float) -> None:
    if any(parameter.grad is not None for parameter in plugin.main_params(optimizer)):
        type(plugin).clip_grad_by_value(plugin, optimizer, clip_val)


def precision_context(trainer: pl.Trainer, hook: str) -> Callable[[], AbstractContextManager]:
    return getattr(trainer.precision_plugin, _CONTEXTS.get(hook, f"{hook}_context"))


def default_dtype(trainer: pl.Trainer) -> AbstractContextManager:
    double = trainer.precision == "64-true"
    return pl.plugins.precision.double._DtypeContextManager(torch.float64) if double else nullcontext()


def transfer_with_hooks(trainer: pl.Trainer, batch: Any, loader: int) -> Any:
    """As Lightning's loops move a batch."""
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=loader)
    return pl.trainer.call._call_strategy_hook(trainer, "batch_to_device", batch, dataloader_idx=loader)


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
