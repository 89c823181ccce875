"""Distances: between sets of pictures, and between samples on a map."""

import math

import torch
from torch import Tensor


def energy_distance(real: Tensor, fake: Tensor) -> Tensor:
    """How far apart two sets of pictures are. Unlike a GAN's losses, it falls as the samples get better."""
    pixels = torch.cat([real, fake]).flatten(1)
    signs = torch.cat([real.new_ones(len(real)), -fake.new_ones(len(fake))]) / len(real)
    return -(signs[:, None] * signs * torch.cdist(pixels, pixels).fill_diagonal_(0)).sum()


def tsne(features: Tensor, perplexity: float = 30, steps: int = 400) -> Tensor:
    """A place in the plane for each row, by exact t-SNE (van der Maaten and Hinton, 2008). For a few thousand rows."""
    count = len(features)
    squares = torch.cdist(features, features).square()
    squares = (squares / squares.mean()).fill_diagonal_(torch.inf)
    # Bisect each row's log precision until it has `perplexity` neighbours in effect.
    log_precision, entropy = features.new_zeros(count, 1), math.log(min(perplexity, count / 3))
    for halving in range(20):
        near = (-squares * log_precision.exp()).softmax(1)
        log_precision += (torch.special.entr(near).sum(1, keepdim=True) - entropy).sign() * 8 / 2**halving
    near = (near + near.T) / (2 * count)
    places = 1e-4 * torch.randn(count, 2, generator=torch.Generator().manual_seed(0)).to(features)
    velocity = torch.zeros_like(places)
    for step in range(steps):
        closeness = (1 / (1 + torch.cdist(places, places).square())).fill_diagonal_(0)
        # At first, neighbours pull harder, so that clusters form.
        pull = ((4 if step < steps // 4 else 1) * near - closeness / closeness.sum()) * closeness
        velocity = 0.8 * velocity - count / 4 * (pull.sum(1, keepdim=True) * places - pull @ places)
        places += velocity
    return places
