"""Joins what the shards produced into what the whole batch would have."""
