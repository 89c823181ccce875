"""Weights and gradients in slices over the ranks, on torch's FSDP2."""
