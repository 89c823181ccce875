"""Wrote this folder from release 0.1.0 (commit b93d368). tests/test_released.py reads it.

    git worktree add ../released b93d368
    PYTHONPATH=../released/src python tests/data/released/write.py

Never write it with later code: its point is that it is old. Add a folder for each release instead.
"""

import json
import os
import random
import shutil
import signal
import sys
from itertools import count
from pathlib import Path

import pandas as pd
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from lockstep.run import cli, settings

SMALL = ["trainer.precision=64-true", "trainer.accelerator=cpu", "trainer.log_every_n_steps=1"]
DIGITS = ["data.batch_size=16", "trainer.limit_train_batches=3", "trainer.limit_test_batches=2"]
TABLE = ["experiment=regression", "model.hidden=4", "scheduler.patience=0", "optimizer.lr=0.1"]
# The options, the epochs, and the step after which SIGTERM comes. A finished run is continued for one more epoch.
RUNS = {
    "classifier": (["experiment=classifier", "model.hidden=1", *DIGITS, "trainer.limit_val_batches=2"], 2, None),
    "cars": (TABLE, 2, None),
    "table": (
        [
            *TABLE,
            "data=table",
            "data.path=houses.csv",
            "data.target=price",
            "data.missing=[-200]",
            "data.batch_size=16",
        ],
        4,
        5,
    ),
    "own": (
        [
            *("model._target_=own_model.Net", "data._target_=own_model.Waves", "data.batch_size=7", "strategy=dp"),
            *("trainer.devices=2", "monitor.key=val/rmse", "monitor.mode=min", "callbacks=[default,early_stopping]"),
        ],
        3,
        6,
    ),
}


def write_houses():
    """Made-up rows, with the kinds of cell that a later reader may understand differently."""
    chance, lines = random.Random(0), ["rooms;area;heating;sold;noise;town;price"]
    for row in range(60):
        rooms, area = chance.randint(1, 6), chance.choice([45, 60, 75, 90])
        noise = -200 if row % 9 == 0 else chance.uniform(30, 70)
        price = 20 * rooms + area + chance.uniform(0, 9)
        sold = f"{chance.choice([1, 15])} {chance.choice(['Jan', 'Mar', 'Oct'])} 2021"
        cells = [rooms, f"{area} sqm", f"{chance.uniform(1, 9):.2f}", sold, f"{noise:.1f}", chance.choice("ABC")]
        lines.append(";".join(map(str, [*cells, f"{price:.1f}"])).replace(".", ","))
    rows = [line.split(";") for line in lines[1:31]]
    lines.insert(31, f";;;;;Subtotal;{sum(float(row[-1].replace(',', '.')) for row in rows):.1f}".replace(".", ","))
    Path("houses.csv").write_text("\n".join(lines) + "\n")


def train(*arguments, stop_after=None):
    steps = count(1)
    with register_optimizer_step_post_hook(
        lambda *_: os.kill(os.getpid(), signal.SIGTERM) if next(steps) == stop_after else None
    ):
        assert cli.train(list(arguments)) == (143 if stop_after else 0)


def write_run(name, arguments, epochs, stop_after):
    arguments = [*arguments, *SMALL, f"output_dir={name}"]
    train(*arguments, f"trainer.max_epochs={epochs}", stop_after=stop_after)
    for picture in Path(name).glob("*.png"):
        picture.unlink()
    Path(name, ".lock").unlink()
    start = json.loads(Path(name, "run.json").read_text())[0]
    for diff in Path(name).glob("*.diff"):
        diff.unlink()
    start |= {"command": "", "directory": "", "git_commit": None, "git_diff": None, "git_untracked": []}
    start |= {"hardware": {}, "packages": {each: start["packages"][each] for each in ("torch", "pytorch-lightning")}}
    Path(name, "run.json").write_text(json.dumps([start], indent=2) + "\n")

    evaluating = [f"ckpt_path={name}/checkpoints/last.ckpt", "trainer.limit_val_batches=2", "trainer.accelerator=cpu"]
    evaluating += ["trainer.limit_test_batches=4"]
    assert cli.evaluate([*evaluating, "output_dir=scratch/eval"]) == 0
    resuming = [*arguments, f"trainer.max_epochs={epochs + (not stop_after)}", "resume=true"]
    shutil.copytree(name, "scratch/kept")
    train(*resuming)
    weights = torch.load(f"{name}/checkpoints/last.ckpt")["state_dict"]
    expected = {
        "evaluating": evaluating,
        "evaluated": json.loads(Path("scratch/eval/metrics.json").read_text()),
        "predictions": pd.read_csv("scratch/eval/predictions.csv").prediction.tolist(),
        "resuming": resuming,
        "resumed": json.loads(Path(name, "metrics.json").read_text()),
        "history": Path(name, "metrics.csv").read_text(),
        "weights": weights,
    }
    shutil.rmtree(name)
    shutil.move("scratch/kept", name)
    shutil.rmtree("scratch")
    torch.save(expected, f"{name}.expected.pt")


if __name__ == "__main__":
    os.chdir(Path(__file__).parent)
    sys.argv = ["train.py"]
    settings.make_paths_absolute = lambda data: None  # so that the files do not say where they were written
    write_houses()
    for name, run in RUNS.items():
        shutil.rmtree(name, ignore_errors=True)
        write_run(name, *run)
