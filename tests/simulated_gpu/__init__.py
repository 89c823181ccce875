"""Runs torch's CUDA build on a machine without a GPU. See README.md."""

from .counting import counts, forget, places
from .launch import is_active

__all__ = ["counts", "forget", "is_active", "places"]
