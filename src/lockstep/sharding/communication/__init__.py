"""Collectives on shards, and the checks that all ranks make the same ones."""
