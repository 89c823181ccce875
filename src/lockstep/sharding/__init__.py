"""A tensor with the whole batch's shape, of which each device stores a shard. See docs/architecture.md."""

from lockstep.sharding import rules  # noqa: F401  # importing them fills the table of rules
from lockstep.sharding.backward import gradients  # noqa: F401
