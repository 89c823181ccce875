"""Moves batches between processes: from a loader worker to its rank, and between ranks."""
