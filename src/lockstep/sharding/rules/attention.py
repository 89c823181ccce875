"""Scaled dot-product attention."""

from typing import Any

import torch
from torch import Tensor

from lockstep.sharding.rules.pointwise import pointwise
from lockstep.sharding.rules.table import first_sharded, rule


@rule("scaled_dot_product_attention")
def attention(
    func: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    x = first_sharded(query, key, value, attn_mask)
    if x.ndim - x.shard_dim < 3 + enable_gqa or not query.ndim == key.ndim == value.ndim:
        return NotImplemented
    if not dropout_p:
        return pointwise(func, query, key, value, attn_mask, 0.0, is_causal, scale=scale, enable_gqa=enable_gqa)
    if not x.is_cpu:  # a fused kernel draws by the position in the whole batch
        return NotImplemented

    # With dropout, a CPU takes the plain formula, in at least float32.
    kind = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") and query.itemsize < 8 else query.dtype
    wide = torch.promote_types(kind, torch.float32)
    with torch.autocast("cpu", enabled=False):
        query, key, value = (each.to(kind).to(wide) for each in (query, key, value))
        if enable_gqa:
            key, value = (each.repeat_interleave(query.shape[-3] // each.shape[-3], -3) for each in (key, value))
        scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
        if is_causal:
            attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
        if attn_mask is not None:
            is_flags = attn_mask.dtype == torch.bool
            scores = scores + (torch.where(attn_mask, 0.0, -torch.inf).to(wide) if is_flags else attn_mask)
        return (torch.dropout(torch._safe_softmax(scores, -1), dropout_p, True) @ value).to(kind)
