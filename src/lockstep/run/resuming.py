"""Finds the checkpoint from which a run goes on, and keeps the files in checkpoints/ fit for that.

Note [Resuming from a damaged folder]
A run goes on from last.ckpt or, if that is not whole, from previous.ckpt, which only repeats steps. best.ckpt will not
do: it is saved inside a validation, before the metrics are reset. Every rank reads the file for itself, and rank 0 then
mends the folder: a damaged file is set aside as NAME.damaged, and a whole one takes its place. A run that has lost both
is refused, since starting over would overwrite what is left of it.
"""

import csv
import shutil
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from lockstep import UsageError, checkpoints, notice, ranks
from lockstep.callbacks import promote, state_in
from lockstep.checkpoints import Checkpoint
from lockstep.config import settings
from lockstep.files import DamagedFileError, parsing, replacing, writing
from lockstep.lightning_api import pl
from lockstep.run import same_settings
from lockstep.run_folder import checkpoint_format, folder
from lockstep.run_folder.checkpoint_format import Record
from lockstep.run_folder.paths import OUTPUT_DIR
from lockstep.run_folder.plain import Config, flatten

_RESUMABLE = ("last.ckpt", "previous.ckpt")


class ResumePoint(NamedTuple):
    """The file to resume from, and its content."""

    path: Path
    checkpoint: Checkpoint

    @property
    def record(self) -> Record:
        return checkpoint_format.record_in(self.checkpoint)


def find_checkpoint(resolved: Config, run: Path, own_keys: list[str]) -> ResumePoint | None:
    """Return where the run in this folder goes on, or None if it starts at step 0. All ranks call this together.

    `resolved` gets the settings that a run keeps by itself. `own_keys` are the options of the project's stages.
    See Note [Resuming from a damaged folder].
    """
    point = None
    if resolved["resume"]:
        point = _latest_whole(run)
        if point is None:
            _check_nothing_is_lost(run, settings.stored_form(resolved))
        else:
            same_settings.carry_over(point.record["config"], resolved)
            now = settings.stored_form(resolved)
            same_settings.check(run, point.record["config"], now, point.record["shards"], own_keys)
    _check_folder_is_shared(run, point)
    return point


def _latest_whole(run: Path) -> ResumePoint | None:
    for name in _RESUMABLE:
        path = run / "checkpoints" / name
        with suppress(DamagedFileError):
            return ResumePoint(path, _read_whole(path))
    return None


def _read_whole(file: Path) -> Checkpoint:
    """A checkpoint can be sound and still no use for resuming, as when it was stripped to make it smaller."""
    checkpoint = checkpoint_format.read(file, output_dir=OUTPUT_DIR)
    needed = {"epoch", "global_step", "loops", "callbacks", "optimizer_states", "shards", "samples", "history_rows"}
    missing = needed - checkpoint.keys() - checkpoint["lockstep"].keys()
    if missing:
        raise DamagedFileError(f"{file} lacks {', '.join(sorted(missing))}.")
    return checkpoint


def _check_nothing_is_lost(run: Path, to_store: Config) -> None:
    """With no checkpoint the run starts at step 0, which is right only if it never wrote one."""
    fix = "Restore one from a copy, or choose another output_dir, where ckpt_path=FILE can give the weights."
    damaged = [name for name in _RESUMABLE if (run / "checkpoints" / name).exists()]
    if damaged:
        raise UsageError(f"No checkpoint in {run / 'checkpoints'} can be resumed. Damaged: {', '.join(damaged)}. {fix}")
    if any((run / name).exists() for name in ("metrics.json", "trials.csv")) or _had_a_checkpoint(run):
        raise UsageError(f"{run} holds results but no checkpoints/last.ckpt to resume. {fix}")
    if (run / "config.yaml").is_file():
        same_settings.check(run, folder.read_config(run), to_store, to_store["data"]["shards"])
        notice(f"The run in {run} has no checkpoint, so it starts again from step 0.")


