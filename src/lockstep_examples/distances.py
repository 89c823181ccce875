"""A distance between two sets of pictures, which scores a generative model."""

import torch
from torch import Tensor


def energy_distance(real: Tensor, fake: Tensor) -> Tensor:
    """Return how far apart two sets of pictures are. Unlike a GAN's losses, it falls as the samples get better."""
    pixels = torch.cat([real, fake]).flatten(1)
    signs = torch.cat([real.new_ones(len(real)), -fake.new_ones(len(fake))]) / len(real)
    distances = torch.cdist(pixels, pixels).fill_diagonal_(0)
    return -(signs[:, None] * signs * distances).sum()  # pairs across the sets count for it, and pairs within against
