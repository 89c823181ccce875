from lockstep.sharding.plan_cache import RULES, Rule, accepts, spec_of  # noqa: F401  # MOVED
