"""Ways into Lightning that use its private names. No code outside this package uses any.

tests/trainer/test_internals.py fails when one of them goes, or a method that we replace or copy changes.
"""

import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from typing import Any

import torch

from lockstep.distributed.threads import use_cores
from lockstep.lightning_api import pl
from lockstep.messages import notice

TESTED_RELEASES = ("2.6",)

sized_len = pl.utilities.data.sized_len
call_callbacks = pl.trainer.call._call_callback_hooks
call_module = pl.trainer.call._call_lightning_module_hook
call_strategy = pl.trainer.call._call_strategy_hook
_connectors: Any = import_module(f"{pl.__name__}.trainer.connectors")
LogMetadata = _connectors.logger_connector.result._Metadata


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


def accumulates(trainer: pl.Trainer) -> bool:
    """Whether the optimizer does not step after this batch."""
    return trainer.fit_loop.epoch_loop._should_accumulate()


def takes_iterator(fetcher: Any) -> bool:
    """Whether the step has the parameter `dataloader_iter`, and so fetches its batches by itself."""
    return isinstance(fetcher, pl.loops.fetchers._DataLoaderIterDataFetcher)


class ScriptLauncher(pl.strategies.launchers._SubprocessScriptLauncher):
    def launch(self, *args: Any, **kwargs: Any) -> Any:
        """Shares out the cores first, or Lightning would do it with `torch.set_num_threads`. See `use_cores`."""
        if "OMP_NUM_THREADS" not in os.environ:
            use_cores(count := max(1, torch.get_num_threads() // self.num_processes))
            os.environ["OMP_NUM_THREADS"] = str(count)
        return super().launch(*args, **kwargs)


class LoggerConnector(_connectors.logger_connector.logger_connector._LoggerConnector):
    def on_batch_end(self) -> None:
        """Lightning's also reads the progress bar's values, which waits for the GPU. The bar asks when it is drawn."""
        values, self.trainer._results.batch = self.metrics, None
        self._callback_metrics.update(values["callback"])
        self._logged_metrics.update(values["log"])


class SignalConnector(_connectors.signal_connector._SignalConnector):
    """Lightning's own handlers broadcast, save and requeue from inside a step. It still restores the old ones."""

    def register_signal_handlers(self) -> None:
        self.received_sigterm = False
        self._original_handlers = self._get_current_signal_handlers()
        self.trainer.strategy.defer_signals()


def replace_method(owner: Any, name: str, function: Callable | None, undo: ExitStack) -> None:
    """For one object, until `undo` is closed."""
    if name in vars(owner):
        undo.callback(setattr, owner, name, getattr(owner, name))
    else:
        undo.callback(delattr, owner, name)
    setattr(owner, name, function)


def after_the_last_hook(trainer: Any, undo: ExitStack) -> None:
    """Have `undo` closed at the very end of a run. After the `teardown` hooks, Lightning calls only the profiler."""
    describe = trainer.profiler.describe

    def describe_and_close() -> None:
        with undo:
            describe()

    replace_method(trainer.profiler, "describe", describe_and_close, undo)


def clip_only_gradients_that_exist(plugin: Any, undo: ExitStack) -> None:
    """torch fails to clip by value when there are no gradients, as in a batch that is skipped."""
    replace_method(plugin, "clip_grad_by_value", partial(_clip_by_value, plugin), undo)


def _clip_by_value(plugin: Any, optimizer: Any, clip_val: float) -> None:
    if any(parameter.grad is not None for parameter in plugin.main_params(optimizer)):
        type(plugin).clip_grad_by_value(plugin, optimizer, clip_val)