def _had_a_checkpoint(run: Path) -> bool:
    """Either best.ckpt tells of one, or the history goes past the first epoch, at whose end one is written."""
    if best_of_fit(run, 1).exists():
        return True
    with suppress(DamagedFileError):
        if state_in(_read_whole(run / "checkpoints" / "best.ckpt")).get("kept"):
            return True
    history = run / "metrics.csv"
    if not history.is_file():
        return False
    with parsing(history):
        rows = csv.DictReader(history.read_text(encoding="utf-8").splitlines())
        return any(float(row["epoch"] or 0) > 0 for row in rows)


def _check_folder_is_shared(run: Path, point: ResumePoint | None) -> None:
    """Each rank reads the checkpoint for itself, so all must find the same."""
    own = f"step {point.checkpoint['global_step']}" if point else "nothing"
    found = ranks.all_gather_object("the check of the folder", own)
    for rank, other in enumerate(found):
        if other != found[0]:
            raise UsageError(
                f"Rank 0 finds {found[0]} in {run}/checkpoints/last.ckpt, but rank {rank} finds "
                f"{other}. Put output_dir on a file system that all nodes share."
            )


def is_finished(resolved: Config, point: ResumePoint) -> bool:
    """Whether the run has ended under these limits, which it then tells the user. All ranks call this together."""
    run = point.path.parents[1]
    has_ended = False
    # metrics.json is written last, and removed when a run goes on.
    if (run / "metrics.json").is_file() and (run / "config.yaml").is_file():
        before = flatten(folder.read_config(run))
        now = flatten(resolved)
        has_ended = all(before.get(key) == now.get(key) for key in same_settings.LIMITS)
    if not ranks.broadcast("whether the run is finished", has_ended):
        return False
    notice("This run is finished. To train it further, raise trainer.max_epochs or max_steps.")
    if point.path.name != "last.ckpt":
        notice(f"Warning: its last.ckpt is damaged or gone, so it would go on from {point.path.name}.")
    return True


def check_limits(point: ResumePoint, trainer: pl.Trainer) -> None:
    """Refuse a limit that the run has passed already."""
    for name, limit, reached in (
        ("max_epochs", trainer.max_epochs, point.checkpoint["epoch"]),
        ("max_steps", trainer.max_steps, point.checkpoint["global_step"]),
    ):
        if limit and 0 < limit < reached:
            raise UsageError(f"trainer.{name}={limit}, but the run has reached {reached}. Raise it.")


# The functions below are for rank 0 alone.


def best_of_fit(run: Path, fit: int) -> Path:
    """Return where the best checkpoint of a fit is kept once the next has begun. See Note [Stages]."""
    return run / "checkpoints" / f"fit-{fit}.ckpt"


def keep_best_of_fit(run: Path, fit: int) -> None:
    _copy(run / "checkpoints" / "best.ckpt", best_of_fit(run, fit))


def mend(source: Path, fit: int) -> None:
    """Make last.ckpt and best.ckpt go with `source`, from which this `fit` resumes. Every rank has read it by now."""
    last = source.with_name("last.ckpt")
    if source != last:
        notice(f"Warning: {last} is {_set_aside(last)}. The run goes on from {source.name}.")
        _copy(source, last)
    # The next fit may have begun, and written its best.ckpt but no last.ckpt.
    best = source.with_name("best.ckpt")
    kept = best_of_fit(source.parents[1], fit)
    with suppress(DamagedFileError):
        if kept.is_file() and checkpoint_format.record_in(_read_whole(best))["fit"] != fit:
            _copy(kept, best)


def read_best(run: Path, monitor: str | None) -> Checkpoint:
    """Return the content of best.ckpt. If that is lost, last.ckpt takes its place."""
    best = run / "checkpoints" / "best.ckpt"
    with suppress(DamagedFileError):
        return _read_whole(best)
    last = _read_whole(best.with_name("last.ckpt"))
    notice(f"Warning: {best} is {_set_aside(best)}. The best is now chosen from step {last['global_step']} on.")
    promote(last, monitor)
    checkpoints.write(last, best)
    return last


def _copy(source: Path, target: Path) -> None:
    with source.open("rb") as content, replacing(target) as file:
        shutil.copyfileobj(content, file)


def _set_aside(file: Path) -> str:
    """Rename a damaged file, and return what is wrong with it, for a message."""
    if not file.exists():
        return "gone"
    with writing(file):
        file.replace(file.with_name(f"{file.name}.damaged"))
    return f"damaged (kept as {file.name}.damaged)"
