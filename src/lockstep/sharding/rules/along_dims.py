"""Functions that work along the dimensions that an argument names, as `softmax(x, dim)`.

If the shard dimension is not among those, each shard computes its own rows. Otherwise the call runs whole. Functions
that can combine the shards' results instead, as `sum`, are in reductions.py.
"""

from lockstep.sharding.plans import OnShards, Placement, Plan, ShardedSpec, TensorSpec
from lockstep.sharding.rules.table import Dims, TensorFunction, dims_of, first_sharded, has_rows_of, row_by_row, rule


def along(
    names: str,
    *,
    dim_at: int,
    default: Dims = None,
    keyword: str = "dim",
    drops_dims: bool = False,
    needs_rows: bool = False,
) -> None:
    """Register functions that work along some dimensions of their first argument.

    dim_at: the position of the argument that names the dimensions. The input is at 0.
    default, keyword: that argument's default and name.
    drops_dims: the dimensions are not in the result, unless the next argument, `keepdim`, says so.
    needs_rows: torch refuses a shard without rows.
    """

    @rule(names)
    def plan(func: TensorFunction, input: TensorSpec, *args: object, **kwargs: object) -> Plan:
        if "axis" in kwargs or "keepdims" in kwargs:  # NumPy's names, which torch accepts too
            return None
        if needs_rows and isinstance(input, ShardedSpec) and input.partition.min_extent == 0:
            return None
        by_position = dict(enumerate(args, start=1))
        dim = by_position.get(dim_at, kwargs.get(keyword, default))
        if not drops_dims:
            return along_other_dims(func, input, dim)
        keepdim = by_position.get(dim_at + 1, kwargs.get("keepdim", False))
        return along_other_dims(func, input, dim, keepdim)


along("softmax log_softmax special_softmax special_log_softmax _safe_softmax", dim_at=1)
along("cumsum cumprod logcumsumexp cummax cummin", dim_at=1)
along("argmax argmin prod nansum nanmean median mode count_nonzero", dim_at=1, drops_dims=True)
along("sort argsort glu", dim_at=1, default=-1)
along("topk", dim_at=2, default=-1)
along("kthvalue", dim_at=2, default=-1, drops_dims=True)
along("roll", dim_at=2, keyword="dims")
along("fft_fft fft_ifft fft_rfft fft_irfft", dim_at=2, default=-1, needs_rows=True)
along("fft_fft2 fft_ifft2 fft_rfft2 fft_irfft2", dim_at=2, default=(-2, -1), needs_rows=True)


def along_other_dims(func: TensorFunction, x: object, dim: object, keepdim: object = True) -> OnShards | None:
    """The plan for a function that works along `dim` of `x`, and without `keepdim` drops it.

    None if that includes the shard dimension, or if `x` is not sharded.
    """
    if not isinstance(x, ShardedSpec):
        return None
    dims = dims_of(x, dim)
    if not dims:
        return None
    placement = _placement_outside(x, dims)
    if placement is None:
        return None
    result_dim = placement.shard_dim
    if not keepdim:
        result_dim -= sum(d < placement.shard_dim for d in dims)
    return OnShards(func, {x: placement}, Placement(result_dim, placement.partition))


def _placement_outside(x: ShardedSpec, dims: list[int]) -> Placement | None:
    """A placement of `x` whose shard dimension is not among `dims`, if there is one that moves no data."""
    if x.shard_dim not in dims:
        return x.placement
    # A tensor that one shard owns can be split along any dimension. See Note [Rows that one shard owns].
    other = next((dim for dim, size in enumerate(x.shape) if size > 1 and dim not in dims), None)
    if x.partition.owner is None or other is None or x.shape.numel() == 0:
        return None
    return Placement(other, x.partition.mesh.held_by(x.partition.owner, x.shape[other]))


@rule("flip")
def flip(func: TensorFunction, input: TensorSpec, dims: Dims) -> Plan:
    return along_other_dims(func, input, dims)


@rule("diff")
def diff(
    func: TensorFunction,
    input: TensorSpec,
    n: int = 1,
    dim: int = -1,
    prepend: TensorSpec | None = None,
    append: TensorSpec | None = None,
) -> Plan:
    tensors = [each for each in (input, prepend, append) if each is not None]
    x = first_sharded(*tensors)
    if x is None or n == 0:
        return None
    dims = dims_of(x, dim)
    if dims is None or dims == [x.shard_dim]:
        return None
    if not all(has_rows_of(x, each) for each in tensors):
        return None
    return row_by_row(func, x, tensors)


@rule("cosine_similarity")
def cosine_similarity(func: TensorFunction, x1: TensorSpec, x2: TensorSpec, dim: int = 1, eps: float = 1e-8) -> Plan:
    x = first_sharded(x1, x2)
    plan = along_other_dims(func, x, dim, keepdim=False)
    if x is None or plan is None or x1.shape != x2.shape:
        return None
    placement = plan.inputs[x]
    return plan._replace(inputs={x1: placement, x2: placement})
