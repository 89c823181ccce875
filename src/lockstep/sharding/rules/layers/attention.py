"""Scaled dot-product attention.

Each sample attends to itself alone, so without dropout a shard simply runs the kernel on its own rows. The rest of this
file is for dropout, whose mask must be the one that the whole batch would get:

- Where torch takes the plain formula, so do we, and the rule for `dropout` draws the mask.
- Flash attention and memory-efficient attention draw inside their kernels, from a range of the generator's offsets for
  each row. So a shard moves the generator on to its first row. See Note [A shard's own draws].
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from lockstep.sharding.communication.collectives import local_shards_of
from lockstep.sharding.draws import own_draws
from lockstep.sharding.draws.own_draws import WORDS
from lockstep.sharding.mesh import Mesh, Partition
from lockstep.sharding.plans import Plan, Rewrite, TensorSpec
from lockstep.sharding.rules.pointwise import pointwise
from lockstep.sharding.rules.table import TensorFunction, first_sharded, rule
from lockstep.sharding.tensor import Sharded, from_local

FLASH_OFFSETS_PER_HEAD = 32


class _Inputs(NamedTuple):
    """In the fused kernels each is of shape (rows, heads, positions, features), and the mask broadcasts."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None

    def map(self, function: Callable[[Tensor], Tensor]) -> "_Inputs":
        mask = None if self.mask is None else function(self.mask)
        return _Inputs(function(self.query), function(self.key), function(self.value), mask)


class _Options(NamedTuple):
    dropout_p: float
    is_causal: bool
    scale: float | None
    enable_gqa: bool


