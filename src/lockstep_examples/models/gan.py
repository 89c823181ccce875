"""A conditional GAN that draws the digit it is asked for. Two optimizers take turns, by manual optimisation."""

from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

import lockstep
from lockstep_examples.distances import energy_distance

if TYPE_CHECKING:
    from pytorch_lightning.utilities.types import OptimizerLRScheduler


class GAN(lockstep.Module):
    """The discriminator has a real-or-fake score for each digit, and is asked for the one that the label names."""

    takes = "28×28 digits"
    preparation = "noise is drawn from the standard normal distribution, and labels are the digits to draw."

    def __init__(self, channels: int = 16, latent: int = 32) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.latent = latent
        wide = 2 * channels
        self.generator = nn.Sequential(
            nn.Linear(latent + 10, wide * 7 * 7),
            nn.Unflatten(1, (wide, 7, 7)),
            nn.ReLU(),
            nn.ConvTranspose2d(wide, channels, 4, stride=2, padding=1),
            nn.ReLU(),
            nn.ConvTranspose2d(channels, 1, 4, stride=2, padding=1),
            nn.Sigmoid(),
        ).to(memory_format=torch.channels_last)
        self.discriminator = nn.Sequential(
            nn.Conv2d(1, channels, 4, stride=2, padding=1),
            nn.LeakyReLU(0.2),
            nn.Conv2d(channels, wide, 4, stride=2, padding=1),
            nn.LeakyReLU(0.2),
            nn.Flatten(),
            nn.Linear(wide * 7 * 7, 10),
        ).to(memory_format=torch.channels_last)
        self.example_input_array = (torch.linspace(-2, 2, 10 * latent).view(10, latent), torch.arange(10))

    def configure_optimizers(self) -> "OptimizerLRScheduler":
        return self.optimizers_for(generator=self.generator, discriminator=self.discriminator)

    def forward(self, noise: Tensor, labels: Tensor) -> Tensor:
        one_hot = labels[:, None] == torch.arange(10, device=labels.device)
        return self.generator(torch.cat([noise, 3 * one_hot], dim=1))  # scaled, or the noise drowns the label

    def sample(self, pictures: Tensor, labels: Tensor) -> Tensor:
        """Draw a digit for each label. `pictures` gives only the dtype and the device."""
        noise = lockstep.randn_like(pictures.new_empty(len(labels), self.latent))
        return self(noise, labels)

    def realness(self, pictures: Tensor, labels: Tensor) -> Tensor:
        return self.discriminator(pictures).gather(1, labels[:, None])

    def training_step(self, batch: list[Tensor], batch_idx: int) -> None:
        real, labels = batch
        fake = self.sample(real, labels)
        generator, discriminator = cast(list[Optimizer], self.optimizers())
        errors = softplus(-self.realness(real, labels)) + softplus(self.realness(fake.detach(), labels))
        self.descend(discriminator, errors.mean(), "train/discriminator_loss")
        with self.toggled_optimizer(generator):  # so that the discriminator's weights need no gradients
            self.descend(generator, softplus(-self.realness(fake, labels)).mean(), "train/generator_loss")
        for scheduler in cast(list[LRScheduler], self.lr_schedulers() or []):
            scheduler.step()

    def descend(self, optimizer: Optimizer, loss: Tensor, name: str) -> None:
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()
        self.log(name, loss, prog_bar=True)

    def evaluation_step(self, batch: list[Tensor], stage: str) -> dict[str, Tensor]:
        real, labels = batch
        fake = self.sample(real, labels).type_as(real)
        self.log(f"{stage}/distance", energy_distance(real, fake), prog_bar=True)
        return {"sample": fake, "target": labels}

    def predict_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return self.sample(*batch)
