"""Keeps eval.py from scoring samples that the model was trained on, where the data module cannot see to that itself."""

from contextlib import suppress

from lockstep import DataModule, UsageError, notice, ranks
from lockstep.callbacks import TrainingData
from lockstep.checkpoints import Checkpoint
from lockstep.config import settings
from lockstep.config.overrides import key_of, root_of
from lockstep.config.request import Request
from lockstep.config.settings import SHARED_DATA_KEYS
from lockstep.evaluating import Data
from lockstep.launch import WorkerSpec
from lockstep.run.base import load_data
from lockstep.run_folder import checkpoint_format, migration
from lockstep.run_folder.plain import Config


def is_asked_for(request: Request) -> bool:
    """Whether the command line names other data than the run's."""
    keys = [key_of(each) for each in request.on_stored_config if root_of(each) == "data"]
    return any(key.removeprefix("data.") not in SHARED_DATA_KEYS for key in keys)


def leave_unscored_if_split_anew(data: Data, checkpoint: Checkpoint) -> None:
    """For a data module that splits by itself, under the run's own options. All ranks call this together."""
    training_data = TrainingData()
    training_data.load_state_dict(checkpoint["lockstep"])
    if ranks.broadcast("the check of the splits", training_data.may_be_split_anew(data)):
        notice(
            "Both the training and the held-out samples have changed since the run, so samples may have moved from one "
            "to the other. None is scored. To score them all the same, give one of the data's own options again."
        )
        _only_predict(data)


def without_training_samples(data: Data, config: Config, checkpoint: Checkpoint, spec: WorkerSpec) -> Data:
    """Return the data to evaluate, if the checkpoint does not list the samples that the run has used.

    For other data than the run's, the list is made from the run's own data, if that is still there.
    """
    state = checkpoint_format.data_state(checkpoint) or {}
    splits = getattr(data, "splits", {})
    is_other_data = "test" in splits and "train" not in splits
    if not (is_other_data and migration.lacks_list_of_samples(state)):
        return data

    trained = dict.fromkeys(SHARED_DATA_KEYS) | checkpoint["lockstep"]["config"]["data"]
    settings.make_paths_absolute(trained)
    files = [key for key in trained | config["data"] if settings.names_a_file(key)]
    if all(config["data"].get(key) == trained.get(key) for key in files):
        notice("The data is not as it was in training, and the checkpoint does not list its samples. None is scored.")
        _only_predict(data)
        return data

    def load_training_data(given_state: Config) -> Data:
        return load_data(config | {"data": trained}, spec, given_state)[0]

    with suppress(UsageError):
        state = migration.with_list_of_samples(state, load_training_data)
    if migration.lacks_list_of_samples(state):
        notice("The training data is gone or has changed, so samples that it shares with this data are scored too.")
        return data
    return load_data(config, spec, state)[0]


def _only_predict(data: Data) -> None:
    assert isinstance(data, DataModule)
    data.splits = {"predict": data.splits[data.predicted_split()]}
