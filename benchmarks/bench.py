"""Lockstep against its baselines, side by side. Uses GPUs if there are any. `make bench` runs it."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

import sides
from timing import GPUS, in_turns, run

from lockstep.tables import table

ROOT = Path(__file__).resolve().parents[1]
TWO_DEVICES = GPUS != 1


class Bench:
    def __init__(self, mnist, repeats):
        self.mnist, self.repeats, self.unequal = mnist, repeats, []
        self.on_mnist = ("data=mnist", f"data.root='{mnist}'")

    def measure(self, *contenders):
        """For each contender, its results in all repeats."""
        return list(zip(*(in_turns(contenders) for _ in range(self.repeats)), strict=True))

    def show(self, name, ours, theirs, target, within=None, key="seconds"):
        """A target such as ">= 10" is a speed-up, and one such as "<= 2" a cost. The number may be left out."""
        faster = target.startswith(">")
        ratios = [b[key] / a[key] if faster else a[key] / b[key] for a, b in zip(ours, theirs, strict=True)]
        ratio, unit = median(ratios), "MB" if key == "memory" else "s"
        a, b = (median(run[key] for run in side) for side in (ours, theirs))
        spread = f"{'faster' if faster else 'as much'} ({min(ratios):.2f} to {max(ratios):.2f})"
        parts = [f"{a:.3g} against {b:.3g} {unit}: {ratio:.2f}× {spread}"]
        if within is not None:
            a, b = ours[0]["quality"], theirs[0]["quality"]
            parts.append(f"quality {a:.5g} and {b:.5g}")
            if abs(a - b) > within * abs(b):
                self.unequal.append(name)
        if bound := target[2:]:
            met = ratio >= float(bound) if faster else ratio <= float(bound)
            parts.append(f"target {target}: {'met' if met else 'MISSED'}")
        print(f"{name}\n    {'; '.join(parts)}", flush=True)

    def classifier(self):
        counts = sorted({0, 1, 2, min(os.cpu_count() // 2, 8), min(os.cpu_count() - 1, 15)})
        workers = min(counts, key=lambda count: run(sides.usual_recipe, self.mnist, 2, count, 100)["seconds"])
        options = ("val/accuracy", "experiment=classifier", "trainer.max_epochs=6", *self.on_mnist)
        ours, usual, bare = self.measure(
            partial(run, sides.experiment, *options),
            partial(run, sides.usual_recipe, self.mnist, 6, workers),
            partial(run, sides.bare_loop, "classifier", self.mnist, 6),
        )
        self.show(f"Classifier epoch, against the usual recipe at its best, {workers} workers", ours, usual, ">=", 0.01)
        self.show("Classifier epoch, against a bare loop", ours, bare, "<= 1.2", 0.01)

    def denoiser(self):
        ours = partial(run, sides.experiment, "val/psnr", "trainer.max_epochs=4", *self.on_mnist)
        bare = partial(run, sides.bare_loop, "denoiser", self.mnist, 4)
        self.show("Denoiser epoch, against a bare loop", *self.measure(ours, bare), "<= 1.15", 0.03)

    def compiled(self):
        options = ("val/psnr", "trainer.max_epochs=5", "trainer.limit_train_batches=100", *self.on_mnist)
        pair = (partial(run, sides.experiment, *options, f"compile={flag}") for flag in (True, False))
        self.show("100 denoiser steps and a validation, compile=true against false", *self.measure(*pair), "<=", 0.03)

    def detector(self):
        ours = partial(run, sides.experiment, "train/loss", *sides.DETECTOR, clock="step_clock")
        pair = self.measure(ours, partial(run, sides.bare_detector))
        self.show("Faster R-CNN step, against a bare loop", *pair, "<= 1.05", 0.15)

    def collectives(self):
        for name in ("dp", "ddp") if TWO_DEVICES else ():
            side = partial(run, sides.meeting, strategy=name, devices=2)
            plain, gathering, normed, synced = self.measure(
                side, partial(side, gathers=10), partial(side, norm=True), partial(side, norm=True, sync=True)
            )
            self.show(f"{name} on 2, a step with 10 differentiable gather_rows, against none", gathering, plain, "<=")
            self.show(f"{name} on 2, a step with 3 whole-batch BatchNorms, against per shard", synced, normed, "<=")

    def ddp(self):
        for kind, batch, target in (("compute", 64, "<= 1"), ("weights", 16, "<= 1.1")) if TWO_DEVICES else ():
            ours = partial(run, sides.synthetic, kind, batch, strategy="ddp", devices=2)
            stock = partial(ours, stock=True)
            ours, stock, tuned = self.measure(ours, partial(with_default_malloc, stock), stock)
            self.show(f"ddp on 2, bound by {kind}, against stock ddp", ours, stock, target, 1e-3)
            self.show("Its worker's peak memory", ours, stock, "<= 1.05", key="memory")
            self.show("Its time against stock ddp that has train.py's malloc settings too", ours, tuned, "<=", 1e-3)

    def scaling(self):
        if TWO_DEVICES:
            side = partial(run, sides.synthetic, "compute", 64, threads=1)
            unconnected = partial(run, sides.unconnected, 64, threads=1, strategy="ddp", devices=2)
            one, ddp, limit = self.measure(side, partial(side, strategy="ddp", devices=2), unconnected)
            self.show("ddp on 2, one thread each, against one device with one thread", ddp, one, ">= 1.7", 1e-3)
            self.show("Two bare loops that exchange nothing, likewise", limit, one, ">=")
            both = self.measure(partial(side, strategy="dp", devices=2, threads=2), partial(side, threads=2))
            self.show("dp on 2, against one device with both threads", *both, "<= 1.15", 1e-3)

    def deterministic(self):
        for name, count in (("single", 1), ("ddp", 2))[: 1 + TWO_DEVICES]:
            options = ("val/psnr", "data.shards=2", "trainer.max_epochs=6")
            side = partial(run, sides.experiment, *options, strategy=name, devices=count)
            pair = self.measure(partial(side, "trainer.deterministic=true"), side)
            self.show(
                f"Denoiser epoch on the bundled digits, {name} on {count}, deterministic against not", *pair, "<=", 0.03
            )

    def map(self):
        pair = self.measure(*(partial(run, sides.mean_average_precision, ours, gpu=False) for ours in (True, False)))
        self.show("mAP of 2,000 pictures and 100,000 detections, against torchmetrics", *pair, ">= 30", 0.01)

    def start(self):
        for arguments in (["--help"], ["--cfg", "job"], ["trainer.max_epoch=3"]):
            seconds = [command_time("train.py", *arguments)["seconds"] for _ in range(self.repeats)]
            verdict = "met" if max(seconds) < 2 else "MISSED"
            print("train.py", *arguments, f"\n    {min(seconds):.2f} to {max(seconds):.2f} s; target < 2 s: {verdict}")
        if TWO_DEVICES:
            options = ("experiment=classifier", "strategy=ddp", "trainer.gpus=2", "trainer.max_steps=1")
            ours = partial(command_time, "train.py", *options, "+callbacks.mark._target_=stock_ddp.FirstStep")
            pair = self.measure(ours, partial(command_time, "benchmarks/stock_ddp.py"))
            self.show("Start of ddp on 2, to the first step, against stock ddp", *pair, "<= 1")

    def growth(self):
        rows = [["rows", "epoch, s", "peak memory, MB", "of which data, MB"]]
        for count in (55_000, 550_000):
            data = ("data._target_=sides.Noise", f"+data.rows={count}")
            result = run(sides.experiment, "val/accuracy", "experiment=classifier", "trainer.max_epochs=3", *data)
            rows.append([count, round(result["seconds"], 2), round(result["memory"]), count * 12 // 11 * 3144 >> 20])
        print(table(rows))
        rows = [["ranks", "logged values", "collectives a step", "bytes a step and rank"]]
        for count, logged in ((count, logged) for count in (2, 4, 8) for logged in (1, 100)):
            sent = run(sides.traffic, logged, strategy="ddp", devices=count, gpu=False)
            rows.append([count, logged, sent["collectives"], sent["bytes"]])
        print(table(rows))


def with_default_malloc(side):
    """All other sides, the bare loops too, get the settings of train.py's workers."""
    os.environ["MALLOC_MMAP_MAX_"] = "65536"
    return side()


