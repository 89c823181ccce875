"""What `callbacks.pictures.draw` can name. Each takes the module and the first rows of its evaluation outputs."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor
from torchvision.transforms.functional import to_pil_image
from torchvision.utils import make_grid

from lockstep_examples.distances import tsne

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


def generated_digits(_module: Any, outputs: dict[str, Tensor], per_line: int = 12) -> Image.Image:
    digits = outputs["target"]
    return _lines({f"asked for {n}": outputs["sample"][digits == n][:per_line] for n in digits.unique().tolist()})


def sample_grid(_module: Any, outputs: dict[str, Tensor], per_line: int = 8) -> Image.Image:
    return to_pil_image(make_grid(outputs["sample"].float().nan_to_num().clamp(0, 1), per_line, pad_value=1))


def wrong_pictures(
    pictures: Tensor, outputs: dict[str, Tensor], classes: Sequence[Any], side: int = 160
) -> list[tuple[float, Callable[[], Image.Image], int]]:
    """For a classifier's `mistakes`: the more confident a wrong prediction, the worse."""

    def draw(at: int, caption: str) -> Image.Image:
        tile = Image.new("RGB", (side, side + 38), "white")
        tile.paste(to_pil_image(pictures[at].float().nan_to_num().clamp(0, 1).cpu()).resize((side, side)))
        ImageDraw.Draw(tile).text((2, side + 1), caption, "black", FONT)
        return tile

    rows = zip(*(outputs[key].tolist() for key in ("prediction", "target", "confidence")), strict=True)
    return [
        (confidence, partial(draw, at, f"{confidence:.0%}: {classes[predicted]}\ntrue: {classes[true]}"), at)
        for at, (predicted, true, confidence) in enumerate(rows)
        if predicted != true
    ]


def embedding(_module: Any, outputs: dict[str, Tensor]) -> Figure:
    """Each sample as its label, placed by t-SNE, which keeps neighbours together and does not see the labels."""
    features, labels = outputs["embedding"].float().nan_to_num(), outputs["target"]
    if len(features) > 2 and features.std(0).any():
        features = tsne(features)
    figure = Figure(figsize=(6, 6), layout="constrained")
    axes = figure.add_subplot(xticks=[], yticks=[], title="t-SNE of the features")
    for label in labels.unique().tolist():
        own = features[labels == label]
        axes.scatter(own[:, 0], own[:, 1], s=45, linewidths=0.3, color=f"C{label % 10}", marker=f"${label}$")
    return figure


def confusion_matrix(module: Any, outputs: dict[str, Tensor], most_classes: int = 30) -> Figure:
    """Of many classes, it shows those that are involved in the most mistakes."""
    true, predicted, count = outputs["target"], outputs["prediction"], len(module.classes)
    mistakes = torch.cat([true, predicted])[(true != predicted).repeat(2)].bincount(minlength=count)
    shown = mistakes.argsort(descending=True, stable=True)[:most_classes].sort().values
    counts = torch.stack([predicted[true == label].bincount(minlength=count)[shown] for label in shown])
    shares = counts / true.bincount(minlength=count)[shown, None].clamp(min=1)
    title = f"{int((true == predicted).sum()):,} of {len(true):,} right"
    title += f" ({len(shown)} of {count:,} classes shown)" if len(shown) < count else ""
    figure = Figure(figsize=(side := 4 + len(shown) / 4, side), layout="constrained")
    axes = figure.add_subplot(xlabel="predicted", ylabel="true", title=title)
    axes.imshow(shares.numpy(), cmap="Blues", vmin=0, vmax=1)
    names = [str(module.classes[label])[:24] for label in shown.tolist()]
    axes.set_xticks(range(len(names)), names, rotation=90 * (max(map(len, names)) > 3), parse_math=False)
    axes.set_yticks(range(len(names)), names, parse_math=False)
    for row, column in counts.nonzero().tolist():
        color = "white" if shares[row, column] > 0.5 else "black"
        axes.text(column, row, f"{counts[row, column]}", color=color, fontsize=8, ha="center", va="center")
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
