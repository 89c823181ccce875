"""Things that go wrong around a run, for its config to name. The environment says when."""

import os
import signal
import time
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
import torch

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


class Finding(pl.Callback):
    """Adds the warning in FINDING at the first training or test batch, as a rehearsal would."""

    def on_train_batch_start(self, trainer, *_):
        if os.environ.get("FINDING") and os.environ["FINDING"] not in trainer.strategy.findings:
            trainer.strategy.findings.append(os.environ["FINDING"])

    on_test_batch_start = on_train_batch_start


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
