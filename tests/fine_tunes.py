"""Models that leave a pretrained base out of their checkpoints, and models that are hard to build without weights."""

import copy
import os
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

import lockstep

WIDTH = 6
COMMAND = (
    *("~model", "data._target_=fine_tunes.Points", "data.batch_size=7", "trainer.precision=64-true"),
    *("monitor.key=val/loss", "monitor.mode=min", "callbacks=[checkpoints]", "optimizer.lr=0.05", "scheduler=none"),
)


def make_base():
    return nn.Sequential(nn.Linear(WIDTH, 64), nn.BatchNorm1d(64), nn.Tanh(), nn.Linear(64, WIDTH))


def save_base(path, seed=5):
    torch.manual_seed(seed)
    torch.save(make_base().state_dict(), path)


class Points(lockstep.DataModule):
    def load(self):
        x = torch.randn(41, WIDTH, generator=torch.Generator().manual_seed(1))
        parts = {"train": x[:23], "val": x[23:32], "test": x[32:]}
        return {name: TensorDataset(rows, rows.flip(1)) for name, rows in parts.items()}


class Regressor(lockstep.Module):
    def training_step(self, batch, batch_idx):
        return nn.functional.mse_loss(self(batch[0]), batch[1])

    def evaluation_step(self, batch, stage):
        self.log(f"{stage}/loss", nn.functional.mse_loss(self(batch[0]), batch[1]))


class Whole(Regressor):
    """Its base's weights are frozen, but training moves BatchNorm's statistics."""

    def __init__(self, weights: str = "base.pt"):
        super().__init__()
        self.weights = weights
        self.base = make_base().requires_grad_(False)
        self.adapter = nn.Linear(WIDTH, WIDTH)

    def load_pretrained(self):
        self.base.load_state_dict(torch.load(self.weights))
        nn.init.normal_(self.base[3].bias)  # as transformers draws what a file lacks

    def forward(self, x):
        return self.base(x) + self.adapter(x)


def without_base(state):
    return {key: value for key, value in state.items() if not key.startswith("base.")}


class ByHook(Whole):
    def __init__(self, weights: str = "base.pt"):
        super().__init__(weights)
        self.strict_loading = False

    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = without_base(checkpoint["state_dict"])


class ByStateDict(Whole):
    def __init__(self, weights: str = "base.pt"):
        super().__init__(weights)
        self.strict_loading = False

    def state_dict(self):
        return without_base(super().state_dict())


class FilledIn(Whole):
    """It loads strictly, and takes what the checkpoint lacks from itself."""

    def on_save_checkpoint(self, checkpoint):
        for name, _ in self.base.named_parameters("base"):
            del checkpoint["state_dict"][name]

    def on_load_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = self.state_dict() | checkpoint["state_dict"]


def note(what):
    with Path(f"rank{os.environ['LOCAL_RANK']}.txt").open("a") as lines:
        print(what, file=lines)


class Built(Regressor):
    """`kind` names one more thing that its constructor or its hooks do. Each rank notes what it holds."""

    def __init__(self, kind: str = ""):
        super().__init__()
        self.kind, self.scale, self.order = kind, 1.0, list(range(WIDTH))
        self.layers = nn.ModuleList(copy.deepcopy(layer) for layer in [nn.Linear(WIDTH, WIDTH)] * 2)
        self.rnn = nn.GRU(WIDTH, WIDTH)
        self.gain = self.same_gain = nn.Parameter(torch.randn(WIDTH))
        self.register_buffer("shift", torch.randn(WIDTH), persistent=False)
        self.register_buffer("sums", self.layers[0].weight.detach().sum(1))
        self.frozen = nn.Parameter(torch.randn(WIDTH, WIDTH).bfloat16(), requires_grad=False)
        self.teachers = []
        if kind == "reads":
            self.scale = self.layers[0].weight.std().item()
        if kind == "draws":
            self.order = torch.randperm(WIDTH).tolist()
        if kind == "hides":
            self.teachers.append(nn.Linear(WIDTH, WIDTH))
        note(f"built with values: {not self.gain.is_meta}")

    def setup(self, stage):
        if self.kind == "hooks":
            self.scale = self.layers[1].weight.std().item()
        note(f"{stage.value} holds {sum(type(each) is nn.Parameter for each in self.parameters())}")

    def on_fit_end(self):
        if self.kind == "hooks" and self.global_rank == int(os.environ["LAST_RANK"]):
            torch.save(self.state_dict(), "at_the_end.pt")

    def forward(self, x):
        x = self.layers[1](self.layers[0](x * self.gain + self.shift)).tanh() * self.same_gain * self.scale
        x = x[:, self.order] + self.rnn(x[None])[0][0] + x @ self.frozen.to(x.dtype) + self.sums
        return x + sum(teacher.weight.detach().sum() for teacher in self.teachers)
