"""How long training pauses for a checkpoint, beside a plain `torch.save` of the same state.

python benchmarks/checkpoints.py [--megabytes 1024] [--rounds 7] [--folder DIR]
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch import nn

import lockstep


class Heavy(pl.LightningModule):
    """A state in pieces of 4 MB, and a step that takes no time."""

    def __init__(self, megabytes):
        super().__init__()
        self.layer = nn.Linear(1, 1)
        for number in range(megabytes // 4):
            self.register_buffer(f"piece{number}", torch.randn(2**20))

    def training_step(self, batch):
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Timed(lockstep.callbacks.Checkpoints):
    """Times the save of last.ckpt, and then `torch.save`, so that both meet the same load on the machine."""

    def __init__(self, folder):
        super().__init__(folder, None)
        self.best_score, self.rounds = 0.0, []  # with a score, best.ckpt is not written too

    def save_last(self, trainer):
        start = time.perf_counter()
        super().save_last(trainer)
        paused = time.perf_counter()
        plain = Path(self.last_model_path).with_name("plain.pt")  # which waits for the write
        written = time.perf_counter()
        torch.save(trainer.lightning_module.state_dict(), plain)
        self.rounds.append((paused - start, written - start, time.perf_counter() - written))
        plain.unlink()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--folder", help="on the disk to measure; the default is the system's temporary folder")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        timed = Timed(folder)
        quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
        trainer = pl.Trainer(
            strategy=lockstep.DPStrategy(), devices=1, max_epochs=options.rounds + 1, callbacks=timed, **quiet
        )
        trainer.fit(Heavy(options.megabytes), torch.utils.data.DataLoader(torch.ones(1, 1)))
    columns = list(zip(*timed.rounds[1:], strict=True))  # a run waits for its first checkpoint
    for name, seconds in zip(("training pauses", "until it is on the disk", "torch.save"), columns, strict=True):
        print(f"{name:24}{statistics.median(seconds):6.2f} s  ({min(seconds):.2f} to {max(seconds):.2f})")
    print(f"pause / torch.save      {statistics.median(columns[0]) / statistics.median(columns[2]):6.2f}")


if __name__ == "__main__":
    main()
