"""SimCLR (Chen et al., 2020): two distorted views of a picture learn to find each other in the whole batch."""

import torch
from torch import Tensor, nn
from torch.nn.functional import affine_grid, cross_entropy, grid_sample, normalize
from torchmetrics.classification import MulticlassAccuracy

import lockstep


class SimCLR(lockstep.Module):
    """The encoder never sees a label. A linear probe on its detached features shows what it has learnt."""

    takes = "28×28 digits"

    def __init__(self, channels: int = 16, features: int = 256, temperature: float = 0.5, jitter: float = 0.15) -> None:
        super().__init__()
        self.temperature = temperature
        self.jitter = jitter
        self.encoder = nn.Sequential()
        for before, after in ((1, channels), (channels, 2 * channels), (2 * channels, 4 * channels)):
            self.encoder.extend([nn.Conv2d(before, after, 3, 2, 1, bias=False), nn.BatchNorm2d(after), nn.ReLU()])
        self.encoder.extend([nn.Flatten(), nn.Linear(64 * channels, features, bias=False), nn.BatchNorm1d(features)])
        self.encoder.to(memory_format=torch.channels_last)
        self.projector = nn.Sequential(nn.ReLU(), nn.Linear(features, features), nn.ReLU(), nn.Linear(features, 32))
        self.probe = nn.Linear(features, 10)
        self.accuracy = MulticlassAccuracy(10, average="micro", validate_args=False)

    def forward(self, pictures: Tensor) -> Tensor:
        return self.encoder(pictures)

    def view(self, pictures: Tensor) -> Tensor:
        """Turn, stretch, shear and shift each picture at random."""
        identity = torch.eye(2, 3, dtype=pictures.dtype, device=pictures.device).repeat(len(pictures), 1, 1)
        distortion = identity + self.jitter * lockstep.randn_like(identity)
        grid = affine_grid(distortion, list(pictures.shape), align_corners=False)
        return grid_sample(pictures, grid, align_corners=False)

    def contrastive_loss(self, first: Tensor, second: Tensor) -> Tensor:
        """NT-Xent. Takes the two views' projections, with a row for each picture."""
        views = normalize(torch.cat([first, second]))
        similarity = (views @ views.T / self.temperature).fill_diagonal_(-torch.inf)
        other_view = torch.arange(len(views), device=views.device).roll(len(first))
        return cross_entropy(similarity, other_view)

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        pictures, labels = batch
        features = self(torch.cat([self.view(pictures), self.view(pictures)]))
        contrastive = self.contrastive_loss(*self.projector(features).chunk(2))
        probe = cross_entropy(self.probe(features.detach()), labels.repeat(2))
        self.log("train/loss", contrastive, prog_bar=True)
        self.log("train/probe_loss", probe)
        return contrastive + probe

    def evaluation_step(self, batch: list[Tensor], stage: str) -> dict[str, Tensor]:
        pictures, labels = batch
        features = self(pictures)
        self.accuracy.update(self.probe(features), labels)
        self.log(f"{stage}/accuracy", self.accuracy, prog_bar=True)
        return {"embedding": features, "target": labels}

    def predict_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return self(batch[0])
