"""A training step on one device, against a bare loop and stock Lightning. It is meant for a GPU.

python benchmarks/steps.py [denoiser resnet50 gpt2] [--repeats 3]
"""

import argparse
from functools import partial
from statistics import median

import pytorch_lightning as pl
import torch
import torchvision
from sides import QUIET, without_lightning
from timing import in_turns, mark, run, step_clock, typical
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils.data import DataLoader

import lockstep
from lockstep.tables import table
from lockstep_examples.models.denoiser import Denoiser

STEPS = 30
TARGETS = {"denoiser": 1.3, "resnet50": 1.03, "gpt2": 1.03}


class Work(pl.LightningModule):
    """The two large models run in bf16."""

    def __init__(self, name):
        super().__init__()
        torch.manual_seed(0)
        self.name, self.half_precision = name, name != "denoiser"
        if name == "gpt2":
            import transformers

            self.net, self.rows = (
                transformers.GPT2LMHeadModel(transformers.GPT2Config()),
                torch.randint(50000, (8, 1024)),
            )
        elif name == "resnet50":
            self.net = torchvision.models.resnet50().to(memory_format=torch.channels_last)
            self.rows = torch.rand(128, 3, 224, 224)
        else:
            self.net, self.rows = Denoiser().net, torch.rand(128, 1, 28, 28)

    def loss(self, x):
        if self.name == "gpt2":
            return self.net(x, labels=x).loss
        y = self.net(x)
        return mse_loss(y, x) if self.name == "denoiser" else cross_entropy(y, y.new_zeros(len(y), dtype=torch.long))

    def training_step(self, batch, batch_idx):
        self.log("loss", loss := self.loss(batch[0]))
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-4, fused=True)


def bare(spec, name):
    without_lightning()
    work = Work(name).to(device := spec.devices[0])
    optimizer, rows = work.configure_optimizers(), work.rows.to(device)
    for _ in range(STEPS):
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=work.half_precision):
            loss = work.loss(rows)
        loss.backward()
        mark()
        optimizer.step()
    return {"seconds": typical()}


def lightning(spec, name, shards):
    work, device = Work(name), spec.devices[0]
    rows = work.rows.to(device)
    loader = (
        DataLoader(lockstep.TensorRows(rows), batch_sampler=[list(range(len(rows)))] * STEPS)
        if shards
        else DataLoader([[rows]] * STEPS, batch_size=None)
    )
    options = {"precision": "bf16-mixed" if work.half_precision else 32, "max_epochs": 1, "callbacks": [step_clock()]}
    strategy = lockstep.DPStrategy(shards) if shards else "auto"
    pl.Trainer(strategy=strategy, accelerator=device.type, devices=1, **options, **QUIET).fit(work, loader)
    return {"seconds": typical()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(TARGETS))
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    rows = [["", "bare loop, ms", "stock", "Lockstep", "target", "4 pinned shards"]]
    for name in given.names:
        sides = [partial(run, bare, name), *(partial(run, lightning, name, shards) for shards in (None, 1, 4))]
        repeats = [[side["seconds"] for side in in_turns(sides)] for _ in range(given.repeats)]
        stock, ours, pinned = (f"{median(each[at] / each[0] for each in repeats):.2f}×" for at in (1, 2, 3))
        rows.append(
            [name, f"{1000 * median(each[0] for each in repeats):.2f}", stock, ours, f"{TARGETS[name]}×", pinned]
        )
    print(table(rows))


if __name__ == "__main__":
    main()
