"""The pictures that a classifier got wrong, for its `mistakes`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

FONT = ImageFont.load_default(14)
CAPTION_HEIGHT = 38


class Mistake(NamedTuple):
    badness: float
    draw: Callable[[], Image.Image]  # called only for the worst mistakes
    row: int  # in the batch


def wrong_pictures(
    pictures: Tensor, outputs: dict[str, Tensor], classes: Sequence[str], side: int = 160
) -> list[Mistake]:
    """Return the mistakes in a batch. The more confident a wrong prediction, the worse it is."""

    def draw(row: int, caption: str) -> Image.Image:
        picture = to_pil_image(pictures[row].float().nan_to_num().clamp(0, 1).cpu())
        tile = Image.new("RGB", (side, side + CAPTION_HEIGHT), "white")
        tile.paste(picture.resize((side, side)))
        ImageDraw.Draw(tile).text((2, side + 1), caption, "black", FONT)
        return tile

    mistakes = []
    columns = [outputs[key].tolist() for key in ("prediction", "target", "confidence")]
    for row, (predicted, true, confidence) in enumerate(zip(*columns, strict=True)):
        if predicted != true:
            caption = f"{confidence:.0%}: {classes[predicted]}\ntrue: {classes[true]}"
            mistakes.append(Mistake(confidence, partial(draw, row, caption), row))
    return mistakes
