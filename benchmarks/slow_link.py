"""A ddp step against stock ddp's, on two CPU ranks whose link is as slow as a real network's.

    python benchmarks/slow_link.py [--rates 1gbit 4gbit] [--repeats 3]

Each rate gets a network namespace of its own, with a throttled loopback. That takes Linux, `unshare`, and iproute2's
`ip` and `tc`; the machine's own interfaces are not touched.
"""

import argparse
import subprocess
import sys
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median

import pytorch_lightning as pl
import torch
from timing import in_turns, run, step_clock, typical
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import lockstep

WIDTH, DEPTH, ROWS_PER_RANK, STEPS = 1024, 16, 512, 8
QUIET = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
THROTTLED = 'ip link set lo up && tc qdisc add dev lo root tbf rate "$0" burst 1mb latency 200ms && exec "$@"'


class Perceptron(pl.LightningModule):
    """17 million parameters, so 67 MB of gradients a step."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(DEPTH))

    def forward(self, rows):
        for layer in self.layers:
            rows = nn.functional.gelu(layer(rows))
        return rows.square().mean()

    def training_step(self, batch, batch_idx):
        return self(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1.0, fused=True)


def side(spec, stock, accumulate):
    torch.manual_seed(0)
    model, data = Perceptron(), TensorDataset(torch.rand(STEPS * accumulate * spec.size * ROWS_PER_RANK, WIDTH))
    if stock:  # with the settings that make it fastest here
        strategy = pl.strategies.DDPStrategy(bucket_cap_mb=4, gradient_as_bucket_view=True)
        loader = DataLoader(data, ROWS_PER_RANK, sampler=DistributedSampler(data, spec.size, spec.rank, shuffle=False))
    else:
        strategy, loader = lockstep.DDPStrategy(), DataLoader(data, spec.size * ROWS_PER_RANK)
    options = {"accelerator": "cpu", "devices": spec.size, "max_epochs": 1, "callbacks": [step_clock()], **QUIET}
    pl.Trainer(strategy=strategy, accumulate_grad_batches=accumulate, **options).fit(model, loader)
    with torch.no_grad():
        return {"seconds": typical(), "loss": model(data[:64][0]).item()}


def compare(rate, repeats, accumulate):
    place = {"strategy": "ddp", "devices": 2, "threads": 1, "gpu": False}
    sides = [partial(run, side, stock, accumulate, **place) for stock in (False, True)]
    pairs = [in_turns(sides) for _ in range(repeats)]
    for ours, stock in pairs:
        if abs(ours["loss"] - stock["loss"]) > 1e-4 * stock["loss"]:
            raise SystemExit(f"The sides ended with different losses: {ours['loss']} and {stock['loss']}.")
    ratios = [ours["seconds"] / stock["seconds"] for ours, stock in pairs]
    ours, stock = (median(result["seconds"] for result in results) for results in zip(*pairs, strict=True))
    print(
        f"ddp step of {accumulate} batches at {rate}: {ours:.3f} s against stock ddp's {stock:.3f} s, "
        f"{median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rates", nargs="+", default=["1gbit", "4gbit"], help="in tc's units")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    for rate, accumulate in product(options.rates, (1, 2)):
        call = f"import slow_link; slow_link.compare({rate!r}, {options.repeats}, {accumulate})"
        inside = [sys.executable, "-c", call]
        command = ["unshare", "--map-root-user", "--net", "sh", "-c", THROTTLED, rate, *inside]
        if status := subprocess.run(command, cwd=Path(__file__).parent).returncode:
            raise SystemExit(status)


if __name__ == "__main__":
    main()
