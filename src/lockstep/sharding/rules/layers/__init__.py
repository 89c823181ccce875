"""The functions behind the layers of `torch.nn`. Losses are in ../losses.py, and dropout is in ../draws.py."""
