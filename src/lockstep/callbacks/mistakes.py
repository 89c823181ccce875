"""A picture of the samples on which the model does worst."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol, cast

from PIL import Image, ImageDraw, ImageFont, ImageOps

from lockstep.datamodule import DataModule
from lockstep.images import save_image
from lockstep.lightning_api import datamodule_of, pl

GAP = 4  # pixels between tiles
SHEET_WIDTH = 1000  # pixels
NAME_LINES = 2  # below a tile, for its sample's name
LINE_HEIGHT = 14  # pixels

Draw = Callable[[], Image.Image]


class _FindsMistakes(Protocol):
    def mistakes(self, batch: object, outputs: object) -> Sequence[tuple[float, Draw] | tuple[float, Draw, int]]: ...


class _Mistake(NamedTuple):
    badness: float
    tile: Image.Image | Draw  # only the worst get drawn


class Mistakes(pl.Callback):
    """Writes val_mistakes.png and test_mistakes.png, with the `count` worst samples, the worst first.

    The module's `mistakes(batch, outputs)` gives a pair for each sample that it got wrong: how bad the mistake is, and
    a function that draws it as a PIL image. With the sample's row in the batch as a third item, the picture gets its
    name from `names`, which lists the samples of "val" and of "test".
    """

    def __init__(self, dirpath: str | Path, count: int = 12, names: Mapping[str, Sequence[object]] = {}) -> None:
        self.dirpath = Path(dirpath)
        self.count = count
        self.names = names
        self._worst: list[_Mistake] = []

    def on_validation_batch_end(
        self,
        trainer: pl.Trainer,
        pl_module: pl.LightningModule,
        outputs: object,
        batch: object,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if outputs is None:
            return
        names = self.names.get(_split_of(trainer))
        found = list(self._worst)
        for badness, draw, *row in cast(_FindsMistakes, pl_module).mistakes(batch, outputs):
            if names and row:
                batch_size = cast(DataModule, datamodule_of(trainer)).batch_size
                name = names[batch_idx * batch_size + row[0]]
                draw = partial(_draw_with_name, draw, str(name))
            found.append(_Mistake(badness, draw))
        found.sort(key=lambda mistake: -mistake.badness)
        # Drawn now, so that no batch is kept for the sake of one sample.
        self._worst = [_Mistake(mistake.badness, _image_of(mistake)) for mistake in found[: self.count]]

    def on_validation_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        tiles = [_image_of(mistake) for mistake in self._worst]
        self._worst = []
        if tiles and trainer.is_global_zero:
            save_image(_sheet_of(tiles), self.dirpath / f"{_split_of(trainer)}_mistakes.png")

    on_test_batch_end = on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end


def _split_of(trainer: pl.Trainer) -> str:
    return "test" if trainer.testing else "val"


def _image_of(mistake: _Mistake) -> Image.Image:
    if callable(mistake.tile):
        return mistake.tile()
    return mistake.tile


def _sheet_of(tiles: list[Image.Image]) -> Image.Image:
    """Return the tiles in a grid, row by row."""
    width = max(tile.width for tile in tiles) + GAP
    height = max(tile.height for tile in tiles) + GAP
    columns = min(len(tiles), max(1, SHEET_WIDTH // width))
    rows = math.ceil(len(tiles) / columns)
    sheet = Image.new("RGB", (width * columns, height * rows), "white")
    for number, tile in enumerate(tiles):
        row, column = divmod(number, columns)
        sheet.paste(tile, (column * width, row * height))
    return sheet


def _draw_with_name(draw: Draw, name: str) -> Image.Image:
    """Return the picture with a file's name below it."""
    picture = draw()
    font = ImageFont.load_default(12)
    tile = ImageOps.expand(picture, (0, 0, 0, NAME_LINES * LINE_HEIGHT + GAP), "white")
    for number, line in enumerate(_wrap(name, font.getlength, picture.width - GAP)):
        ImageDraw.Draw(tile).text((2, picture.height + number * LINE_HEIGHT), line, "dimgrey", font)
    return tile


def _wrap(name: str, width_of: Callable[[str], float], width: int) -> list[str]:
    """Break a name into lines of `width` pixels. A long name loses its start, since the end tells most."""
    name = name.encode(errors="replace").decode()  # a file's name need not be valid Unicode
    room = (NAME_LINES - 0.2) * width  # a line's end may be left empty
    while len(name) > 4 and width_of(name) > room:
        name = "..." + name[4:]
    lines = [""]
    for letter in name:
        if width_of(lines[-1] + letter) > width:
            lines.append("")
        lines[-1] += letter
    return lines
