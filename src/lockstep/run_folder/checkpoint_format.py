"""What a checkpoint of train.py holds beside Lightning's entries, and how it is read."""

from pathlib import Path
from typing import TypedDict

from lockstep import UsageError, checkpoints
from lockstep.checkpoints import Checkpoint
from lockstep.run_folder import migration, paths
from lockstep.run_folder.plain import Config

FORMAT = 1


class Record(TypedDict):
    """A checkpoint's entry "lockstep". It also has the keys of `TrainingData.state_dict`."""

    format: int
    config: Config  # in its stored form: without secrets, and not tied to a folder
    fit: int  # which of the run's fits wrote it, counted from 1
    remembered: dict[str, str]  # what a resumed run must know of the stages that it skips
    shards: int
    history_rows: int  # how many rows metrics.csv had
    data_class: str  # the checkpoint's key for the state of the config's data module
    model_args: Config | None  # those that came from the data, if they are plain values
    split_record: Config  # how `lockstep.DataModule` has split the data


def read(path: str | Path, output_dir: str | Path | None = None) -> Checkpoint:
    """Read a checkpoint that train.py wrote, in today's form whichever release wrote it.

    `output_dir` is what its config's `${output_dir}` becomes. The default is the run folder that the file is in now.
    """
    return _upgraded(checkpoints.read(path), path, output_dir)


def read_weights(path: str | Path) -> Checkpoint:
    """Read any file of weights: a checkpoint of ours or of Lightning's, or a bare state dict."""
    content = checkpoints.read(path)
    if not isinstance(content, dict) or content.get("lockstep") is not None:
        return _upgraded(content, path, None)
    if "state_dict" not in content:
        return {"state_dict": content}
    return {key: content[key] for key in ("state_dict", checkpoints.PARTIAL_KEY) if key in content}


def _upgraded(content: object, path: str | Path, output_dir: str | Path | None) -> Checkpoint:
    checkpoint: Checkpoint = content if isinstance(content, dict) else {}
    record = checkpoint.get("lockstep")
    if not isinstance(record, dict) or not isinstance(record.get("config"), dict) or "state_dict" not in checkpoint:
        raise UsageError(f"{path} was not written by Lockstep and has no config. Fine-tune from it with train.py.")
    if record.get("format") != FORMAT:
        raise UsageError(f"{path} has format {record.get('format')}, and this Lockstep reads {FORMAT}. Upgrade it.")
    migration.upgrade_checkpoint(checkpoint)
    record["config"] = paths.placed(record["config"], output_dir or _run_folder_of(path))
    return checkpoint


def _run_folder_of(path: str | Path) -> Path:
    folder = Path(path).absolute().parent
    return folder.parent if folder.name == "checkpoints" else folder


def record_in(checkpoint: Checkpoint) -> Record:
    return checkpoint["lockstep"]


def data_state(checkpoint: Checkpoint) -> Config | None:
    """Return what the data module had fitted, such as classes or means."""
    return checkpoint.get(record_in(checkpoint)["data_class"])


def stored_classes(checkpoint: Checkpoint) -> list[str] | None:
    """Return the names of the classes that the model was built with, if the checkpoint has them."""
    if not checkpoint.get("lockstep"):
        return None
    record = record_in(checkpoint)
    for arguments in (record["config"].get("model"), record["model_args"]):
        if arguments and isinstance(arguments.get("classes"), list | tuple):
            return list(arguments["classes"])
    return None
