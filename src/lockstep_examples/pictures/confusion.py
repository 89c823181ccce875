"""A classifier's confusion matrix, for `callbacks.pictures.draw`."""

import torch
from matplotlib.figure import Figure
from torch import Tensor

import lockstep


def confusion_matrix(module: lockstep.Module, outputs: dict[str, Tensor], most_classes: int = 30) -> Figure:
    """Draw the matrix. Of many classes, it shows those that are involved in the most mistakes."""
    true = outputs["target"]
    predicted = outputs["prediction"]
    class_count = len(module.classes)
    is_wrong = true != predicted
    mistakes = torch.cat([true[is_wrong], predicted[is_wrong]]).bincount(minlength=class_count)
    shown = mistakes.argsort(descending=True, stable=True)[:most_classes].sort().values
    counts = torch.stack([predicted[true == label].bincount(minlength=class_count)[shown] for label in shown])
    shares = counts / true.bincount(minlength=class_count)[shown, None].clamp(min=1)

    title = f"{int((true == predicted).sum()):,} of {len(true):,} right"
    if len(shown) < class_count:
        title += f" ({len(shown)} of {class_count:,} classes shown)"
    side = 4 + len(shown) / 4
    figure = Figure(figsize=(side, side), layout="constrained")
    axes = figure.add_subplot(xlabel="predicted", ylabel="true", title=title)
    axes.imshow(shares.numpy(), cmap="Blues", vmin=0, vmax=1)

    names = [str(module.classes[label])[:24] for label in shown.tolist()]
    rotation = 90 if max(map(len, names)) > 3 else 0
    axes.set_xticks(range(len(names)), names, rotation=rotation, parse_math=False)  # a name may have a $ in it
    axes.set_yticks(range(len(names)), names, parse_math=False)
    for row, column in counts.nonzero().tolist():
        color = "white" if shares[row, column] > 0.5 else "black"
        axes.text(column, row, f"{counts[row, column]}", color=color, fontsize=8, ha="center", va="center")
    return figure
