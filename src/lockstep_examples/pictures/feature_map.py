"""A map of the features that a model gives its samples, for `callbacks.pictures.draw`."""

import math

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn


def embedding(_module: nn.Module, outputs: dict[str, Tensor]) -> Figure:
    """Draw each sample as its label, placed by t-SNE, which keeps neighbours together and does not see the labels."""
    features = outputs["embedding"].float().nan_to_num()
    labels = outputs["target"]
    if len(features) > 2 and features.std(0).any():
        features = tsne(features)
    figure = Figure(figsize=(6, 6), layout="constrained")
    axes = figure.add_subplot(xticks=[], yticks=[], title="t-SNE of the features")
    for label in labels.unique().tolist():
        own = features[labels == label]
        axes.scatter(own[:, 0], own[:, 1], s=45, linewidths=0.3, color=f"C{label % 10}", marker=f"${label}$")
    return figure


def tsne(features: Tensor, perplexity: float = 30, steps: int = 400) -> Tensor:
    """Return a place in the plane for each of a few thousand rows: exact t-SNE (van der Maaten and Hinton, 2008)."""
    count = len(features)
    affinity = _affinities(features, perplexity)
    places = 1e-4 * torch.randn(count, 2, generator=torch.Generator().manual_seed(0)).to(features)
    velocity = torch.zeros_like(places)
    for step in range(steps):
        closeness = (1 / (1 + torch.cdist(places, places).square())).fill_diagonal_(0)
        exaggeration = 4 if step < steps // 4 else 1  # at first, neighbours pull harder, so that clusters form
        pull = (exaggeration * affinity - closeness / closeness.sum()) * closeness
        gradient = pull.sum(1, keepdim=True) * places - pull @ places
        velocity = 0.8 * velocity - count / 4 * gradient
        places += velocity
    return places


def _affinities(features: Tensor, perplexity: float) -> Tensor:
    """Return how likely each pair of rows is to be neighbours."""
    count = len(features)
    squares = torch.cdist(features, features).square()
    squares = (squares / squares.mean()).fill_diagonal_(torch.inf)
    # Bisect each row's log precision until it has `perplexity` neighbours in effect.
    wanted_entropy = math.log(min(perplexity, count / 3))
    log_precision = features.new_zeros(count, 1)
    for halving in range(20):
        near = (-squares * log_precision.exp()).softmax(1)
        entropy = torch.special.entr(near).sum(1, keepdim=True)
        log_precision += (entropy - wanted_entropy).sign() * 8 / 2**halving
    return (near + near.T) / (2 * count)
