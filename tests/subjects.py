"""A small model and data set that have everything a run can get wrong, and faults to inject into them."""

import ctypes
import os
import resource
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import Dataset
from torchmetrics import MaxMetric, MeanAbsoluteError, MeanSquaredError

import lockstep

# 23 training rows in batches of 7: the last has fewer rows than three devices.
TOY = (
    *("model._target_=subjects.Toy", "data._target_=subjects.Lines", "data.batch_size=7", "data.shards=3"),
    *("monitor.key=val/rmse", "monitor.mode=min", "trainer.precision=64-true", "trainer.max_epochs=3"),
    *("trainer.log_every_n_steps=1", "callbacks=[checkpoints]"),
)


def layout(name):
    return f"strategy={name[:-1]}", "trainer.accelerator=cpu", f"trainer.devices={name[-1]}"


def fault(place, step=None):
    """FAULT is "what place step worker", where the worker is a rank, or * for any."""
    what, where, when, who = os.environ.get("FAULT", "- - - -").split()
    worker = os.environ.get("LOCAL_RANK", "0")
    if where != place or when not in ("*", str(step)) or who not in ("*", worker):
        return
    if "FAULT_ONCE" in os.environ and Path(os.environ["FAULT_MARK"]).exists():
        return
    Path(os.environ.get("FAULT_MARK", os.devnull)).write_text(str(time.time()))
    if what == "raise":
        raise ZeroDivisionError("a bug in the user's model")
    if what == "exit":
        os._exit(0)
    while what == "loop":
        time.sleep(0.01)
    if what == "hold":  # C code that keeps the interpreter to itself
        ctypes.PyDLL(None).sleep(600)
    if what == "spin":  # and uses a whole core, as a wait for a GPU does
        lock, library = ctypes.c_int(), ctypes.PyDLL(None)
        library.pthread_spin_init(ctypes.byref(lock), 0)
        for _ in range(2):
            library.pthread_spin_lock(ctypes.byref(lock))
    if what == "stuck-gpu":
        from simulated_gpu.memory import hang

        values, index = torch.ones(3, device="cuda"), torch.ones((), dtype=torch.long, device="cuda")
        hang()
        values[index]
    if what.startswith("sleep"):
        time.sleep(float(what.removeprefix("sleep")))
    if what.startswith("compute"):
        end = time.monotonic() + float(what.removeprefix("compute"))
        while time.monotonic() < end:
            torch.ones(99, 99).sum()
    if what.startswith("grind"):  # computes without letting any other thread run
        sys.setswitchinterval(1000)
        end = time.monotonic() + float(what.removeprefix("grind"))
        while time.monotonic() < end:
            pass
        sys.setswitchinterval(0.005)
    if what.startswith("trickle"):  # a slow download
        with tempfile.TemporaryFile(buffering=0) as file:
            for _ in range(int(what.removeprefix("trickle")) * 5):
                file.write(bytes(8000))
                time.sleep(0.2)
    if what == "breakpoint":
        breakpoint()
    if what == "fill":
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (6000, 6000))
    if what.startswith("SIG"):
        os.kill(os.getpid(), getattr(signal, what))


class Snapshots(pl.Callback):
    """Copies the run folder into SNAPSHOTS as a kill would leave it: just before each save, and before the test."""

    def on_save_checkpoint(self, trainer, module, checkpoint):
        self.on_test_start(trainer, module)

    def on_test_start(self, trainer, module):
        if target := os.environ.get("SNAPSHOTS"):
            _ = trainer.checkpoint_callback.last_model_path  # which waits for the writes under way
            shutil.copytree(trainer.logger.save_dir, Path(target, f"{len(list(Path(target).glob('*'))):02}"))


class Points(Dataset):
    def __init__(self, size, seed, augment=False):
        self.x = torch.randn(size, 4, generator=torch.Generator().manual_seed(seed))
        self.y = self.x.sum(1).sin()
        self.augment = augment

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        fault("loader" if self.augment else "evaluation-loader")
        if self.augment:
            with open(os.environ.get("LOADED", os.devnull), "a") as log:
                print(index, file=log)
        return self.x[index] + (torch.rand(4) / 10 if self.augment else 0), self.y[index]


class Lines(lockstep.DataModule):
    def __init__(self, train: int = 23, val: int = 16, test: int = 9, **kwargs):
        super().__init__(**kwargs)
        self.sizes = {"train": int(os.environ.get("TRAIN_SIZE", train)), "val": val, "test": test}

    def prepare_data(self):
        fault("download")

    def load(self):
        return {name: Points(size, at, name == "train") for at, (name, size) in enumerate(self.sizes.items())}


class Toy(lockstep.Module):
    def __init__(self, width: int = 8, dropout: float = 0.2):
        super().__init__()
        self.net = nn.Sequential(
            *(nn.Linear(4, 2 * width), nn.Unflatten(1, (2, width, 1)), nn.BatchNorm2d(2), nn.Flatten()),
            *(nn.Tanh(), nn.Dropout(dropout), nn.Linear(2 * width, 1), nn.Flatten(0)),
        )
        self.mae, self.rmse, self.worst = MeanAbsoluteError(), MeanSquaredError(squared=False), MaxMetric()
        self.losses = []

    def training_step(self, batch, batch_idx):
        fault("train", self.global_step)
        prediction = self.net(batch[0])
        loss = (prediction - batch[1]).square().mean()
        self.mae.update(prediction, batch[1])
        self.losses.append(loss.detach())
        self.log("train/loss", loss, on_epoch=True)
        self.log("train/mae", self.mae, on_step=False, on_epoch=True)
        return loss

    def on_train_epoch_end(self):
        self.worst.update(torch.stack(self.losses).max())
        self.losses.clear()
        self.log("train/worst", self.worst.compute())

    def evaluation_step(self, batch, stage):
        if not self.trainer.sanity_checking:
            fault(stage, self.global_step)
        self.rmse.update(self.net(batch[0]), batch[1])
        self.log(f"{stage}/rmse", self.rmse)

    def predict_step(self, batch, batch_idx):
        return self.net(batch[0])
