"""The copies of the weights, and of other replicated tensors, that the shards compute with."""
