"""The backward pass: gradients of sharded tensors, and their all-reduce over the ranks."""
