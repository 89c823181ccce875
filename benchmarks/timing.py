"""Runs the sides of a comparison in fresh processes, in turns, and times them."""

import multiprocessing
import os
import pickle
import resource
import statistics
import tempfile
import time
from pathlib import Path

import pytorch_lightning as pl
import torch

from lockstep.distributed import children, group
from lockstep.launch import launcher
from lockstep.launch.topology import WorkerSpec

GPUS = torch.cuda.device_count()


def now():
    for index in range(GPUS if torch.cuda.is_initialized() else 0):
        if torch.cuda.memory_allocated(index):
            torch.cuda.synchronize(index)
    return time.perf_counter()


starts, ends = [], []  # of this process's turns
referee = None  # the pipe on which it is given a turn


def mark(*_):
    """End a step or an epoch, and wait while the other sides take theirs."""
    ends.append(now())
    if referee is not None and group.current.rank == 0:
        referee.send(None)
        referee.recv()
    group.current.barrier("a turn")
    starts.append(now())


def typical():
    """The median time between marks. The first interval is warm-up."""
    return statistics.median(end - start for start, end in zip(starts[1:], ends[2:], strict=False))


def in_turns(sides):
    """Each side's result. A shared machine changes speed within seconds, and so it does for all sides alike."""
    context, pipes, children, results = multiprocessing.get_context("fork"), [], [], [None] * len(sides)
    for side in sides:
        ours, theirs = context.Pipe()
        children.append(context.Process(target=_take_turns, args=(side, theirs)))
        children[-1].start()
        theirs.close()
        pipes.append(ours)
    try:
        while None in results:
            for at in [at for at, result in enumerate(results) if result is None]:
                pipes[at].send(None)
                results[at] = pipes[at].recv()
    except EOFError:
        raise SystemExit("A side failed. Its output is above.") from None
    finally:
        for child in children:
            child.kill()
            child.join()
    return results


def _take_turns(side, pipe):
    global referee
    children.die_with_parent()
    referee = pipe
    pipe.recv()
    pipe.send(side())


def epoch_clock():
    """An epoch's validation, checkpoints and pictures count. As the first callback, it leaves out the run's end."""
    return pl.callbacks.LambdaCallback(on_train_epoch_start=mark, on_train_end=mark)


def step_clock():
    return pl.callbacks.LambdaCallback(on_before_optimizer_step=mark)


def run(side, *arguments, strategy="single", devices=1, threads=None, gpu=True, **options):
    """Returns what `side(place, ...)` returns on rank 0, with that process's peak memory."""
    kinds = [torch.device("cuda", at) if GPUS and gpu else torch.device("cpu") for at in range(devices)]
    with tempfile.TemporaryDirectory() as scratch:

        def work(spec):
            os.chdir(scratch)
            if threads:
                os.environ["OMP_NUM_THREADS"] = str(threads)
                torch.set_num_threads(threads)
            log = os.open("log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
            os.dup2(log, 1)
            os.dup2(log, 2)
            result = side(spec, *arguments, **options)
            result["memory"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            if spec.rank == 0:
                Path("result").write_bytes(pickle.dumps(result))
            group.current.barrier("the end")

        if launcher.launch(work, WorkerSpec(strategy, tuple(kinds)), timeout=None):
            raise SystemExit(Path(scratch, "log").read_text())
        return pickle.loads(Path(scratch, "result").read_bytes())
