"""A variational autoencoder. Its loss is the negative evidence lower bound, in nats per picture."""

from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

import lockstep


class VAE(lockstep.Module):
    """Takes pictures of 1×28×28 from 0 to 1, and reconstructs them from the mean of their latent code."""

    takes = "28×28 digits"

    def __init__(self, hidden: int = 400, latent: int = 20) -> None:
        super().__init__()
        self.latent = latent
        self.encoder = nn.Sequential(nn.Flatten(), nn.Linear(784, hidden), nn.ReLU(), nn.Linear(hidden, 2 * latent))
        self.decoder = nn.Sequential(
            nn.Linear(latent, hidden), nn.ReLU(), nn.Linear(hidden, 784), nn.Unflatten(1, (1, 28, 28))
        )

    def forward(self, pictures: Tensor) -> Tensor:
        mean, _ = self.encoder(pictures).chunk(2, dim=1)
        return self.decoder(mean).sigmoid()

    def loss(self, pictures: Tensor, stage: str) -> Tensor:
        mean, log_variance = self.encoder(pictures).type_as(pictures).chunk(2, dim=1)
        code = mean + (log_variance / 2).exp() * lockstep.randn_like(mean)
        logits = self.decoder(code)
        reconstruction = binary_cross_entropy_with_logits(logits, pictures, reduction="sum") / len(pictures)
        kl = (mean.square() + log_variance.exp() - log_variance - 1).sum(1).mean() / 2
        self.log(f"{stage}/loss", reconstruction + kl, prog_bar=True)
        self.log_dict({f"{stage}/reconstruction": reconstruction, f"{stage}/kl": kl})
        return reconstruction + kl

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return self.loss(batch[0], "train")

    def evaluation_step(self, batch: list[Tensor], stage: str) -> dict[str, Tensor]:
        pictures = batch[0]
        self.loss(pictures, stage)
        code = lockstep.randn_like(pictures.new_empty(len(pictures), self.latent))
        from_prior = self.decoder(code).sigmoid()
        return {"target": pictures, "prediction": self(pictures), "from_prior": from_prior}

    def predict_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return self(batch[0])
