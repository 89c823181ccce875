"""Prediction.

Under ddp a `BasePredictionWriter` gets all rows on rank 0, and batches of no rows on the other ranks. So it writes
each row once, whether it writes a file for each rank or on rank 0 only.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from lockstep import trees
from lockstep.lightning_api import callbacks_of, pl
from lockstep.patches import patch
from lockstep.sharding import lifetime
from lockstep.trainer.installed import runner_of
from lockstep.trainer.loops.evaluation import FedLoop
from lockstep.trainer.step.runner import BatchEnd, Opened

T = TypeVar("T")


class PredictionLoop(FedLoop, pl.loops._PredictionLoop):
    """One call of `Trainer.predict`."""

    def on_run_start(self) -> None:
        runner = runner_of(self.trainer)
        runner.watchdog.progress("the start of prediction")
        callbacks = callbacks_of(self.trainer)
        self._writers = [callback for callback in callbacks if isinstance(callback, pl.callbacks.BasePredictionWriter)]
        for writer in self._writers:
            if writer.interval.on_batch and runner.group.size > 1:
                hook = partial(self._write_once, writer.on_predict_batch_end)
                patch(writer, "on_predict_batch_end", hook, runner.undo)
        super().on_run_start()

    def _predict_step(
        self, batch: object, batch_idx: int, dataloader_idx: int, dataloader_iter: Iterator[object] | None
    ) -> None:
        """Predict on one batch. See Note [The life of a batch]."""
        runner = runner_of(self.trainer)
        lightnings_step = super()._predict_step

        def predict(opened: Opened) -> BatchEnd:
            lightnings_step(opened.take(), batch_idx, dataloader_idx, dataloader_iter)
            return BatchEnd(f"the end of prediction batch {batch_idx}")

        runner.watchdog.progress(f"prediction batch {batch_idx}", is_batch=True)
        runner.run_batch((runner.settings.prediction_seed, dataloader_idx, batch_idx), dataloader_idx, batch, predict)

    # Writers

    @property
    def _writes_at_the_end(self) -> bool:
        return any(writer.interval.on_epoch for writer in self._writers)

    def _store_data_for_prediction_writer(self, batch_idx: int, dataloader_idx: int) -> bool:
        """Note the batch's indices, and return whether to keep the predictions for a writer.

        Lightning's asks the user's sampler for the indices, and that has drawn none.
        """
        self.current_batch_indices = runner_of(self.trainer).batch.indices
        if not self._writes_at_the_end:
            return False
        self.epoch_batch_indices[dataloader_idx].append(self.current_batch_indices)
        return True

    def _write_once(
        self,
        hook: Callable[..., None],
        trainer: pl.Trainer,
        module: pl.LightningModule,
        output: object,
        data: object,
        *indices: int,
    ) -> None:
        """Call a writer's `on_predict_batch_end`, with all rows on rank 0 and none on the others."""
        runner = runner_of(trainer)
        output, data = lifetime.to_replicated((output, data))
        if runner.group.rank != 0:
            output = _without_rows(output, runner.batch.rows)
            data = _without_rows(data, runner.batch.rows)
            self.current_batch_indices = []
        hook(trainer, module, output, data, *indices)

    def _on_predict_epoch_end(self) -> list[Any] | None:
        """The other ranks' writers find no rows, and `predict` still returns all of them."""
        if runner_of(self.trainer).group.rank == 0 or not self._writes_at_the_end:
            return super()._on_predict_epoch_end()
        predictions = self._predictions  # by loader, and then by batch
        self._predictions = []
        for outputs, batches in zip(predictions, self.epoch_batch_indices, strict=True):
            emptied = [_without_rows(output, len(indices)) for output, indices in zip(outputs, batches, strict=True)]
            self._predictions.append(emptied)
        self.epoch_batch_indices = [[[] for _ in outputs] for outputs in predictions]
        super()._on_predict_epoch_end()
        self._predictions = predictions
        return self.predictions if self.return_predictions else None


def _without_rows(value: T, rows: int) -> T:
    """Return the same structure with no rows: what a batch of no samples would have given."""

    def emptied(part: object) -> object:
        if isinstance(part, list):
            # In doubt, tensors are fields, as torch's collation makes them, and lists are rows, as `tolist` does.
            holds_tensors = all(hasattr(item, "shape") for item in part)
            if trees.holds_fields([part], [rows], if_unsure=holds_tensors):
                return [_without_rows(field, rows) for field in part]
            return []
        assert isinstance(part, Tensor | np.ndarray)
        if not part.ndim:
            return part
        dim = part.shape.index(rows) if rows in part.shape else 0
        return part[(slice(None),) * dim + (slice(0),)]

    return trees.map_leaves((Tensor, np.ndarray, list), emptied, value)
