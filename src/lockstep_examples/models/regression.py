"""An MLP that predicts one number from a row of a table."""

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss
from torchmetrics import MeanAbsoluteError, MeanSquaredError, R2Score

import lockstep


class Regression(lockstep.Module):
    """Learns the standardised target, and reports in the target's own units."""

    takes = "rows of a table with a number to predict"

    def __init__(
        self, numbers: int, categories: int, target_mean: float, target_std: float, hidden: int, dropout: float
    ) -> None:
        super().__init__()
        self.target_mean = target_mean
        self.target_std = target_std
        self.numbers = nn.Linear(numbers, hidden)
        # A linear layer on one-hot columns, without their memory. Row 0, for unseen categories, stays at zero.
        self.categories = nn.Embedding(categories + 1, hidden, padding_idx=0)
        nn.init.zeros_(self.categories.weight)
        self.head = nn.Sequential(
            nn.ReLU(), nn.Dropout(dropout), nn.Linear(hidden, hidden), nn.ReLU(), nn.Linear(hidden, 1)
        )
        self.rmse = MeanSquaredError(squared=False).set_dtype(torch.float64)
        self.mae = MeanAbsoluteError().set_dtype(torch.float64)
        self.r2 = R2Score().set_dtype(torch.float64)

    def forward(self, numbers: Tensor, categories: Tensor) -> Tensor:
        output = self.head(self.numbers(numbers.to(self.dtype)) + self.categories(categories).sum(1))
        # In float64, or a target such as 1e9 ± 1 would be rounded to its mean.
        return output.squeeze(1).double() * self.target_std + self.target_mean

    def standardise(self, values: Tensor) -> Tensor:
        return (values - self.target_mean) / self.target_std

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        numbers, categories, target = batch
        loss = mse_loss(self.standardise(self(numbers, categories)), self.standardise(target)).to(self.dtype)
        self.log("train/loss", loss)
        return loss

    def evaluation_step(self, batch: list[Tensor], stage: str) -> dict[str, Tensor]:
        numbers, categories, target = batch
        prediction = self(numbers, categories)
        standardised = self.standardise(prediction), self.standardise(target)
        self.rmse.update(prediction, target)
        self.mae.update(prediction, target)
        self.r2.update(*standardised)  # R2Score's sums of squares fail on a large offset or a tiny spread
        self.log(f"{stage}/loss", mse_loss(*standardised))
        self.log_dict({f"{stage}/rmse": self.rmse, f"{stage}/mae": self.mae, f"{stage}/r2": self.r2})
        return {"prediction": prediction, "target": target}

    def predict_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return self(*batch[:2])
