"""How functions run on shards, with one file for each family. To add a function, add its name to a family's list."""

from lockstep.sharding.rules import (  # noqa: F401
    attention,
    batch_norm,
    draws,
    in_place,
    indexing,
    joins,
    layers,
    losses,
    metadata,
    pointwise,
    products,
    recurrent,
    reductions,
    views,
    writing,
)
