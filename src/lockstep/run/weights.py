"""For a model that reads a file of pretrained weights by itself, and takes over the classes that it shares with it."""

from lockstep.config.starting_weights import by_class_name
from lockstep.run_folder.checkpoint_format import read_weights, stored_classes

__all__ = ["by_class_name", "read_weights", "stored_classes"]
