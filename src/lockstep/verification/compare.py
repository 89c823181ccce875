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

from lockstep.launch.topology import WorkerSpec
from lockstep.lightning_api import pl
from lockstep.messages import UsageError
from lockstep.verification import trials
from lockstep.verification.differences import Comparison
from lockstep.verification.report import Report
from lockstep.verification.tracing import Trace
from lockstep.verification.trials import Subject, Variant

ONE_DEVICE = Variant()


def verify(
    model: pl.LightningModule | Callable[[], pl.LightningModule],
    train_dataloaders: object = None,
    val_dataloaders: object = None,
    datamodule: pl.LightningDataModule | None = None,
    *,
    shards: int | None = None,
    **trainer_options: Any,
) -> Report:
    """Train copies of the model for a few steps on each layout, on the CPU, and compare them with one device.

    Takes a model or a function that makes one, and the data as `Trainer.fit` does. On a mismatch it raises an
    AssertionError whose message is the report, with the first difference and its likely cause.
    """
    arguments = {"train_dataloaders": train_dataloaders, "val_dataloaders": val_dataloaders, "datamodule": datamodule}
    data = {name: value for name, value in arguments.items() if value is not None}
    # They stay bytes until a worker needs them: unpickling may compute with torch, and `compare` must fork first.
    build = partial(_unpickle_model_and_data, cloudpickle.dumps((model, data)))
    pinned_shards = shards or getattr(datamodule, "shards", None)
    if pinned_shards == "auto":
        pinned_shards = None
    report = _compare_in_new_interpreter(Subject(build, pinned_shards, trainer_options=trainer_options))
    if not report.ok:
        raise AssertionError(f"The layouts disagree.\n{report}")
    return report


def compare(subject: Subject) -> Report:
    """Run the subject on one device and on each other layout. It forks, so this process must not have used torch."""
    variants = _variants(subject.shards)
    with tempfile.TemporaryDirectory(prefix="lockstep-") as folder:
        scratch = Path(folder)
        reference = trials.run(subject, ONE_DEVICE, scratch)
        if reference.failed:
            raise UsageError("The check could not finish on one device. The error is above.")
        traces = {variant: trials.run(subject, variant, scratch) for variant in variants}
        comparison = Comparison(reference)
        if any(comparison.first_difference(trace) for trace in traces.values()):
            comparison.ignore_what_differs_in(trials.run(subject, ONE_DEVICE, scratch))
    return _make_report(comparison, traces)


def _variants(pinned_shards: int | None) -> list[Variant]:
    """The layouts to compare with one device. None has more devices than there are pinned shards."""
    most_devices = pinned_shards or 3
    counts = [count for count in (2, 3) if count <= most_devices]
    if not counts:
        raise UsageError("With one pinned shard there is one layout and nothing to compare. Pin two or more.")
    variants = [Variant("dp", count) for count in counts]
    variants += [Variant("ddp", count) for count in counts]
    if not pinned_shards:
        variants.append(Variant(shards=3))
    return variants


def _make_report(comparison: Comparison, traces: dict[Variant, Trace]) -> Report:
    gaps = {str(variant): comparison.gaps(trace) for variant, trace in traces.items()}
    report = Report(gaps, coarse=comparison.reference.coarse)
    earliest = None
    for variant, trace in traces.items():
        difference = comparison.first_difference(trace)
        if difference is None:
            continue
        if earliest is None or difference.step < earliest.step:
            earliest = difference
            report.first = f"{difference.text}, under {variant}"
            report.cause = _likely_cause(comparison, trace)
    return report


def _likely_cause(comparison: Comparison, trace: Trace) -> str:
    if trace.failed:
        return "an error under this layout, which is printed above."
    if not comparison.repeats:
        return "random numbers from a generator without a seed, since even two runs on one device differ."
    return (
        "code that looks at the rank or the number of devices, sync_batchnorm=false, or a function under "
        "lockstep.per_shard that looks across samples in some batches. If it is none of these, please report it."
    )


def _compare_in_new_interpreter(subject: Subject) -> Report:
    """As `compare`, for a process that may have used threads or a GPU, and so cannot be forked."""
    with tempfile.TemporaryDirectory(prefix="lockstep-") as folder:
        path = Path(folder, "subject")
        path.write_bytes(cloudpickle.dumps(subject))
        program = f"from {__name__} import _compare_file; _compare_file()"
        import_path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
        subprocess.run([sys.executable, "-c", program, path], env=os.environ | {"PYTHONPATH": import_path}, check=True)
        result: Report | UsageError = pickle.loads(path.read_bytes())
    if isinstance(result, UsageError):
        raise result
    return result


def _compare_file() -> None:
    """The new interpreter's program. It replaces the subject in the file with the report, or with the error."""
    path = Path(sys.argv[1])
    result: Report | UsageError
    try:
        result = compare(pickle.loads(path.read_bytes()))
    except UsageError as error:
        result = error
    path.write_bytes(pickle.dumps(result))


def _unpickle_model_and_data(pickled: bytes, _spec: WorkerSpec) -> tuple[pl.LightningModule, dict[str, object]]:
    model, data = pickle.loads(pickled)
    if not isinstance(model, pl.LightningModule):
        model = model()
    return model, data
