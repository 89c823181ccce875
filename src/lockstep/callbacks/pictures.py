"""Sample pictures, for the run folder and the loggers."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from PIL.Image import Image
from torchvision.transforms.functional import pil_to_tensor

from lockstep.callbacks.rows import Rows
from lockstep.images import as_image, save_image
from lockstep.lightning_api import pl
from lockstep.loggers.guard import failure_reported
from lockstep.sharding import lifetime
from lockstep.trainer.internals import logger_step

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Pictures(pl.Callback):
    """Calls `draw(module, outputs)` with the first `rows` rows that the validation or test step returned.

    `draw` returns a PIL image or a matplotlib figure, which becomes val_samples.png or test_samples.png.
    """

    def __init__(
        self,
        dirpath: str | Path,
        draw: "Callable[..., Image | Figure] | None" = None,
        rows: int = 16,
        every_n_epochs: int = 1,
    ) -> None:
        self.dirpath = Path(dirpath)
        self.draw = draw
        self.every_n_epochs = every_n_epochs
        self._rows = Rows(limit=rows)

    def on_validation_batch_end(
        self,
        trainer: pl.Trainer,
        pl_module: pl.LightningModule,
        outputs: object,
        batch: object,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if dataloader_idx == 0 and self.draw is not None and self._is_due(trainer):
            self._rows.add(trainer, outputs)

    def on_validation_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self.draw is None or not self._is_due(trainer):
            return
        outputs = self._rows.gather(trainer)  # on every rank, since it also empties the collection
        if outputs is None or not trainer.is_global_zero:
            return
        with torch.random.fork_rng(devices=[]):  # only rank 0 draws, and the ranks' generators must stay alike
            picture = as_image(self.draw(pl_module, outputs))
        stage = "test" if trainer.testing else "val"
        step = logger_step(trainer)
        save_image(picture, self.dirpath / f"{stage}_samples.png")
        for logger in trainer.loggers:
            if isinstance(logger, pl.loggers.TensorBoardLogger):
                with failure_reported(logger):
                    logger.experiment.add_image(f"{stage}/pictures", pil_to_tensor(picture), step)
            elif hasattr(logger, "log_samples"):
                logger.log_samples(stage, picture, outputs, pl_module, step)

    on_test_batch_end = on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end

    def _is_due(self, trainer: pl.Trainer) -> bool:
        if trainer.sanity_checking:
            return False
        return trainer.state.fn != "fit" or trainer.current_epoch % self.every_n_epochs == 0


class PredictionPictures(pl.Callback):
    """Saves the pictures that the module's `draw_predictions(batch, predictions)` returns by file name.

    It saves them batch by batch, so that a large folder needs no more memory than a small.
    """

    def __init__(self, dirpath: str | Path) -> None:
        self.dirpath = Path(dirpath)

    def on_predict_batch_end(
        self,
        trainer: pl.Trainer,
        pl_module: Any,
        outputs: object,
        batch: object,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if outputs is None or not trainer.is_global_zero:
            return
        whole_batch, predictions = lifetime.to_replicated((batch, outputs))
        for name, picture in pl_module.draw_predictions(whole_batch, predictions).items():
            save_image(picture, self.dirpath / name)
