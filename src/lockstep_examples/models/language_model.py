"""A small transformer that predicts each byte of a text from the bytes before it."""

import math
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad, scaled_dot_product_attention
from torchmetrics import MeanMetric

import lockstep
from lockstep_examples.data.text import PADDING

START = 256  # stands before the first byte


class Block(nn.Module):
    """Causal attention, then an MLP. Heads fade with distance (ALiBi), so no positions have to be learnt."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.ReLU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)  # batch, head, place, width
        place = torch.arange(x.shape[1], device=x.device)
        head = torch.arange(self.heads, device=x.device)
        ahead = place - place[:, None]  # how far each key is after each query
        bias = (ahead * 2 * 0.5 ** head[None, :, None, None]).masked_fill(ahead > 0, -math.inf)
        attended = scaled_dot_product_attention(q, k, v, bias.to(q.dtype))
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class LanguageModel(lockstep.Module):
    """Takes rows of bytes, padded at the end. Its logits at a place are for the byte there, from those before it."""

    takes = "text"
    free_axes: ClassVar = {"text": {1: "length"}}  # for `lockstep export`

    def __init__(self, width: int, layers: int, heads: int) -> None:
        super().__init__()
        if heads < 1 or width % heads:
            raise lockstep.UsageError(f"model.width={width} must be a multiple of model.heads={heads}.")
        blocks = (Block(width, heads) for _ in range(layers))
        self.net = nn.Sequential(nn.Embedding(START + 1, width), *blocks, nn.LayerNorm(width), nn.Linear(width, 256))
        # A NaN stays one. The default would leave it out, and "disable" would ignore the weights.
        self.bits_per_byte = MeanMetric(nan_strategy=math.nan).set_dtype(torch.float64)

    def forward(self, text: Tensor) -> Tensor:
        previous = pad(text[:, :-1].clamp(min=0), (1, 0), value=START)  # the clamp makes the padding a valid byte
        return self.net(previous)

    def training_step(self, batch: Tensor, batch_idx: int) -> Tensor:
        loss = cross_entropy(self(batch).flatten(0, 1), batch.flatten(), ignore_index=PADDING)
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def evaluation_step(self, batch: Tensor, stage: str) -> None:
        self.bits_per_byte.update(self.score(batch), weight=(batch != PADDING).sum(1))
        self.log(f"{stage}/bits_per_byte", self.bits_per_byte, prog_bar=True)

    def predict_step(self, batch: Tensor, batch_idx: int) -> dict[str, Tensor | list[str]]:
        texts = [bytes(row[row != PADDING].tolist()).decode(errors="replace") for row in batch.cpu()]
        return {"bits_per_byte": self.score(batch), "text": texts}

    def score(self, text: Tensor) -> Tensor:
        """Return each row's bits per byte."""
        nats = cross_entropy(self(text).flatten(0, 1), text.flatten(), ignore_index=PADDING, reduction="none")
        return nats.view_as(text).sum(1) / (text != PADDING).sum(1) / math.log(2)
