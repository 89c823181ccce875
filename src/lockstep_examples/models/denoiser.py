"""A convolutional autoencoder that takes Gaussian noise out of pictures."""

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss
from torchmetrics.image import PeakSignalNoiseRatio

import lockstep


class Denoiser(lockstep.Module):
    """Takes noisy pictures of 1×28×28, and gives clean ones. The steps add the noise, of strength `sigma`."""

    takes = "28×28 digits"

    def __init__(self, channels: int = 16, sigma: float = 0.2) -> None:
        super().__init__()
        self.sigma = sigma
        self.net = nn.Sequential(
            nn.Conv2d(1, channels, 4, stride=2, padding=1),
            nn.ReLU(),
            nn.Conv2d(channels, 2 * channels, 4, stride=2, padding=1),
            nn.ReLU(),
            nn.ConvTranspose2d(2 * channels, channels, 4, stride=2, padding=1),
            nn.ReLU(),
            nn.ConvTranspose2d(channels, 1, 4, stride=2, padding=1),
        ).to(memory_format=torch.channels_last)
        self.psnr = PeakSignalNoiseRatio(data_range=1, dim=(-2, -1))

    def forward(self, noisy: Tensor) -> Tensor:
        return self.net(noisy).clamp(0, 1)

    def add_noise(self, clean: Tensor) -> Tensor:
        return clean + self.sigma * lockstep.randn_like(clean)

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        clean = batch[0]
        loss = mse_loss(self.net(self.add_noise(clean)), clean)  # not clamped, which would stop the gradient
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def evaluation_step(self, batch: list[Tensor], stage: str) -> dict[str, Tensor]:
        clean = batch[0]
        noisy = self.add_noise(clean)
        denoised = self(noisy).type_as(clean)
        self.psnr.update(denoised, clean)
        self.log(f"{stage}/loss", mse_loss(denoised, clean))
        self.log(f"{stage}/psnr", self.psnr, prog_bar=True)
        return {"noisy": noisy, "prediction": denoised, "target": clean}

    def predict_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return self(self.add_noise(batch[0]))
