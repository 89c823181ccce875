"""Things that go wrong around a run, for its config to name. The environment says when."""

import os
import signal
import time
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
import torch
from subjects import Lines, Toy, fault
from torch.utils.data import Dataset, IterableDataset

import lockstep


class Signal(pl.Callback):
    """SIGNAL is "hook whom". Rank 0 sends SIGTERM there, to the "job" or only its own "rank", and is slow to go on."""

    def __init__(self):
        if "SIGNAL" in os.environ:
            hook, self.whom = os.environ["SIGNAL"].split()
            setattr(self, hook, self.send)

    def send(self, trainer, module):
        if trainer.is_global_zero:
            time.sleep(0.3)  # the other ranks get ahead
            os.kill(os.getppid() if self.whom == "job" else os.getpid(), signal.SIGTERM)
            time.sleep(0.3)


class Sampling(pl.Callback):
    """A place for FAULT between two epochs."""

    def on_train_epoch_end(self, trainer, module):
        fault("callback", trainer.current_epoch)


class Counted(Dataset):
    """Places for FAULT in a loader: at the trainer's step or, for a worker, at the number of rows that it has read."""

    def __init__(self, rows, place, data):
        self.rows, self.place, self.data, self.read = rows, place, data, 0

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.read += 1
        fault(f"{self.place}-read", self.read)
        if not self.data.trainer.sanity_checking:
            fault(self.place, self.data.trainer.global_step)
        return self.rows[index]


class Streamed(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return (self.rows[index] for index in range(len(self.rows)))


class Hanging(Lines):
    def __init__(self, stream: bool = False, **kwargs):
        super().__init__(**kwargs)
        self.stream = stream

    def load(self):
        splits = {name: Counted(rows, f"{name}-rows", self) for name, rows in super().load().items()}
        return splits | ({"train": Streamed(splits["train"])} if self.stream else {})


class Piped(Lines):
    def __init__(self, path, **kwargs):
        super().__init__(**kwargs)
        self.path = path

    def load(self):
        Path(self.path).read_bytes()


class Server(pl.loggers.Logger):
    """A logger whose server is down from step `down_from` on. It notes each step, and the last checkpoint's."""

    name, version = "server", 0

    def __init__(self, folder, down_from=10**9):
        super().__init__()
        self.folder, self.down_from = Path(folder), down_from

    def log_hyperparams(self, params): ...

    @pl.utilities.rank_zero_only
    def log_metrics(self, metrics, step):
        last = self.folder / "checkpoints" / "last.ckpt"
        with (self.folder / "calls").open("a") as calls:
            print(step, torch.load(last)["global_step"] if last.exists() else 0, file=calls)
        if step >= self.down_from:
            raise ConnectionError("the server is down")


class Huge(lockstep.DataModule):
    """Asks a library for more memory than any machine can address."""

    def __init__(self, path, library, **kwargs):
        super().__init__(**kwargs)
        self.empty = {"numpy": np.empty, "torch": torch.empty}[library]

    def load(self):
        self.empty(2**58)


class Named(Lines):
    """Training sample 5 has a target below -2."""

    def load(self):
        splits = super().load()
        splits["train"].y[5] = -3
        return splits

    def identifiers(self, split):
        return {"file": [f"picture-{at}.png" for at in range(len(self.splits[split]))]}


class Logarithm(Toy):
    """From the second epoch on, a target below -2 makes NaN, two lines before the loss."""

    def training_step(self, batch, batch_idx):
        masked = self.net(batch[0]).masked_fill(batch[1] > 0.9, -torch.inf)  # harmless
        target = (batch[1] + (2 if self.current_epoch else 4)).log()
        error = masked.exp() - target
        return error.square().mean()

    def on_train_epoch_end(self):
        pass
