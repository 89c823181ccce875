"""Runs a batch's shards on replicas of a plain `nn.Module`."""
