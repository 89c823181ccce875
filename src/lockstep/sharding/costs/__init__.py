"""Tells the user once if much of a step runs on the whole batch, or if most of its time is Python's."""
