"""Pictures with their true and predicted boxes."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageOps
from torch import Tensor
from torchvision.ops import box_iou
from torchvision.transforms.v2.functional import to_pil_image

import lockstep
from lockstep_data.boxes import Target
from lockstep_examples.detection.outputs import CocoResult, Outputs, Prediction

TILE = (480, 480)
LONGEST_SIDE = 1600  # of a picture drawn alone
GAP = 4
LEGEND = 20  # its height
FONT_SIZE = 11  # of a box's label in a tile
MATCHING_IOU = 0.5
# Colours that can be told apart with any kind of colour blindness.
TRUE = "#00b8ff"
PREDICTED = "#ff8c00"


class Mistake(NamedTuple):
    badness: float
    draw: Callable[[], Image.Image]  # called only for the worst mistakes


def draw_boxes(module: lockstep.Module, outputs: Outputs, min_score: float = 0.5, columns: int = 2) -> Image.Image:
    """Draw a sheet of pictures with both kinds of boxes, for `callbacks.pictures.draw`."""
    rows = zip(outputs["image"], outputs["prediction"], outputs["target"], strict=True)
    tiles = [_tile(image, found, true, module.classes, min_score) for image, found, true in rows]
    width = max(tile.width for tile in tiles) + GAP
    height = max(tile.height for tile in tiles) + GAP
    size = (width * min(columns, len(tiles)), LEGEND + height * math.ceil(len(tiles) / columns))
    sheet = Image.new("RGB", size, "black")
    for at, tile in enumerate(tiles):
        line, column = divmod(at, columns)
        sheet.paste(tile, (column * width + GAP // 2, LEGEND + line * height))
    pen = ImageDraw.Draw(sheet)
    pen.text((GAP, 2), "true", TRUE, font_size=13)
    pen.text((50, 2), f"predicted, with a score of {min_score:.0%} or more", PREDICTED, font_size=13)
    return sheet


def wrong_pictures(outputs: Outputs, classes: Sequence[str], min_score: float = 0.5) -> list[Mistake]:
    """Return the pictures of a batch that have errors. The more objects missed and boxes made up, the worse."""

    def draw(image: Tensor, found: Prediction, true: Target, caption: str) -> Image.Image:
        tile = ImageOps.expand(_tile(image.cpu(), found, true, classes, min_score), (0, LEGEND, 0, 0))
        ImageDraw.Draw(tile).text((GAP, 2), caption, "white", font_size=13)
        return tile

    mistakes = []
    for image, found, true in zip(outputs["image"], outputs["prediction"], outputs["target"], strict=True):
        missed, wrong = count_errors(found, true, min_score)
        if missed or wrong:
            caption = f"{missed} missed, {wrong} wrong: {true['file_name']}"
            mistakes.append(Mistake(float(missed + wrong), partial(draw, image, found, true, caption)))
    return mistakes


def count_errors(found: Prediction, true: Target, min_score: float) -> tuple[int, int]:
    """Return how many objects were missed, and how many confident boxes match none.

    A match has the object's class and an IoU of 0.5. The most confident box chooses its object first.
    """
    confident = int((found["scores"] >= min_score).sum())
    order = found["scores"].argsort(descending=True)[:confident]
    is_same_class = found["labels"][order, None] == true["labels"]
    overlaps = (box_iou(found["boxes"][order].float(), true["boxes"].float()) * is_same_class).cpu()
    is_optional = (true["iscrowd"] | true["difficult"]).cpu()  # finding such an object is neither right nor wrong
    is_unmatched = ~is_optional
    wrong = 0
    for row in overlaps:
        with_unmatched = row * is_unmatched
        if (with_unmatched >= MATCHING_IOU).any():
            is_unmatched[with_unmatched.argmax()] = False
        elif not (row * is_optional >= MATCHING_IOU).any():
            wrong += 1
    return int(is_unmatched.sum()), wrong


def draw_detections(image: Tensor, results: list[CocoResult], min_score: float = 0.5) -> Image.Image:
    """Draw one picture with its predicted boxes."""
    picture = to_pil_image(image.float())
    side = min(max(*picture.size, *TILE), LONGEST_SIDE)
    picture = ImageOps.contain(picture, (side, side))
    scale = picture.width / image.shape[-1]
    font_size = max(FONT_SIZE, side // 60)
    pen = ImageDraw.Draw(picture)
    for result in results:
        if result["score"] >= min_score:
            x, y, width, height = (value * scale for value in result["bbox"])
            _draw_predicted(pen, [x, y, x + width, y + height], result["category_name"], result["score"], font_size)
    return picture


def _tile(image: Tensor, found: Prediction, true: Target, classes: Sequence[str], min_score: float) -> Image.Image:
    tile = ImageOps.contain(to_pil_image(image.float()), TILE)
    scale = tile.width / image.shape[-1]
    pen = ImageDraw.Draw(tile)
    for box, label in zip((true["boxes"] * scale).tolist(), true["labels"].tolist(), strict=True):
        _draw_true(pen, box, classes[label])
    for box, label, score in zip((found["boxes"] * scale).tolist(), found["labels"], found["scores"], strict=True):
        if score >= min_score:
            _draw_predicted(pen, box, classes[label], float(score), FONT_SIZE)
    return tile


def _draw_true(pen: ImageDraw.ImageDraw, box: list[float], name: str) -> None:
    pen.rectangle(box, outline=TRUE, width=2)
    bottom_left = (box[0] + 3, box[3] - 2)
    pen.text(bottom_left, name, TRUE, anchor="ld", font_size=FONT_SIZE, stroke_width=1, stroke_fill="black")


def _draw_predicted(pen: ImageDraw.ImageDraw, box: list[float], name: str, score: float, font_size: int) -> None:
    pen.rectangle(box, outline=PREDICTED, width=font_size // 5)
    top_left = (box[0] + 3, box[1] + 2)
    pen.text(top_left, f"{name}: {score:.0%}", PREDICTED, font_size=font_size, stroke_width=1, stroke_fill="black")
