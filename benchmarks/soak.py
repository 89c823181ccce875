"""Kills runs again and again, resumes them under changing layouts, and compares them with unbroken ones."""

import argparse
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pandas as pd
import psutil

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from harness import assert_same, checkpoint, history, metrics, train, until

from lockstep.run_folder import checkpoint_format

LAYOUTS = [("single", 1), ("dp", 2), ("dp", 3), ("ddp", 2), ("ddp", 3)]
CLASSIFIER = ("experiment=classifier", "trainer.accumulate_grad_batches=2", "trainer.max_epochs=8")
SHORT_EVALUATION = ("trainer.limit_val_batches=2", "trainer.limit_test_batches=2")
# Each subject's options, and the layouts that it may resume under.
SUBJECTS = {
    "classifier": (CLASSIFIER, LAYOUTS),
    "gan": (("experiment=gan", "trainer.max_epochs=4", "trainer.limit_train_batches=8", *SHORT_EVALUATION), LAYOUTS),
    "stream": (
        ("experiment=language_model", "trainer.max_steps=30", "trainer.val_check_interval=8", *SHORT_EVALUATION),
        LAYOUTS,
    ),
    "fsdp": (CLASSIFIER, [("fsdp", 2)]),  # its bits depend on the layout
}
COMMON = (
    *("trainer.deterministic=true", "trainer.accelerator=cpu", "trainer.log_every_n_steps=1"),
    *("callbacks.checkpoints.every_seconds=0.05", "resume=true"),
)
# "job" is every process, as SLURM signals them, and "group" is those that a terminal's Ctrl-C reaches.
BLOWS = [
    *("SIGKILL job, saving", "SIGKILL job", "SIGKILL parent", "SIGKILL worker", "SIGKILL job, last.ckpt cut short"),
    *("SIGTERM parent", "SIGTERM job", "SIGUSR1 job", "SIGINT group"),
]


def saving(folder):
    return any((folder / "checkpoints").glob(".*.partial"))


def start(subject, layout, folder, *options):
    placed = (f"strategy={layout[0]}", f"trainer.devices={layout[1]}", f"output_dir={folder}")
    placed += ("data.shards=3",) if len(SUBJECTS[subject][1]) > 1 else ()
    return train(*SUBJECTS[subject][0], *COMMON, *placed, *options, WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")


def strike(job, folder, blow, chance):
    """Waits until the run has moved on, then sends the signal, unless the run is over by then."""
    previous = folder / "checkpoints" / "previous.ckpt"  # last.ckpt also changes when it is mended

    def written():
        return previous.exists() and previous.stat().st_mtime_ns

    before = written()
    until(lambda: written() != before or not job.is_running())
    time.sleep(chance.uniform(0, 0.2))
    deadline = time.monotonic() + 5
    while "saving" in blow and not saving(folder) and time.monotonic() < deadline:
        pass
    name, target = blow.partition(",")[0].split()
    number = getattr(signal, name)
    with suppress(psutil.NoSuchProcess, ProcessLookupError, IndexError):
        if target == "job":
            job.signal_all(number)
        elif target == "group":
            os.killpg(job.pid, number)
        else:
            os.kill(chance.choice(psutil.Process(job.pid).children()).pid if target == "worker" else job.pid, number)


def check_stop(job, folder, blow):
    """Only SIGKILL may lose a step, and nothing may leave a checkpoint that does not load."""
    for path in (folder / "checkpoints").glob("*.ckpt"):
        checkpoint_format.read(path)
    if not blow.startswith("SIGKILL"):
        assert job.status == 128 + getattr(signal, blow.split()[0]), job.output
        assert "Traceback" not in job.output, job.output
        if "To resume" in job.output:
            rows = len((folder / "metrics.csv").read_text().splitlines()) - 1
            assert rows == checkpoint(folder)["lockstep"]["history_rows"], job.output


def compare(broken, whole):
    for name in ("last", "best"):
        assert_same(checkpoint(broken, name)["state_dict"], checkpoint(whole, name)["state_dict"], 0)
    pd.testing.assert_frame_equal(history(broken), history(whole), check_exact=True)
    assert metrics(broken) == metrics(whole)


def soak(subject, kills, chance, scratch):
    """A run that finishes before the kills are used up is compared, and another begins."""
    whole, broken, layouts, tally = scratch / "whole", scratch / "broken", SUBJECTS[subject][1], Counter()
    start(subject, layouts[0], whole).succeeds()
    while tally["kills"] < kills:
        layout, blow = chance.choice(layouts), chance.choice(BLOWS)
        extras = f"logger={chance.choice(['csv', 'tensorboard', 'wandb'])}", f"data.num_workers={chance.choice([0, 1])}"
        job = start(subject, layout, broken, *extras)
        strike(job, broken, blow, chance)
        job.wait(60).leaves_nothing(30)
        if (broken / "metrics.json").exists():
            compare(broken, whole)
            shutil.rmtree(broken)
            tally["runs compared"] += 1
            continue
        check_stop(job, broken, blow)
        tally.update({"kills": 1, "in the middle of a save": saving(broken)})
        step = checkpoint(broken)["global_step"]
        print(
            f"{subject} {tally['kills']:3}  {layout[0]} on {layout[1]}, {' '.join(extras)}, {blow}: step {step}",
            flush=True,
        )
        for partial in (broken / "checkpoints").glob(".*.partial"):
            partial.unlink()  # so that each is counted once
        if "cut short" in blow:
            os.truncate(broken / "checkpoints" / "last.ckpt", 1000)
    start(subject, layouts[0], broken).succeeds()
    compare(broken, whole)
    return tally + Counter({"runs compared": 1})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30, help="in all, shared among the subjects")
    parser.add_argument("--subjects", nargs="+", choices=SUBJECTS, default=list(SUBJECTS))
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    chance, tally = random.Random(given.seed), Counter()
    for at, subject in enumerate(given.subjects):
        with tempfile.TemporaryDirectory() as scratch:
            tally += soak(subject, len(range(at, given.kills, len(given.subjects))), chance, Path(scratch))
    print("; ".join(f"{what}: {count}" for what, count in tally.items()))
    print("No hang and no unreadable checkpoint. Weights and history equal the unbroken runs', bit for bit.")


if __name__ == "__main__":
    main()
