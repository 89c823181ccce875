"""A tensor with the whole batch's shape, of which each device stores a shard. See docs/architecture.md."""

from lockstep.sharding import gradients, rules  # noqa: F401  # importing them fills the table of rules
