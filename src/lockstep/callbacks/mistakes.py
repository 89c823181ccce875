"""A picture of the samples on which the model does worst."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont, ImageOps

from lockstep.images import save_image
from lockstep.lightning_api import pl

GAP, WIDTH = 4, 1000
NAME_LINES, LINE_HEIGHT = 2, 14


class Mistakes(pl.Callback):
    """Writes val_mistakes.png and test_mistakes.png, with the worst sample first.

    The module's `mistakes(batch, outputs)` gives a pair for each sample that it got wrong: how bad the mistake is, and
    a function that draws it as a PIL image. With the sample's row in the batch as a third item, the picture gets its
    name from `names`, which lists the samples of "val" and of "test".
    """

    def __init__(self, dirpath: str | Path, count: int = 12, names: Mapping[str, Sequence[object]] = {}) -> None:
        self.dirpath = Path(dirpath)
        self.count = count
        self.names = names
        self._worst: list[tuple[float, Callable[[], Image.Image] | Image.Image]] = []

    def on_validation_batch_end(
        self, trainer: pl.Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if outputs is None:
            return
        names = self.names.get("test" if trainer.testing else "val")
        found = list(self._worst)
        for badness, draw, *row in pl_module.mistakes(batch, outputs):
            if names and row:
                first_row = batch_idx * trainer.datamodule.batch_size  # type: ignore[attr-defined]
                draw = partial(_named, draw, str(names[first_row + row[0]]))
            found.append((badness, draw))
        found.sort(key=lambda pair: -pair[0])
        # Drawn now, so that no batch is kept for the sake of one sample.
        self._worst = [(badness, tile() if callable(tile) else tile) for badness, tile in found[: self.count]]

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


def _named(draw: Callable[[], Image.Image], name: str) -> Image.Image:
    """The picture with a file's name below it, in lines. Of a long name, the end tells most."""
    picture = draw()
    font = ImageFont.load_default(12)
    name = name.encode(errors="replace").decode()
    width = picture.width - GAP
    while len(name) > 4 and font.getlength(name) > (NAME_LINES - 0.2) * width:  # a line's end may be left empty
        name = "..." + name[4:]
    lines = [""]
    for letter in name:
        if font.getlength(lines[-1] + letter) > width:
            lines.append("")
        lines[-1] += letter
    tile = ImageOps.expand(picture, (0, 0, 0, NAME_LINES * LINE_HEIGHT + GAP), "white")
    for at, line in enumerate(lines):
        ImageDraw.Draw(tile).text((2, picture.height + at * LINE_HEIGHT), line, "dimgrey", font)
    return tile
