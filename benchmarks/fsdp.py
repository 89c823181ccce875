"""fsdp's host memory against ddp's, and its time against a bare FSDP2 loop's. Times use GPUs if there are enough.

    python benchmarks/fsdp.py [--ranks 4] [--width 2048] [--depth 12] [--only memory]

Memory is each CPU rank's peak beyond its imports, over a train.py that trains, saves and tests, and a second one that
resumes it. The defaults make 201 million parameters, for which ddp needs about 20 GB, and the disk 10 GB.
"""

import argparse
import atexit
import json
import os
import resource
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import psutil
import pytorch_lightning as pl
import torch
from timing import GPUS, in_turns, mark, run, step_clock, typical
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, TensorDataset

import lockstep
from lockstep.distributed.fsdp.host_memory import keep_out_of_the_heap

MOST_OF_DDP = {"the first rank": 0.75, "the other ranks": 0.4}
QUIET = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, rows):
        return rows + self.down(nn.functional.gelu(self.up(self.norm(rows))))


class Stack(pl.LightningModule):
    def __init__(self, width, depth):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))

    def forward(self, rows):
        return self.blocks(rows).square().mean()

    def training_step(self, batch, batch_idx):
        loss = self(batch[0])
        self.log("train/loss", loss)
        return loss

    def on_train_batch_end(self, outputs, *_):
        self.last_loss = outputs["loss"]

    def test_step(self, batch, batch_idx):
        self.log("test/loss", self(batch[0]))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-4, fused=True)


class Rows(lockstep.DataModule):
    """The first of this file's objects that train.py makes. From then on it watches the rank's memory."""

    def __init__(self, width, reports, **kwargs):
        super().__init__(**kwargs)
        self.width = width
        atexit.register(report_peak, Path(reports, os.environ["LOCAL_RANK"]), psutil.Process().memory_info().rss)

    def load(self):
        rows = torch.randn(3 * self.batch_size, self.width, generator=torch.Generator().manual_seed(1))
        return {"train": TensorDataset(rows[self.batch_size :]), "test": TensorDataset(rows[: self.batch_size])}


def report_peak(file, before):
    with file.open("a") as lines:
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before, file=lines)


def peaks_under(strategy, options):
    """In MB, for the first rank and the largest of the others. Also the test's result."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, Path(__file__).parents[1] / "train.py", f"output_dir={folder}/run", "resume=true"]
        command += [f"strategy={strategy}", "trainer.accelerator=cpu", f"trainer.devices={options.ranks}"]
        command += ["~model", "+model._target_=fsdp.Stack", f"+model.width={options.width}"]
        command += [f"+model.depth={options.depth}", "data._target_=fsdp.Rows", f"+data.width={options.width}"]
        command += [f"+data.reports={folder}", f"data.batch_size={options.ranks * options.rows}"]
        command += ["callbacks=[checkpoints]", "monitor.key=train/loss", "monitor.mode=min"]
        for epochs in (1, 2):
            environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent)}
            job = subprocess.run([*command, f"trainer.max_epochs={epochs}"], env=environment, capture_output=True)
            if job.returncode:
                raise SystemExit(job.stderr.decode())
        first, *others = (max(map(int, Path(folder, str(rank)).read_text().split())) for rank in range(options.ranks))
        loss = json.loads(Path(folder, "run", "metrics.json").read_text())["test/loss"]
    return {"the first rank": first / 1e6, "the other ranks": max(others) / 1e6, "loss": loss}


def data(spec, options):
    count = options.steps * spec.size * options.rows
    return torch.randn(count, options.width, generator=torch.Generator().manual_seed(1))


def trainer_side(spec, options, strategy):
    device, rows = spec.own_devices[0], data(spec, options)
    model, placement = Stack(options.width, options.depth), {"accelerator": device.type, "devices": spec.size}
    trainer = pl.Trainer(strategy=strategy(), max_epochs=1, callbacks=[step_clock()], **placement, **QUIET)
    trainer.fit(model, DataLoader(TensorDataset(rows), spec.size * options.rows))
    return {"seconds": typical(), "loss": float(model.last_loss)}


def bare_side(spec, options):
    device, model = spec.own_devices[0], Stack(options.width, options.depth)
    keep_out_of_the_heap(model, device)  # as fsdp does; else this side's heap grows to several models
    mesh = init_device_mesh(device.type, (spec.size,))
    for part in (*model.blocks, model):
        fully_shard(part, mesh=mesh)
    optimizer = model.configure_optimizers()
    for batch in data(spec, options).split(spec.size * options.rows):
        optimizer.zero_grad()
        loss = model(batch.chunk(spec.size)[spec.rank].to(device))
        loss.backward()
        mark()
        optimizer.step()
    torch.distributed.all_reduce(loss := loss.detach() / spec.size)
    return {"seconds": typical(), "loss": float(loss)}


def check_same_loss(*sides):
    losses = [side["loss"] for side in sides]
    if max(losses) / min(losses) - 1 > 1e-3:
        raise SystemExit(f"The sides ended with different losses: {losses}.")


def compare_time(options):
    side = partial(run, strategy="ddp", devices=options.ranks, threads=1, gpu=options.ranks <= GPUS)
    ours, bare = in_turns(
        [partial(side, trainer_side, options, lockstep.FSDPStrategy), partial(side, bare_side, options)]
    )
    check_same_loss(ours, bare)
    ratio = ours["seconds"] / bare["seconds"]
    print(f"fsdp step: {ours['seconds']:.3f} s against a bare FSDP2 loop's {bare['seconds']:.3f} s, {ratio:.2f}×")


def compare_memory(options):
    """Returns whether fsdp is within its targets."""
    ours = peaks_under("fsdp", options)
    ddp = peaks_under("ddp", options)
    check_same_loss(ours, ddp)
    for ranks, most in MOST_OF_DDP.items():
        ratio = ours[ranks] / ddp[ranks]
        print(
            f"Peak of {ranks}: {ours[ranks]:,.0f} MB against ddp's {ddp[ranks]:,.0f} MB, {ratio:.2f}× (target {most})"
        )
    return all(ours[ranks] < most * ddp[ranks] for ranks, most in MOST_OF_DDP.items())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {"ranks": 4, "width": 2048, "depth": 12, "rows": 32, "steps": 10}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="of a rank's shard" if name == "rows" else "")
    parser.add_argument("--only", choices=["time", "memory"])
    options = parser.parse_args()
    if options.only != "memory":
        compare_time(options)
    if options.only != "time" and not compare_memory(options):
        raise SystemExit("fsdp misses a target.")


if __name__ == "__main__":
    main()
