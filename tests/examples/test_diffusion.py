"""The diffusion model's loss and sampler, against the best possible network for data whose law is known."""

import pytest
import torch

from lockstep_examples.models.diffusion import Diffusion

MEAN, SPREAD = 0.2, 0.2  # of each pixel, on the model's scale from -1 to 1


class Ideal(Diffusion):
    def forward(self, noisy, step):
        signal = self.signal[step][:, None, None, None]
        gain = signal.sqrt() * SPREAD**2 / (signal * SPREAD**2 + 1 - signal)
        clean = MEAN + gain * (noisy - signal.sqrt() * MEAN)
        return (signal.sqrt() * noisy - clean) / (1 - signal).sqrt()


def test_the_ideal_network_draws_samples_with_the_datas_mean_and_spread():
    torch.manual_seed(0)
    samples = 2 * Ideal(steps=1000).double().sample(torch.randn(8, 1, 28, 28).double()) - 1
    assert (samples.mean().item(), samples.std().item()) == pytest.approx((MEAN, SPREAD), abs=0.01)


def test_the_ideal_networks_loss_is_what_the_noisy_picture_leaves_unknown():
    torch.manual_seed(0)
    model = Ideal(steps=5)
    least = (SPREAD**2 / (model.signal * SPREAD**2 + 1 - model.signal)).mean()
    clean = MEAN + SPREAD * torch.randn(20_000, 1, 2, 2)
    assert model.loss((clean + 1) / 2).item() == pytest.approx(least.item(), rel=0.04)
