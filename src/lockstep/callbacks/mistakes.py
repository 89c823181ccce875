"""A picture of the samples on which the model does worst."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from PIL import Image

from lockstep.images import save_image
from lockstep.lightning_api import pl

GAP, WIDTH = 4, 1000


class Mistakes(pl.Callback):
    """Writes val_mistakes.png and test_mistakes.png, with the worst sample first.

    The module's `mistakes(batch, outputs)` gives a pair for each sample that it got wrong: how bad the mistake is, and
    a function that draws it as a PIL image.
    """

    def __init__(self, dirpath: str | Path, count: int = 12) -> None:
        self.dirpath, self.count = Path(dirpath), count
        self._worst: list[tuple[float, Callable[[], Image.Image] | Image.Image]] = []

    def on_validation_batch_end(
        self, trainer: pl.Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if outputs is not None:
            worst = sorted([*self._worst, *pl_module.mistakes(batch, outputs)], key=lambda pair: -pair[0])
            # Drawn now, so that no batch is kept for the sake of one sample.
            self._worst = [(badness, tile() if callable(tile) else tile) for badness, tile in worst[: self.count]]

    def on_validation_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        tiles: list[Any] = [tile for _, tile in self._worst]
        self._worst = []
        if tiles and trainer.is_global_zero:
            width, height = (max(tile.size[axis] for tile in tiles) + GAP for axis in (0, 1))
            columns = min(len(tiles), max(1, WIDTH // width))
            sheet = Image.new("RGB", (width * columns, height * math.ceil(len(tiles) / columns)), "white")
            for at, tile in enumerate(tiles):
                sheet.paste(tile, (at % columns * width, at // columns * height))
            save_image(sheet, self.dirpath / f"{'test' if trainer.testing else 'val'}_mistakes.png")

    on_test_batch_end = on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end
