from lockstep.sharding.interceptors import install, set_attribute  # noqa: F401  # MOVED
