"""Scaled dot-product attention."""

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
from lockstep.sharding.mesh import Mesh
from lockstep.sharding.plans import Plan, Rewrite, TensorSpec
from lockstep.sharding.rules.pointwise import pointwise
from lockstep.sharding.rules.table import first_sharded, rule
from lockstep.sharding.tensor import Sharded, from_local

LANES = 32  # counts that flash attention takes for each head


class _Inputs(NamedTuple):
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
    func: Callable,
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
    if x is None or x.ndim - x.shard_dim < 3 + enable_gqa or not query.ndim == key.ndim == value.ndim:
        return None
    if not dropout_p:
        return pointwise(func, query, key, value, attn_mask)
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
    kind = x.device.type
    is_cast = torch.is_autocast_enabled(kind) and x.is_floating_point() and x.dtype != torch.float64
    return x.to(torch.get_autocast_dtype(kind)) if is_cast else x


def _by_formula(inputs: _Inputs, options: _Options) -> Tensor:
    """In at least float32."""
    query, key, value, mask = inputs
    wide = torch.promote_types(query.dtype, torch.float32)
    if options.enable_gqa:
        key, value = (each.repeat_interleave(query.shape[-3] // each.shape[-3], -3) for each in (key, value))
    scale = query.shape[-1] ** -0.5 if options.scale is None else options.scale
    scores = (query.to(wide) * scale) @ key.to(wide).mT
    if options.is_causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=query.device).tril()
    if mask is not None:
        scores = scores + (torch.where(mask, 0.0, -torch.inf).to(wide) if mask.dtype == torch.bool else mask)
    weights = torch.dropout(torch._safe_softmax(scores, -1), options.dropout_p, True)
    return (weights @ value.to(wide)).to(query.dtype)


def _on_gpu(inputs: _Inputs, options: _Options) -> Tensor:
    """Each shard runs the kernel that the whole would get. See Note [A shard's own draws]."""
    x = next(each for each in inputs if isinstance(each, Sharded))
    partition = x.partition
    mesh = partition.mesh
    mesh.sync.check_unsealed()  # a compiled segment would not move the generator
    has_rows = all(each.ndim == 4 and len(each) == partition.length for each in inputs[:3])
    if not (x.is_cuda and has_rows and (x.ndim, x.shard_dim) == (4, 0) and partition.in_order and partition.fewest):
        return NotImplemented
    backend = SDPBackend(torch._fused_sdp_choice(*inputs.map(_stand_in), **options._asdict()))
    if backend == SDPBackend.MATH and not torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed():
        return _by_formula(inputs, options)
    if backend not in (SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION):
        return NotImplemented  # how cuDNN draws is not known
    if not _is_reachable(mesh, backend, inputs, options):
        return NotImplemented

    columns = []
    for each in inputs:
        is_split = each is not None and each.ndim == 4 and len(each) > 1
        columns.append(local_shards_of(each, 0 if is_split else None, partition) or [None] * len(mesh.local_ids))
    source = own_draws.generator_of(x.device)
    shards = [
        _attend(backend, _Inputs(*own), options, start, source)
        for start, *own in zip(partition.starts, *columns, strict=True)
    ]
    source.set_offset(source.get_offset() + _counts_for(backend, inputs, partition.length))
    order = (0, 1, 2, 3) if shards[0].stride(1) > shards[0].stride(2) else (0, 2, 1, 3)
    return from_local(shards, 0, partition, order)


def _stand_in(x: Tensor) -> Tensor:
    """Of the whole's shape, since that has a say in the choice of a kernel."""
    if not isinstance(x, Sharded):
        return x
    shard = x.local_shards[0]
    return shard.new_empty(x.shape[-1], requires_grad=x.requires_grad).expand(x.shape)


def _counts_per_row(backend: SDPBackend, inputs: _Inputs) -> int:
    _, heads, queries, _ = inputs.query.shape
    return heads * (LANES if backend == SDPBackend.FLASH_ATTENTION else queries * inputs.key.shape[2])


def _counts_for(backend: SDPBackend, inputs: _Inputs, rows: int) -> int:
    return WORDS * math.ceil(rows * _counts_per_row(backend, inputs) / WORDS)


def _attend(backend: SDPBackend, own: _Inputs, options: _Options, start: int, source: torch.Generator) -> Tensor:
    """For the rows from `start` on. The kernel saves the offset, so the backward pass has the same mask."""
    per_row = _counts_per_row(backend, own)
    # An offset is a multiple of four. If the shard's is not, rows of zeros lead up to it.
    extra = next(count for count in range(WORDS) if (start - count) * per_row % WORDS == 0)
    if extra:
        rows = len(own.query)
        own = own.map(
            lambda x: functional.pad(x[(None,) * (4 - x.ndim)].expand(rows, -1, -1, -1), (0,) * 6 + (extra, 0))
        )
    with own_draws.moved_on(source, (start - extra) * per_row, own.query.device), sdpa_kernel(backend):
        output = functional.scaled_dot_product_attention(*own, **options._asdict())
    return output[extra:] if extra else output


def _is_reachable(mesh: Mesh, backend: SDPBackend, inputs: _Inputs, options: _Options) -> bool:
    """Whether shards get the whole's mask from this kernel. All ranks find the same, since otherwise they gather."""
    heads = tuple((each.shape[1], each.shape[3]) for each in inputs[:3])
    key = (backend.name, inputs.query.dtype, heads, inputs.mask is None, options.is_causal, options.enable_gqa)
    verdicts = mesh.batch.model.verdicts
    if key not in verdicts:
        with own_draws.probing(inputs.query.device):
            own = all(_probe(backend, inputs, options, device) for device in dict.fromkeys(mesh.devices))
        verdicts[key] = all(mesh.sync.all_gather_object(own))
    return verdicts[key]


def _probe(backend: SDPBackend, like: _Inputs, options: _Options, device: torch.device) -> bool:
    """Compare the last two of seven short rows with the whole. The sizes are odd, so that padding would show."""
    rows, start, length = 7, 5, 37
    home = like.query.device

    def example(x: Tensor) -> Tensor:
        shape = torch.Size([rows, x.shape[1], length, x.shape[3]])
        return torch.arange(shape.numel(), device=home).sin().to(x.dtype).view(shape)

    mask = None if like.mask is None else torch.ones(rows, 1, length, length, dtype=torch.bool, device=home)
    inputs = _Inputs(example(like.query), example(like.key), example(like.value), mask)
    options = options._replace(dropout_p=0.25)
    source = own_draws.generator_of(home)
    end = source.get_offset() + _counts_for(backend, inputs, rows)
    try:
        own = _attend(backend, inputs.map(lambda x: x[start:].to(device)), options, start, source)
        with sdpa_kernel(backend):
            whole = functional.scaled_dot_product_attention(*inputs, **options._asdict())
    except RuntimeError:  # the kernel refuses the probe, or this device
        return False
    return source.get_offset() == end and torch.equal(own.to(home), whole[start:])
