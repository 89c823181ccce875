"""`lockstep.per_shard`: runs a function on each local shard and joins the results, like DTensor's `local_map`."""
