"""fsdp's memory against ddp's, and its time against a bare FSDP2 loop's. Uses GPUs if there are enough.

    python benchmarks/fsdp.py [--ranks 4] [--width 2048] [--depth 12]

The defaults make 201 million parameters. On CPUs, allow 24 GB for them.
"""

import argparse
import resource
from functools import partial

import psutil
import pytorch_lightning as pl
import torch
from timing import GPUS, in_turns, mark, run, step_clock, typical
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, TensorDataset

import lockstep
from lockstep.distributed.fsdp.model import give_back_freed_memory

QUIET = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, rows):
        return rows + self.down(nn.functional.gelu(self.up(self.norm(rows))))


class Stack(pl.LightningModule):
    def __init__(self, options):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.Sequential(*(Block(options.width) for _ in range(options.depth)))

    def forward(self, rows):
        return self.blocks(rows).square().mean()

    def training_step(self, batch, batch_idx):
        return self(batch[0])

    def on_train_batch_end(self, outputs, *_):
        self.last_loss = outputs["loss"]

    def on_train_end(self):
        self.peak = peak_memory(self.device)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-4, fused=True)


def peak_memory(device):
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def data(spec, options):
    count = options.steps * spec.size * options.rows
    return torch.randn(count, options.width, generator=torch.Generator().manual_seed(1))


def trainer_side(spec, options, strategy):
    device, rows = spec.own_devices[0], data(spec, options)
    before = psutil.Process().memory_info().rss if device.type == "cpu" else 0
    model, placement = Stack(options), {"accelerator": device.type, "devices": spec.size}
    trainer = pl.Trainer(strategy=strategy(), max_epochs=1, callbacks=[step_clock()], **placement, **QUIET)
    trainer.fit(model, DataLoader(TensorDataset(rows), spec.size * options.rows))
    return {"seconds": typical(), "loss": float(model.last_loss), "peak": model.peak - before}


def bare_side(spec, options):
    device, model = spec.own_devices[0], Stack(options)
    give_back_freed_memory(model, device)  # as fsdp does; else this side's heap grows to several models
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


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {"ranks": 4, "width": 2048, "depth": 12, "rows": 32, "steps": 10}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="of a rank's shard" if name == "rows" else "")
    options = parser.parse_args()
    side = partial(run, strategy="ddp", devices=options.ranks, threads=1, gpu=options.ranks <= GPUS)
    ours, bare = in_turns(
        [partial(side, trainer_side, options, lockstep.FSDPStrategy), partial(side, bare_side, options)]
    )
    ddp = side(trainer_side, options, lockstep.DDPStrategy)
    if max(abs(each["loss"] / ddp["loss"] - 1) for each in (ours, bare)) > 1e-3:
        raise SystemExit(f"The sides ended with different losses: {ours['loss']}, {bare['loss']} and {ddp['loss']}.")
    seconds, peaks = (ours["seconds"], bare["seconds"]), (ours["peak"] / 1e6, ddp["peak"] / 1e6)
    print(
        f"fsdp step: {seconds[0]:.3f} s against a bare FSDP2 loop's {seconds[1]:.3f} s, {seconds[0] / seconds[1]:.2f}×"
    )
    print(f"Rank 0's peak memory: {peaks[0]:.0f} MB against ddp's {peaks[1]:.0f} MB, {peaks[0] / peaks[1]:.2f}×")


if __name__ == "__main__":
    main()
