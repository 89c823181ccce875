"""Compares a model's results across layouts."""

from lockstep.verification.compare import compare as compare_layouts
from lockstep.verification.trials import Subject

__all__ = ["Subject", "compare_layouts"]
