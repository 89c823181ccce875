"""Pictures with their true and predicted boxes."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from PIL import Image, ImageDraw, ImageOps
from torch import Tensor
from torchvision.ops import box_iou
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


def wrong_pictures(
    outputs: dict[str, list[Any]], classes: Sequence[str], min_score: float = 0.5
) -> list[tuple[float, Callable[[], Image.Image]]]:
    """For the detector's `mistakes`: the more objects missed and boxes made up, the worse."""

    def draw(image: Tensor, found: dict[str, Tensor], true: dict[str, Any], caption: str) -> Image.Image:
        tile = ImageOps.expand(_tile(image.cpu(), found, true, classes, min_score), (0, LEGEND, 0, 0))
        ImageDraw.Draw(tile).text((GAP, 2), caption, "white", font_size=13)
        return tile

    mistakes = []
    for image, found, true in zip(outputs["image"], outputs["prediction"], outputs["target"], strict=True):
        missed, wrong = count_errors(found, true, min_score)
        if missed or wrong:
            caption = f"{missed} missed, {wrong} wrong: {true['file_name']}"
            mistakes.append((float(missed + wrong), partial(draw, image, found, true, caption)))
    return list(mistakes)


def count_errors(found: dict[str, Tensor], true: dict[str, Any], min_score: float) -> tuple[int, int]:
    """The objects missed, and the confident boxes that match none. A match has the class and an IoU of 0.5."""
    order = found["scores"].argsort(descending=True)[: int((found["scores"] >= min_score).sum())]
    overlaps = box_iou(found["boxes"][order].float(), true["boxes"].float())
    overlaps = (overlaps * (found["labels"][order, None] == true["labels"])).cpu()
    is_optional = (true["iscrowd"] | true["difficult"]).cpu()
    is_open, wrong = ~is_optional, 0
    for row in overlaps:
        if (row * is_open >= 0.5).any():
            is_open[(row * is_open).argmax()] = False
        elif not (row * is_optional >= 0.5).any():
            wrong += 1
    return int(is_open.sum()), wrong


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
