"""Checks that a model computes the same on one device, dp and ddp."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle

from lockstep.lightning_api import pl
from lockstep.messages import UsageError
from lockstep.verification import trials
from lockstep.verification.report import Comparison, Report
from lockstep.verification.tracing import Trace
from lockstep.verification.trials import Subject, Variant


def verify(
    model: pl.LightningModule | Callable[[], pl.LightningModule],
    train_dataloaders: Any = None,
    val_dataloaders: Any = None,
    datamodule: pl.LightningDataModule | None = None,
    *,
    shards: int | None = None,
    **trainer_options: Any,
) -> Report:
    """Train copies of the model for a few steps on each layout, on the CPU, and compare them with one device.

    Takes a model or a function that makes one, and the data as `Trainer.fit` does. On a mismatch it raises an
    AssertionError whose message is the report, with the first difference and its likely cause.
    """
    data = {"train_dataloaders": train_dataloaders, "val_dataloaders": val_dataloaders, "datamodule": datamodule}
    packed = cloudpickle.dumps((model, {key: value for key, value in data.items() if value is not None}))
    pinned = shards or getattr(datamodule, "shards", None)
    subject = Subject(partial(_unpack, packed), None if pinned == "auto" else pinned, 0, trainer_options)
    with tempfile.TemporaryDirectory(prefix="lockstep-") as scratch:
        path = Path(scratch, "subject")
        path.write_bytes(cloudpickle.dumps(subject))
        # In a new interpreter, because this one may have used threads or a GPU, and then it cannot be forked.
        program = f"from {__name__} import _serve; _serve()"
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(os.path.abspath(each) for each in sys.path)}
        subprocess.run([sys.executable, "-c", program, path], env=environment, check=True)
        report = pickle.loads(path.read_bytes())
    if isinstance(report, UsageError):
        raise report
    if not report.ok:
        raise AssertionError(f"The layouts disagree.\n{report}")
    return report


def _unpack(packed: bytes, _spec: Any) -> tuple[pl.LightningModule, dict[str, Any]]:
    model, data = pickle.loads(packed)
    return model if isinstance(model, pl.LightningModule) else model(), data


def _serve() -> None:
    path = Path(sys.argv[1])
    try:
        path.write_bytes(pickle.dumps(compare(pickle.loads(path.read_bytes()))))
    except UsageError as error:
        path.write_bytes(pickle.dumps(error))


def compare(subject: Subject) -> Report:
    """Forks, so the calling process must not have computed with torch."""
    counts = [count for count in (2, 3) if count <= (subject.shards or 3)]
    if not counts:
        raise UsageError("With one pinned shard there is one layout and nothing to compare. Pin two or more.")
    variants = [Variant(strategy, count) for strategy in ("dp", "ddp") for count in counts]
    if not subject.shards:
        variants.append(Variant(shards=3))
    with tempfile.TemporaryDirectory(prefix="lockstep-") as scratch:
        run = partial(trials.run, subject, scratch=Path(scratch))
        reference = run(Variant())
        if reference.error:
            raise UsageError(f"The check could not finish on one device. {reference.error}")
        traces = {variant: run(variant) for variant in variants}
        comparison = Comparison(reference)
        if any(map(comparison.first_difference, traces.values())):
            comparison.ignore_what_differs_in(run(Variant()))
    report = Report(
        {str(variant): comparison.gaps(trace) for variant, trace in traces.items()}, coarse=reference.coarse
    )
    if firsts := [
        (first, variant) for variant, trace in traces.items() if (first := comparison.first_difference(trace))
    ]:
        first, variant = min(firsts, key=lambda found: found[0].step)
        report.first, report.cause = f"{first.text}, under {variant}", _likely_cause(comparison, traces[variant])
    return report


def _likely_cause(comparison: Comparison, trace: Trace) -> str:
    if trace.error:
        return "an error under this layout, which is printed above."
    if not comparison.repeats:
        return "random numbers from a generator without a seed, since even two runs on one device differ."
    return (
        "code that looks at the rank or the number of devices, sync_batchnorm=false, or a function under "
        "lockstep.per_shard that looks across samples in some batches. If it is none of these, please report it."
    )
