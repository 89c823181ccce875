"""One progress bar for the whole run, with the time left."""

import math
import sys
from typing import Any

from tqdm import tqdm

from lockstep.callbacks.stats import SHORT_NAMES, Stats
from lockstep.lightning_api import pl

FORMAT = "{desc} {percentage:3.0f}%|{bar}| {elapsed} so far, {remaining} left{postfix}"
ENDLESS = "{desc} step {n}, {elapsed} so far{postfix}"


class Progress(pl.callbacks.ProgressBar):
    """Counts optimizer steps in training, and batches in a test or prediction."""

    reads_batches = False  # so the ranks need not meet after its hooks. A subclass does not inherit this.

    def __init__(self) -> None:
        super().__init__()
        self.is_enabled = True
        self._bar: Any = None

    def enable(self) -> None:
        self.is_enabled = True

    def disable(self) -> None:
        self.is_enabled = False

    def print(self, *args: Any, sep: str = " ", **kwargs: Any) -> None:
        tqdm.write(sep.join(map(str, args)))

    def _open(self, name: str, total: float, done: int = 0, leave: bool = False) -> None:
        terminal, line = sys.stderr.isatty(), FORMAT if math.isfinite(total) else ENDLESS
        self._bar = tqdm(
            desc=name,
            total=total if math.isfinite(total) else None,
            initial=done,
            bar_format=line if terminal else line + "\n",  # in a log file, a message must not join the bar's line
            disable=not self.is_enabled,
            leave=leave,
            dynamic_ncols=True,
            smoothing=0,
            miniters=1,
            mininterval=0.2 if terminal else 30,  # a log file needs few lines
            maxinterval=math.inf,
            delay=0 if leave else 1,
        )

    def _close(self, *_: Any) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None

    def _show(self, trainer: pl.Trainer) -> None:
        of = f"/{trainer.max_epochs}" if (trainer.max_epochs or -1) > 0 else ""
        self._bar.set_description_str(f"Epoch {trainer.current_epoch + 1}{of}", refresh=False)
        latest = next((each.latest for each in trainer.callbacks if isinstance(each, Stats)), {})  # type: ignore[attr-defined]
        stats = {SHORT_NAMES[key]: value for key, value in latest.items()}
        self._bar.set_postfix(trainer.progress_bar_metrics | stats, refresh=False)

    def on_train_start(self, trainer: pl.Trainer, *_: Any) -> None:
        steps = trainer.estimated_stepping_batches
        self._open("Training", steps if steps > 0 else math.inf, self._done(trainer, steps), leave=True)

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any, **__: Any) -> None:
        if self.is_enabled and self._bar.update(self._done(trainer, self._bar.total) - self._bar.n):  # true if drawn
            self._show(trainer)

    @staticmethod
    def _done(trainer: pl.Trainer, total: float | None) -> int:
        # In manual optimisation `global_step` counts each optimizer's steps, while Lightning's estimate counts batches.
        by_steps = trainer.lightning_module.automatic_optimization or total == trainer.max_steps
        return trainer.global_step if by_steps else trainer.fit_loop.total_batch_idx + 1

    def on_train_epoch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        if self.is_enabled:
            self._show(trainer)

    def on_test_start(self, trainer: pl.Trainer, *_: Any) -> None:
        self._open("Testing", sum(trainer.num_test_batches))

    def on_predict_start(self, trainer: pl.Trainer, *_: Any) -> None:
        self._open("Predicting", sum(trainer.num_predict_batches))

    def on_test_batch_end(self, *_: Any, dataloader_idx: int = 0, **__: Any) -> None:
        self._bar.update()

    on_predict_batch_end = on_test_batch_end
    on_train_end = on_test_end = on_predict_end = on_exception = _close  # type: ignore[assignment]
