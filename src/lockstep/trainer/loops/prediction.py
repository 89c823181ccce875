"""Prediction.

Under ddp a `BasePredictionWriter` gets all rows on rank 0, and batches of no rows on the other ranks. So it writes
each row once, whether it writes a file for each rank or on rank 0 only.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from lightning_utilities import apply_to_collection
from torch import Tensor

from lockstep.lightning_api import pl
from lockstep.sharding import lifetime
from lockstep.trainer import internals
from lockstep.trainer.loops.common import runner_of
from lockstep.trainer.loops.evaluation import FedLoop


class PredictionLoop(FedLoop, pl.loops._PredictionLoop):
    """One call of `Trainer.predict`."""

    def on_run_start(self) -> None:
        trainer: Any = self.trainer
        runner = runner_of(trainer)
        runner.watchdog.progress("the start of prediction")
        self._writers = [each for each in trainer.callbacks if isinstance(each, pl.callbacks.BasePredictionWriter)]
        for writer in self._writers:
            if writer.interval.on_batch and runner.group.size > 1:
                hook = partial(self._write_once, writer.on_predict_batch_end)
                internals.replace_method(writer, "on_predict_batch_end", hook, runner.undo)
        super().on_run_start()

    def _predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int, dataloader_iter: Any) -> None:
        runner = runner_of(self.trainer)
        runner.watchdog.progress(f"prediction batch {batch_idx}", is_batch=True)
        key = (runner.layout.prediction_seed, dataloader_idx, batch_idx)
        with runner.expect(key, dataloader_idx, self._data_fetcher):
            super()._predict_step(batch, batch_idx, dataloader_idx, dataloader_iter)
        if runner.layout.mesh is not None:
            runner.end_batch(f"the end of prediction batch {batch_idx}")

    def _store_data_for_prediction_writer(self, batch_idx: int, dataloader_idx: int) -> bool:
        """Lightning asks the user's sampler for the indices, and that has drawn none. Returns whether to keep them."""
        self.current_batch_indices = runner_of(self.trainer).batch.indices
        if is_kept := any(writer.interval.on_epoch for writer in self._writers):
            self.epoch_batch_indices[dataloader_idx].append(self.current_batch_indices)
        return is_kept

    def _write_once(self, hook: Callable, trainer: Any, module: Any, output: Any, data: Any, *numbers: int) -> None:
        runner = runner_of(trainer)
        output, data = lifetime.to_replicated((output, data))
        if runner.group.rank:
            output, data = _without_rows(output, runner.batch.rows), _without_rows(data, runner.batch.rows)
            self.current_batch_indices = []
        hook(trainer, module, output, data, *numbers)

    def _on_predict_epoch_end(self) -> Any:
        if runner_of(self.trainer).group.rank == 0 or not any(each.interval.on_epoch for each in self._writers):
            return super()._on_predict_epoch_end()
        everything = self._predictions
        self._predictions = [
            [_without_rows(output, len(own)) for output, own in zip(outputs, indices, strict=True)]
            for outputs, indices in zip(everything, self.epoch_batch_indices, strict=True)
        ]
        self.epoch_batch_indices = [[[] for _ in outputs] for outputs in everything]
        super()._on_predict_epoch_end()
        self._predictions = everything
        return self.predictions if self.return_predictions else None


def _without_rows(value: Any, rows: int) -> Any:
    """The same structure with no rows: what a batch of no samples would have given."""

    def emptied(part: Any) -> Any:
        if isinstance(part, list):
            # A list of tensors that each have all the rows is a structure, as torch's collation makes it.
            columns = part and all(getattr(each, "shape", ())[:1] == (rows,) for each in part)
            return [_without_rows(each, rows) for each in part] if columns or len(part) != rows else []
        if not part.ndim:
            return part
        dimension = part.shape.index(rows) if rows in part.shape else 0
        return part[(slice(None),) * dimension + (slice(0),)]

    return apply_to_collection(value, (Tensor, np.ndarray, list), emptied)
