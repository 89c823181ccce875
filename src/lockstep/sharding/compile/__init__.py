"""`torch.compile` on sharded tensors."""
