"""How functions run on shards, with one file for each family. To add a function, add its name to a family's list."""

from lockstep.sharding.rules import (  # noqa: F401
    attention,
    draws,
    in_place,
    indexing,
    layers,
    losses,
    metadata,
    norms,
    pointwise,
    products,
    recurrent,
    reductions,
    shapes,
)
