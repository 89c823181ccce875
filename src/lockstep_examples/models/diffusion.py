"""A denoising diffusion model (DDPM; Ho et al., 2020), with the cosine schedule of Nichol and Dhariwal (2021)."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss, silu

import lockstep
from lockstep_examples.distances import energy_distance


class Block(nn.Module):
    """A residual block that is told the step of the noise."""

    def __init__(self, channels: int, steps: int) -> None:
        super().__init__()
        self.first = nn.Sequential(nn.GroupNorm(4, channels), nn.SiLU(), nn.Conv2d(channels, channels, 3, padding=1))
        self.second = nn.Sequential(nn.GroupNorm(4, channels), nn.SiLU(), nn.Conv2d(channels, channels, 3, padding=1))
        self.step = nn.Embedding(steps, channels)
        nn.init.zeros_(self.step.weight)

    def forward(self, x: Tensor, step: Tensor) -> Tensor:
        return x + self.second(self.first(x) + self.step(step)[:, :, None, None])


class Diffusion(lockstep.Module):
    """A U-Net that takes noisy digits from -1 to 1 with their step, and predicts v (Salimans and Ho, 2022).

    v mixes the noise and the picture. With few steps it is easier to learn than the noise alone.
    """

    takes = "28×28 digits"
    signal: Tensor

    def __init__(self, channels: int = 32, steps: int = 50) -> None:
        super().__init__()
        if channels < 4 or channels % 4 or steps < 1:
            raise lockstep.UsageError("model.channels must be a multiple of 4, and model.steps at least 1.")
        self.steps = steps
        wide = 2 * channels
        self.to_14 = nn.Conv2d(1, channels, 4, 2, 1)  # from 28×28 to 14×14
        self.to_7 = nn.Conv2d(channels, wide, 4, 2, 1)
        self.blocks = nn.ModuleList(Block(width, steps) for width in (channels, wide, wide, channels))
        self.from_7 = nn.ConvTranspose2d(wide, channels, 2, 2)
        self.from_14 = nn.ConvTranspose2d(channels, 8, 2, 2)
        self.out = nn.Conv2d(8 + 1, 1, 3, padding=1)
        # The share of the variance that is still the picture's, after each step.
        angles = torch.arange(1, steps + 1) / steps * math.pi / 2
        self.register_buffer("signal", angles.cos().square().clamp(min=1e-4))
        self.example_input_array = torch.zeros(2, 1, 28, 28), torch.tensor([0, steps - 1])

    def forward(self, noisy: Tensor, step: Tensor) -> Tensor:
        fine = self.blocks[0](self.to_14(noisy), step)
        coarse = self.blocks[1](self.to_7(fine), step)
        coarse = self.blocks[2](coarse, step)
        fine = self.blocks[3](fine + self.from_7(coarse), step)
        return self.out(torch.cat([silu(self.from_14(fine)), noisy], dim=1))

    def loss(self, pictures: Tensor) -> Tensor:
        clean = 2 * pictures - 1
        step = torch.randint(self.steps, (len(clean),), device=clean.device)
        noise = torch.randn_like(clean)
        signal = self.signal[step][:, None, None, None]
        noisy = signal.sqrt() * clean + (1 - signal).sqrt() * noise
        return mse_loss(self(noisy, step), signal.sqrt() * noise - (1 - signal).sqrt() * clean)

    @torch.no_grad()
    def sample(self, noise: Tensor) -> Tensor:
        """Return pictures from 0 to 1, made from standard normal noise of their shape."""
        x = noise
        for step in reversed(range(self.steps)):
            now = self.signal[step]
            v = self(x, torch.full((len(x),), step, device=x.device))
            clean = (now.sqrt() * x - (1 - now).sqrt() * v).clamp(-1, 1)
            if step:  # draw the step before from its posterior, given x and the clean picture
                before = self.signal[step - 1]
                beta = 1 - now / before
                mean = (before.sqrt() * beta * clean + (1 - beta).sqrt() * (1 - before) * x) / (1 - now)
                x = mean + (beta * (1 - before) / (1 - now)).sqrt() * torch.randn_like(x)
        return (clean + 1) / 2

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        loss = self.loss(batch[0])
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def evaluation_step(self, batch: list[Tensor], stage: str) -> dict[str, Tensor]:
        pictures = batch[0]
        samples = self.sample(torch.randn_like(pictures))
        self.log(f"{stage}/loss", self.loss(pictures), prog_bar=True)
        self.log(f"{stage}/distance", energy_distance(pictures, samples))
        return {"sample": samples}

    def predict_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return self.sample(torch.randn_like(batch[0]))
