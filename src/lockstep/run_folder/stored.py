# MOVED
from lockstep.run_folder.checkpoint_format import read_weights
from lockstep.run_folder.checkpoint_format import stored_classes as classes  # noqa: F401


def read(path: str, foreign: bool) -> dict:
    return read_weights(path)
