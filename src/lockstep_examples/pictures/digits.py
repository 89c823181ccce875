"""Sheets of digits, for `callbacks.pictures.draw`."""

import math

from PIL import Image, ImageDraw, ImageFont
from torch import Tensor, nn
from torchvision.transforms.functional import to_pil_image
from torchvision.utils import make_grid

SIDE = 56  # of a digit, in pixels
GAP = 4
FONT = ImageFont.load_default(14)


def labelled_digits(_module: nn.Module, outputs: dict[str, Tensor], per_line: int = 16) -> Image.Image:
    """Draw each digit above its predicted label, which is red if it is wrong."""
    count = len(outputs["image"])
    width = SIDE + GAP
    height = SIDE + 24
    sheet = Image.new("RGB", (width * min(count, per_line), height * math.ceil(count / per_line)), "white")
    pen = ImageDraw.Draw(sheet)
    rows = zip(outputs["image"], outputs["prediction"].tolist(), outputs["target"].tolist(), strict=True)
    for at, (pixels, predicted, true) in enumerate(rows):
        left = width * (at % per_line)
        top = height * (at // per_line)
        sheet.paste(_tile(pixels), (left, top))
        below = (left + SIDE / 2, top + SIDE + 2)
        if predicted == true:
            pen.text(below, f"{predicted}", "darkgreen", FONT, anchor="ma")
        else:
            pen.text(below, f"{predicted} (is {true})", "red", FONT, anchor="ma")
    return sheet


def denoised_digits(_module: nn.Module, outputs: dict[str, Tensor]) -> Image.Image:
    return _lines({"noisy": outputs["noisy"], "denoised": outputs["prediction"], "clean": outputs["target"]})


def reconstructions_and_samples(_module: nn.Module, outputs: dict[str, Tensor]) -> Image.Image:
    return _lines(
        {"digit": outputs["target"], "reconstruction": outputs["prediction"], "from the prior": outputs["from_prior"]}
    )


def generated_digits(_module: nn.Module, outputs: dict[str, Tensor], per_line: int = 12) -> Image.Image:
    """Draw a line of samples for each digit that was asked for."""
    asked = outputs["target"]
    return _lines({f"asked for {n}": outputs["sample"][asked == n][:per_line] for n in asked.unique().tolist()})


def sample_grid(_module: nn.Module, outputs: dict[str, Tensor], per_line: int = 8) -> Image.Image:
    return to_pil_image(make_grid(_drawable(outputs["sample"]), per_line, pad_value=1))


def _lines(lines: dict[str, Tensor], margin: int = 110) -> Image.Image:
    """Draw each batch of pictures as one line, with its name in the margin."""
    step = SIDE + GAP
    sheet = Image.new("RGB", (margin + step * max(map(len, lines.values())), step * len(lines)), "white")
    for line, (name, pictures) in enumerate(lines.items()):
        ImageDraw.Draw(sheet).text((margin - 8, step * line + SIDE / 2), name, "black", FONT, anchor="rm")
        for at, pixels in enumerate(pictures):
            sheet.paste(_tile(pixels), (margin + step * at, step * line))
    return sheet


def _tile(pixels: Tensor) -> Image.Image:
    return to_pil_image(_drawable(pixels)).resize((SIDE, SIDE), Image.Resampling.NEAREST)


def _drawable(pixels: Tensor) -> Tensor:
    return pixels.float().nan_to_num().clamp(0, 1)
