"""Ways into Lightning that use its private names. No code outside this package uses any.

tests/trainer/test_internals.py fails when one of them goes, or a method that we replace or copy changes.
"""

import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, TypeVar

import torch

from lockstep.distributed.threads import use_cores
from lockstep.lightning_api import pl, profiler_of
from lockstep.messages import notice
from lockstep.patches import patch
from lockstep.trainer.installed import results_of, strategy_of

if TYPE_CHECKING:
    from pytorch_lightning.trainer import connectors
else:
    connectors = import_module(f"{pl.__name__}.trainer.connectors")

TESTED_RELEASES = ("2.6",)

T = TypeVar("T")

Fetcher = pl.loops.fetchers._DataFetcher
DataSource = connectors.data_connector._DataLoaderSource
LogMetadata = connectors.logger_connector.result._Metadata
sized_len = pl.utilities.data.sized_len
call_callbacks = pl.trainer.call._call_callback_hooks
call_module = pl.trainer.call._call_lightning_module_hook


def note_untested_release() -> None:
    release = ".".join(pl.__version__.split(".")[:2])
    if release not in TESTED_RELEASES:
        notice(
            f"Lockstep is tested with Lightning {' and '.join(TESTED_RELEASES)}, and this is {pl.__version__}. "
            "Check your model with `lockstep verify`, and a resumed run against an unbroken one.",
            once=True,
        )


def logger_step(trainer: pl.Trainer) -> int:
    """Return the step at which Lightning logs now."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def accumulates(trainer: pl.Trainer) -> bool:
    """Whether the optimizer does not step after this batch."""
    return trainer.fit_loop.epoch_loop._should_accumulate()


def takes_iterator(fetcher: Fetcher | None) -> bool:
    """Whether the step has the parameter `dataloader_iter`, and so fetches its batches by itself."""
    return isinstance(fetcher, pl.loops.fetchers._DataLoaderIterDataFetcher)


class ScriptLauncher(pl.strategies.launchers._SubprocessScriptLauncher):
    """Lightning's launcher, which runs the script again for each further rank."""

    def launch(
        self, function: Callable[..., T], *args: object, trainer: pl.Trainer | None = None, **kwargs: object
    ) -> T:
        """Share out the cores first, or Lightning would do it with `torch.set_num_threads`. See `use_cores`."""
        if "OMP_NUM_THREADS" not in os.environ:
            threads = max(1, torch.get_num_threads() // self.num_processes)
            use_cores(threads)
            os.environ["OMP_NUM_THREADS"] = str(threads)
        return super().launch(function, *args, trainer=trainer, **kwargs)


class LoggerConnector(connectors.logger_connector.logger_connector._LoggerConnector):
    """Passes logged values on to callbacks and loggers, without waiting for the GPU."""

    def on_batch_end(self) -> None:
        """Lightning's also reads the progress bar's values, which waits for the GPU. The bar asks when it is drawn."""
        values = self.metrics
        results_of(self.trainer).batch = None
        self._callback_metrics.update(values["callback"])
        self._logged_metrics.update(values["log"])


class SignalConnector(connectors.signal_connector._SignalConnector):
    """Installs our signal handlers, since Lightning's broadcast, save and requeue from inside a step.

    Lightning still restores the old handlers after the run.
    """

    def register_signal_handlers(self) -> None:
        self.received_sigterm = False
        self._original_handlers = self._get_current_signal_handlers()
        strategy_of(self.trainer).defer_signals()


def close_after_last_hook(trainer: pl.Trainer, undo: ExitStack) -> None:
    """Have `undo` closed at the very end of a run. After the `teardown` hooks, Lightning calls only the profiler."""
    profiler = profiler_of(trainer)
    describe = profiler.describe

    def describe_and_close() -> None:
        with undo:
            describe()

    patch(profiler, "describe", describe_and_close, undo)


def clip_only_gradients_that_exist(plugin: pl.plugins.Precision, undo: ExitStack) -> None:
    """torch fails to clip by value when there are no gradients, as in a batch that is skipped."""
    patch(plugin, "clip_grad_by_value", partial(_clip_by_value, plugin), undo)


def _clip_by_value(plugin: pl.plugins.Precision, optimizer: torch.optim.Optimizer, clip_val: float) -> None:
    if any(parameter.grad is not None for parameter in plugin.main_params(optimizer)):
        type(plugin).clip_grad_by_value(plugin, optimizer, clip_val)
