"""How far generated pictures are from real ones."""

import torch
from torch import Tensor


def energy_distance(real: Tensor, fake: Tensor) -> Tensor:
    """How far apart two sets of pictures are. Unlike a GAN's losses, it falls as the samples get better."""
    pixels = torch.cat([real, fake]).flatten(1)
    signs = torch.cat([real.new_ones(len(real)), -fake.new_ones(len(fake))]) / len(real)
    return -(signs[:, None] * signs * torch.cdist(pixels, pixels).fill_diagonal_(0)).sum()
