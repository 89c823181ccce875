"""Weights and gradients in slices over the ranks, on torch's FSDP2. Start with model.py.

FSDP2 calls a rank's part of a weight a shard. Here it is a slice, since a shard is a part of the batch.
"""
