"""A regression's predictions as a scatter plot, for `callbacks.pictures.draw`."""

from matplotlib.figure import Figure
from torch import Tensor, nn


def predicted_against_true(_module: nn.Module, outputs: dict[str, Tensor]) -> Figure:
    """Draw a point for each sample, and the diagonal on which a perfect prediction lies."""
    true = outputs["target"].double()
    predicted = outputs["prediction"].double()
    figure = Figure(figsize=(4.5, 4.5), layout="constrained")
    axes = figure.add_subplot(xlabel="true", ylabel="predicted")
    axes.scatter(true, predicted, s=14, alpha=0.6)
    axes.axline((true[0].item(), true[0].item()), slope=1, color="grey", linewidth=1)
    return figure
