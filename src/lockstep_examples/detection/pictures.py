"""Pictures with their true and predicted boxes."""

import math
from collections.abc import Sequence
from typing import Any

from PIL import Image, ImageDraw, ImageOps
from torch import Tensor
from torchvision.transforms.v2.functional import to_pil_image

TILE = (480, 480)
LONGEST_SIDE = 1600  # of a picture drawn alone
GAP = 4
LEGEND = 20
TRUE, PREDICTED = "#00b8ff", "#ff8c00"  # told apart with any kind of colour blindness
OUTLINED: dict[str, Any] = {"stroke_width": 1, "stroke_fill": "black"}


def draw_boxes(module: Any, outputs: dict[str, list[Any]], min_score: float = 0.5, columns: int = 2) -> Image.Image:
    rows = zip(outputs["image"], outputs["prediction"], outputs["target"], strict=True)
    tiles = [_tile(image, found, true, module.classes, min_score) for image, found, true in rows]
    width, height = max(tile.width for tile in tiles) + GAP, max(tile.height for tile in tiles) + GAP
    size = (width * min(columns, len(tiles)), LEGEND + height * math.ceil(len(tiles) / columns))
    sheet = Image.new("RGB", size, "black")
    for i, tile in enumerate(tiles):
        sheet.paste(tile, (i % columns * width + GAP // 2, LEGEND + i // columns * height))
    pen = ImageDraw.Draw(sheet)
    pen.text((GAP, 2), "true", TRUE, font_size=13)
    pen.text((50, 2), f"predicted, with a score of {min_score:.0%} or more", PREDICTED, font_size=13)
    return sheet


def draw_detections(image: Tensor, results: list[dict[str, Any]], min_score: float = 0.5) -> Image.Image:
    """One picture with its boxes, which are in COCO's results format."""
    picture = to_pil_image(image.float())
    side = min(max(*picture.size, *TILE), LONGEST_SIDE)
    picture = ImageOps.contain(picture, (side, side))
    scale, pen = picture.width / image.shape[-1], ImageDraw.Draw(picture)
    for result in results:
        if result["score"] >= min_score:
            x, y, width, height = (value * scale for value in result["bbox"])
            _predicted(
                pen, [x, y, x + width, y + height], result["category_name"], result["score"], max(11, side // 60)
            )
    return picture


def _tile(
    image: Tensor, found: dict[str, Tensor], true: dict[str, Tensor], classes: Sequence[str], min_score: float
) -> Image.Image:
    tile = ImageOps.contain(to_pil_image(image.float()), TILE)
    scale = tile.width / image.shape[-1]
    pen = ImageDraw.Draw(tile)
    for box, label in zip((true["boxes"] * scale).tolist(), true["labels"].tolist(), strict=True):
        pen.rectangle(box, outline=TRUE, width=2)
        pen.text((box[0] + 3, box[3] - 2), classes[label], TRUE, anchor="ld", font_size=11, **OUTLINED)
    for box, label, score in zip((found["boxes"] * scale).tolist(), found["labels"], found["scores"], strict=True):
        if score >= min_score:
            _predicted(pen, box, classes[label], float(score), 11)
    return tile


def _predicted(pen: ImageDraw.ImageDraw, box: list[float], name: str, score: float, font_size: int) -> None:
    pen.rectangle(box, outline=PREDICTED, width=font_size // 5)
    pen.text((box[0] + 3, box[1] + 2), f"{name}: {score:.0%}", PREDICTED, font_size=font_size, **OUTLINED)
