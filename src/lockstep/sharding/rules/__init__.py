"""How each of torch's functions runs on the shards of a batch.

A function without a rule still gives the right result: its arguments are gathered, and every device runs it on the
whole batch. A rule makes it faster, by letting each device work on its own rows.

To add a rule, look for the function's family. If there is one, add the function's name to the declaration shown here.

    The function                              File                   Declaration
    treats each element alone, as `tanh`      pointwise.py           `_UNTAGGED`
    works along a `dim`, as `softmax`         along_dims.py          `along("softmax", dim_at=1)`
    treats each sample alone, as `conv2d`     layers/per_sample.py   `per_sample("conv2d", inner_dims=3)`
    is a loss of each element                 losses.py              `elementwise_loss("mse_loss", reduction_at=2)`
    is a loss of each row                     losses.py              `row_loss("multi_margin_loss", ...)`
    is a view, as `transpose`                 views.py               `@rule("transpose")` on `view`

Otherwise write a short function, as table.py explains, in the file that fits it best. A new file must be imported
below. Then run, with the function's name,

    python tests/operators.py conv2d

It says whether the function runs by a rule, and compares that with the whole batch's values and gradients on torch's
own samples. tests/sharding/test_rules.py does so for all functions, so there is no test to write.
"""

from lockstep.sharding.rules import (  # noqa: F401  # importing a file registers its rules
    along_dims,
    conversions,
    draws,
    joins,
    losses,
    metadata,
    pointwise,
    products,
    reductions,
    reshapes,
    views,
)
from lockstep.sharding.rules.indexing import reading, writing  # noqa: F401
from lockstep.sharding.rules.layers import attention, batch_norm, per_sample, recurrent  # noqa: F401