@rule("scaled_dot_product_attention")
def attention(
    func: TensorFunction,
    query: TensorSpec,
    key: TensorSpec,
    value: TensorSpec,
    attn_mask: TensorSpec | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Plan:
    x = first_sharded(query, key, value, attn_mask)
    inner_dims = 3 if enable_gqa else 2  # positions and features, and the heads too if those share their keys
    if x is None or x.shard_dim >= x.ndim - inner_dims or not query.ndim == key.ndim == value.ndim:
        return None
    if not dropout_p:
        return pointwise(func, query, key, value, attn_mask)  # the leading dimensions broadcast in the same way
    return Rewrite(partial(_with_dropout, _Options(dropout_p, is_causal, scale, enable_gqa)))


def _with_dropout(
    options: _Options,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *_: object,
    **__: object,
) -> Tensor:
    inputs = _Inputs(query, key, value, attn_mask).map(_as_autocast_would)
    with torch.autocast(query.device.type, enabled=False):
        if query.is_cpu:  # where torch takes the plain formula too
            return _by_formula(inputs, options)
        return _on_gpu(inputs, options)


def _as_autocast_would(x: Tensor) -> Tensor:
    device_type = x.device.type
    if torch.is_autocast_enabled(device_type) and x.is_floating_point() and x.dtype != torch.float64:
        return x.to(torch.get_autocast_dtype(device_type))
    return x


def _by_formula(inputs: _Inputs, options: _Options) -> Tensor:
    """The steps of torch's math backend, on sharded tensors. Like it, they compute in at least float32."""
    query, key, value, mask = inputs
    wide_dtype = torch.promote_types(query.dtype, torch.float32)
    if options.enable_gqa:
        key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
        value = value.repeat_interleave(query.shape[-3] // value.shape[-3], -3)
    scale = options.scale
    if scale is None:
        scale = query.shape[-1] ** -0.5
    scores = (query.to(wide_dtype) * scale) @ key.to(wide_dtype).mT
    if options.is_causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=query.device).tril()
    if mask is not None:
        if mask.dtype == torch.bool:
            mask = torch.where(mask, 0.0, -torch.inf).to(wide_dtype)
        scores = scores + mask
    weights = torch.dropout(torch._safe_softmax(scores, -1), options.dropout_p, True)
    return (weights @ value.to(wide_dtype)).to(query.dtype)


def _on_gpu(inputs: _Inputs, options: _Options) -> Tensor:
    """Run on each shard the kernel that the whole would get. NotImplemented if that would not give the whole's mask."""
    x = next(each for each in inputs if isinstance(each, Sharded))
    partition = x.partition
    mesh = partition.mesh
    mesh.sync.check_unsealed()  # a compiled segment would not move the generator
    if not all(each.ndim == 4 and len(each) == partition.length for each in inputs[:3]):
        return NotImplemented
    if not x.is_cuda or x.ndim != 4 or x.shard_dim != 0 or not partition.in_order or partition.min_extent == 0:
        return NotImplemented

    backend = SDPBackend(torch._fused_sdp_choice(*inputs.map(_with_whole_shape), **options._asdict()))
    if backend == SDPBackend.MATH and not torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed():
        return _by_formula(inputs, options)
    if backend not in (SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION):
        return NotImplemented  # how cuDNN draws is not known
    if not _draws_as_expected(mesh, backend, inputs, options):
        return NotImplemented

    local_inputs = _local_inputs(inputs, partition)
    generator = own_draws.generator_of(x.device)
    shards = []
    for first_row, of_shard in zip(partition.starts, local_inputs, strict=True):
        shards.append(_attend(backend, of_shard, options, first_row, generator))
    generator.set_offset(generator.get_offset() + _offsets_of_whole(backend, inputs, partition.length))
    has_heads_first_in_memory = shards[0].stride(1) > shards[0].stride(2)
    order = (0, 1, 2, 3) if has_heads_first_in_memory else (0, 2, 1, 3)
    return from_local(shards, 0, partition, order)


def _with_whole_shape(x: Tensor) -> Tensor:
    """A plain tensor of the whole's shape and next to no memory. The shape has a say in torch's choice of a kernel."""
    if not isinstance(x, Sharded):
        return x
    shard = x.local_shards[0]
    return shard.new_empty(x.shape[-1], requires_grad=x.requires_grad).expand(x.shape)


def _local_inputs(inputs: _Inputs, partition: Partition) -> list[_Inputs]:
    """The inputs of each local shard. Each gets all of a mask that has no row for each sample."""

    def shards_of(x: Tensor) -> list[Tensor]:
        has_rows = x.ndim == 4 and len(x) > 1
        return local_shards_of(x, 0 if has_rows else None, partition)

    queries = shards_of(inputs.query)
    keys = shards_of(inputs.key)
    values = shards_of(inputs.value)
    masks = [None] * len(queries) if inputs.mask is None else shards_of(inputs.mask)
    return list(map(_Inputs, queries, keys, values, masks))


def _offsets_per_row(backend: SDPBackend, inputs: _Inputs) -> int:
    """How far one row of the batch moves the generator's offset."""
    _, heads, queries, _ = inputs.query.shape
    if backend == SDPBackend.FLASH_ATTENTION:
        return heads * FLASH_OFFSETS_PER_HEAD
    return heads * queries * inputs.key.shape[2]


def _offsets_of_whole(backend: SDPBackend, inputs: _Inputs, rows: int) -> int:
    """How far the call on all rows moves the offset, which is always a multiple of `WORDS`."""
    return WORDS * math.ceil(rows * _offsets_per_row(backend, inputs) / WORDS)


def _attend(
    backend: SDPBackend, inputs: _Inputs, options: _Options, first_row: int, generator: torch.Generator
) -> Tensor:
    """Attention for one shard's `inputs`, with the mask that the whole has from `first_row` on.

    The kernel saves the offset, so the backward pass has the same mask.
    """
    per_row = _offsets_per_row(backend, inputs)
    # An offset must be a multiple of `WORDS`. If the first row's is not, start earlier, with rows of zeros.
    padding = next(count for count in range(WORDS) if (first_row - count) * per_row % WORDS == 0)
    if padding:
        inputs = inputs.map(partial(_with_rows_in_front, padding, len(inputs.query)))
    with own_draws.moved_on(generator, (first_row - padding) * per_row, inputs.query.device), sdpa_kernel(backend):
        output = functional.scaled_dot_product_attention(*inputs, **options._asdict())
    return output[padding:] if padding else output


def _with_rows_in_front(padding: int, rows: int, x: Tensor) -> Tensor:
    """`x` after `padding` rows of zeros. A mask that broadcasts first gets four dimensions and `rows` rows."""
    missing_dims = (None,) * (4 - x.ndim)
    expanded = x[missing_dims].expand(rows, -1, -1, -1)
    return functional.pad(expanded, (0, 0, 0, 0, 0, 0, padding, 0))


def _draws_as_expected(mesh: Mesh, backend: SDPBackend, inputs: _Inputs, options: _Options) -> bool:
    """Whether shards get the whole's mask from this kernel. It is tried once in a run for each kind of call.

    The ranks agree on the answer, since they must all gather if one has to.
    """
    head_shapes = tuple((each.shape[1], each.shape[3]) for each in inputs[:3])
    key = (backend.name, inputs.query.dtype, head_shapes, inputs.mask is None, options.is_causal, options.enable_gqa)
    verdicts = mesh.batch.model.verdicts
    if key not in verdicts:
        with own_draws.probing(inputs.query.device):
            works_here = all(_probe(backend, inputs, options, device) for device in dict.fromkeys(mesh.devices))
        verdicts[key] = all(mesh.sync.all_gather_object(works_here))
    return verdicts[key]


def _probe(backend: SDPBackend, like: _Inputs, options: _Options, device: torch.device) -> bool:
    """Whether the last rows of a small batch, run as a shard on `device`, equal those of the whole."""
    # The sizes are odd, so that any padding in the kernel would show.
    rows = 7
    first_row = 5
    length = 37
    main_device = like.query.device

    def example(x: Tensor) -> Tensor:
        shape = torch.Size([rows, x.shape[1], length, x.shape[3]])
        return torch.arange(shape.numel(), device=main_device).sin().to(x.dtype).view(shape)

    mask = None
    if like.mask is not None:
        mask = torch.ones(rows, 1, length, length, dtype=torch.bool, device=main_device)
    inputs = _Inputs(example(like.query), example(like.key), example(like.value), mask)
    options = options._replace(dropout_p=0.25)
    generator = own_draws.generator_of(main_device)
    expected_offset = generator.get_offset() + _offsets_of_whole(backend, inputs, rows)
    try:
        last_rows = inputs.map(lambda x: x[first_row:].to(device))
        of_shard = _attend(backend, last_rows, options, first_row, generator)
        with sdpa_kernel(backend):
            of_whole = functional.scaled_dot_product_attention(*inputs, **options._asdict())
    except RuntimeError:  # the kernel refuses the probe, or this device
        return False
    return generator.get_offset() == expected_offset and torch.equal(of_shard.to(main_device), of_whole[first_row:])
