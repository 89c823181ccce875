"""The functions behind the layers of `torch.nn`. Losses are in ../losses.py, and dropout is in ../draws.py."""

from lockstep.sharding.rules.layers.vision import add_torchvision  # noqa: F401  # MOVED
