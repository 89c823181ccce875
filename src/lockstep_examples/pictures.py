"""What `callbacks.pictures.draw` can name. Each takes the module and the first rows of its evaluation outputs."""

import math
from typing import Any

from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

SIDE, GAP = 56, 4
FONT = ImageFont.load_default(14)


def labelled_digits(_module: Any, outputs: dict[str, Tensor], per_line: int = 16) -> Image.Image:
    count, width, height = len(outputs["image"]), SIDE + GAP, SIDE + 24
    sheet = Image.new("RGB", (width * min(count, per_line), height * math.ceil(count / per_line)), "white")
    rows = zip(outputs["image"], outputs["prediction"].tolist(), outputs["target"].tolist(), strict=True)
    for at, (pixels, predicted, true) in enumerate(rows):
        left, top = width * (at % per_line), height * (at // per_line)
        sheet.paste(_tile(pixels), (left, top))
        text, color = (f"{predicted}", "darkgreen") if predicted == true else (f"{predicted} (is {true})", "red")
        ImageDraw.Draw(sheet).text((left + SIDE / 2, top + SIDE + 2), text, color, FONT, anchor="ma")
    return sheet


def denoised_digits(_module: Any, outputs: dict[str, Tensor]) -> Image.Image:
    return _lines({"noisy": outputs["noisy"], "denoised": outputs["prediction"], "clean": outputs["target"]})


def reconstructions_and_samples(_module: Any, outputs: dict[str, Tensor]) -> Image.Image:
    lines = {"digit": "target", "reconstruction": "prediction", "from the prior": "from_prior"}
    return _lines({name: outputs[key] for name, key in lines.items()})


def predicted_against_true(_module: Any, outputs: dict[str, Tensor]) -> Figure:
    true, predicted = outputs["target"].double(), outputs["prediction"].double()
    figure = Figure(figsize=(4.5, 4.5), layout="constrained")
    axes = figure.add_subplot(xlabel="true", ylabel="predicted")
    axes.scatter(true, predicted, s=14, alpha=0.6)
    axes.axline((true[0].item(), true[0].item()), slope=1, color="grey", linewidth=1)
    return figure


def _lines(lines: dict[str, Tensor], margin: int = 110) -> Image.Image:
    step = SIDE + GAP
    sheet = Image.new("RGB", (margin + step * max(map(len, lines.values())), step * len(lines)), "white")
    for line, (name, pictures) in enumerate(lines.items()):
        ImageDraw.Draw(sheet).text((margin - 8, step * line + SIDE / 2), name, "black", FONT, anchor="rm")
        for at, pixels in enumerate(pictures):
            sheet.paste(_tile(pixels), (margin + step * at, step * line))
    return sheet


def _tile(pixels: Tensor) -> Image.Image:
    return to_pil_image(pixels.float().nan_to_num().clamp(0, 1)).resize((SIDE, SIDE), Image.Resampling.NEAREST)
