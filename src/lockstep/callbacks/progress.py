"""One progress bar for the whole run, with the time left."""

import math
import sys

from tqdm import tqdm

from lockstep.callbacks.stats import SHORT_NAMES, Stats
from lockstep.lightning_api import callbacks_of, pl

FORMAT = "{desc} {percentage:3.0f}%|{bar}| {elapsed} so far, {remaining} left{postfix}"
ENDLESS_FORMAT = "{desc} step {n}, {elapsed} so far{postfix}"
TERMINAL_SECONDS = 0.2  # between two updates
LOG_FILE_SECONDS = 30  # there, each update is a new line


class Progress(pl.callbacks.ProgressBar):
    """Counts optimizer steps in training, and batches in a test or prediction."""

    # Its hooks never look at the batch, so the ranks need not synchronise after them. A subclass does not inherit this.
    reads_batches = False

    def __init__(self) -> None:
        super().__init__()
        self.is_enabled = True
        self._bar: tqdm | None = None

    # What Lightning asks of a progress bar. It disables the bar on every rank but the first.

    def enable(self) -> None:
        self.is_enabled = True

    def disable(self) -> None:
        self.is_enabled = False

    def print(self, *args: object, sep: str = " ", **kwargs: object) -> None:
        tqdm.write(sep.join(map(str, args)))

    # Training

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        steps = trainer.estimated_stepping_batches
        total = steps if steps > 0 else math.inf
        self._open("Training", total, _steps_done(trainer, steps), leave=True)

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, outputs: object, batch: object, batch_idx: int
    ) -> None:
        if not self.is_enabled or self._bar is None:
            return
        was_drawn = self._bar.update(_steps_done(trainer, self._bar.total) - self._bar.n)
        if was_drawn:  # only then, since to read the metrics waits for the GPU
            _describe(self._bar, trainer)

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self.is_enabled and self._bar is not None:
            _describe(self._bar, trainer)

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._close()

    # Testing and predicting

    def on_test_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._open("Testing", sum(trainer.num_test_batches))

    def on_predict_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._open("Predicting", sum(trainer.num_predict_batches))

    def on_test_batch_end(
        self,
        trainer: pl.Trainer,
        pl_module: pl.LightningModule,
        outputs: object,
        batch: object,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._bar is not None:
            self._bar.update()

    on_predict_batch_end = on_test_batch_end

    def on_test_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._close()

    def on_predict_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._close()

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        self._close()

    # The bar

    def _open(self, name: str, total: float, done: int = 0, leave: bool = False) -> None:
        """With `leave`, the bar stays on the screen. Otherwise it shows only for a stage that takes over a second."""
        has_end = math.isfinite(total)
        bar_format = FORMAT if has_end else ENDLESS_FORMAT
        interval = TERMINAL_SECONDS
        if not sys.stderr.isatty():
            bar_format += "\n"  # or a message would join the bar's line
            interval = LOG_FILE_SECONDS
        self._bar = tqdm(
            desc=name,
            total=total if has_end else None,
            initial=done,
            bar_format=bar_format,
            disable=not self.is_enabled,
            leave=leave,
            dynamic_ncols=True,
            smoothing=0,
            miniters=1,
            mininterval=interval,
            maxinterval=math.inf,
            delay=0 if leave else 1,
        )

    def _close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None


def _steps_done(trainer: pl.Trainer, total: float | None) -> int:
    """Return how far training has got, in the unit of `total`."""
    if trainer.lightning_module.automatic_optimization or total == trainer.max_steps:
        return trainer.global_step
    # In manual optimisation `global_step` counts each optimizer's steps, while Lightning's estimate counts batches.
    return trainer.fit_loop.total_batch_idx + 1


def _describe(bar: tqdm, trainer: pl.Trainer) -> None:
    """Put the epoch before the bar, and the latest metrics after it."""
    epoch = f"Epoch {trainer.current_epoch + 1}"
    if trainer.max_epochs is not None and trainer.max_epochs > 0:
        epoch += f"/{trainer.max_epochs}"
    bar.set_description_str(epoch, refresh=False)

    values = dict(trainer.progress_bar_metrics)
    stats = [each for each in callbacks_of(trainer) if isinstance(each, Stats)]
    if stats:
        values |= {SHORT_NAMES[key]: value for key, value in stats[0].latest.items()}
    bar.set_postfix(values, refresh=False)
