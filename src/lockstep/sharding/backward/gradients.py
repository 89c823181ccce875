"""Importing these modules fills the table of rules for autograd's own functions."""

from lockstep.sharding.backward import attributes, hook_rules, passes  # noqa: F401  # MOVED
from lockstep.sharding.backward.routes import node_of as node_of  # MOVED
