"""A tensor with the whole batch's shape, of which each device stores a shard. See docs/architecture.md.

A tensor is either *sharded* (a `Sharded`, whose rows are split over the devices) or *replicated* (a plain tensor with
the same values on every rank). To follow a call such as `torch.relu(x)` on a sharded `x`, read in this order:

    tensor.py       `Sharded`, which hands the call to the dispatcher
    dispatch.py     decides whether the call runs on the shards or on whole tensors
    plan_cache.py   asks the function's rule, in rules/, for a plan, and caches it. plans.py says what a plan is.
    execution.py    runs the plan on the shards
    fallback.py     gathers the arguments of a call that has no plan, and runs it on whole tensors
"""

# Importing these fills the dispatcher's tables.
from lockstep.sharding import rules  # noqa: F401
from lockstep.sharding.backward import attributes, hook_rules, passes  # noqa: F401