def command_time(script, *arguments):
    """To the first step, or else to the exit."""
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([str(ROOT / "benchmarks"), os.environ.get("PYTHONPATH", "")]),
    }
    with tempfile.TemporaryDirectory() as scratch:
        start = time.perf_counter()
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen(
            [sys.executable, ROOT / script, *arguments], cwd=scratch, env=environment, **pipes
        ) as job:
            stepped = any(line.startswith("first step") for line in job.stdout)
            seconds = time.perf_counter() - start
            job.communicate()
    if not stepped and any("ddp" in each for each in (script, *arguments)):
        raise SystemExit(f"{script} ended before its first step")
    return {"seconds": seconds}


def main():
    names = [name for name in vars(Bench) if name not in ("measure", "show") and not name.startswith("_")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", metavar="NAME", help=f"any of: {', '.join(names)}")
    parser.add_argument("--mnist", default=Path(os.environ.get("LOCKSTEP_TEST_DATA", "data"), "mnist"))
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    if unknown := set(given.only) - set(names):
        parser.error(f"no such benchmark: {', '.join(unknown)}")
    bench = Bench(str(Path(given.mnist).resolve()), given.repeats)
    run(lambda _place: sides.MNIST(bench.mnist).prepare_data() or {}, gpu=False)
    print(f"{os.cpu_count()} cores, {GPUS} GPUs. The median of {given.repeats} runs, and the range of their ratios.")
    if not TWO_DEVICES:
        print("With one GPU, the comparisons on two devices are left out.")
    for name in given.only or names:
        getattr(bench, name)()
    if bench.unequal:
        raise SystemExit(f"The two sides reached different quality in: {'; '.join(bench.unequal)}")


if __name__ == "__main__":
    main()
