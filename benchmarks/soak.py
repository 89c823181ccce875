"""Kills a run again and again, resumes it under changing layouts, and compares it with an unbroken one, bit for bit."""

import argparse
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
import torch

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from harness import assert_same, checkpoint, train, until

LAYOUTS = [("single", 1), ("dp", 2), ("dp", 3), ("ddp", 2), ("ddp", 3)]
OPTIONS = (
    *("experiment=classifier", "data.shards=3", "trainer.deterministic=true", "trainer.accumulate_grad_batches=2"),
    *("trainer.accelerator=cpu", "trainer.log_every_n_steps=1", "callbacks.checkpoints.every_seconds=0.05"),
    "resume=true",
)


def saving(folder):
    return any((folder / "checkpoints").glob(".*.partial"))


def strike(job, folder, chance):
    """Waits until the run has moved on, then ends it one way or another. Returns how."""
    last = folder / "checkpoints" / "last.ckpt"
    before = last.exists() and last.stat().st_mtime_ns
    until(lambda: last.exists() and last.stat().st_mtime_ns != before)
    time.sleep(chance.uniform(0, 0.2))
    how = chance.choice(["SIGKILL all, saving", "SIGKILL all", "SIGKILL parent", "SIGKILL worker", "SIGTERM", "SIGINT"])
    deadline = time.monotonic() + 5
    while "saving" in how and not saving(folder) and time.monotonic() < deadline:
        pass
    target = chance.choice(psutil.Process(job.pid).children()).pid if "worker" in how else job.pid
    (os.killpg if "all" in how or how == "SIGINT" else os.kill)(target, getattr(signal, how.split()[0]))
    return how


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    chance, tally, torn = random.Random(given.seed), Counter(), 0
    options = (*OPTIONS, f"trainer.max_epochs={2 * given.kills}")
    with tempfile.TemporaryDirectory() as scratch:
        whole, broken = Path(scratch, "whole"), Path(scratch, "broken")
        train(*options, f"output_dir={whole}").succeeds()
        for kill in range(1, given.kills + 1):
            strategy, count = chance.choice(LAYOUTS)
            job = train(*options, f"strategy={strategy}", f"trainer.devices={count}", f"output_dir={broken}")
            how = strike(job, broken, chance)
            assert job.wait(30).leaves_nothing(30).status != 0, job.output
            for path in (broken / "checkpoints").glob("*.ckpt"):
                torch.load(path, weights_only=True)
            tally[how], torn = tally[how] + 1, torn + saving(broken)
            print(
                f"{kill:2}  {strategy} on {count}, {how}: resumes at step {checkpoint(broken)['global_step']}",
                flush=True,
            )
            for partial in (broken / "checkpoints").glob(".*.partial"):
                partial.unlink()  # so that each is counted once
        train(*options, f"output_dir={broken}").succeeds()
        for name in ("last", "best"):
            assert_same(checkpoint(broken, name)["state_dict"], checkpoint(whole, name)["state_dict"], 0)
        for name in ("metrics.csv", "metrics.json"):
            assert (broken / name).read_text() == (whole / name).read_text(), f"{name} differs"
    print(f"{given.kills} kills ({dict(tally)}), {torn} of them in the middle of a save.")
    print("No hang and no unreadable checkpoint. Weights and history equal the unbroken run's, bit for bit.")


if __name__ == "__main__":
    main()
