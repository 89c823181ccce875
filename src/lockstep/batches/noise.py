"""Noise that belongs to a sample, and not to its place in a batch."""

import dataclasses
import sys
from types import FrameType
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor

from lockstep.batches.randomness import derive, keyed_normal
from lockstep.sharding import batch_state
from lockstep.sharding.batch_state import Samples
from lockstep.sharding.tensor import Sharded, from_local


def randn_like(rows: Tensor) -> Tensor:
    """Normal noise for a tensor with one row per sample. A sample's noise does not depend on its neighbours.

    In training the noise is new at every step. In evaluation it is the same in every epoch.
    """
    return _keyed_like(rows)


@torch.compiler.disable
def _keyed_like(rows: Tensor) -> Tensor:
    context = _context()
    if context is None:
        return torch.randn_like(rows)
    indices = context.indices
    if len(rows) != len(indices):
        raise ValueError(f"lockstep.randn_like needs one row per sample: {len(indices)}, not {len(rows)}")
    context.draws += 1
    seed = derive(context.seed, context.draws)

    def noise(own: list[int], like: Tensor) -> Tensor:
        return keyed_normal(seed, own, like.shape[1:].numel(), like.dtype, like.device).view(like.shape)

    if (
        type(rows) is not Sharded
        or rows.shard_dim
        or not rows.partition.in_order
        or not rows.partition.mesh.batch.in_step
    ):
        return noise(indices, rows)
    parts = [
        noise(indices[at : at + len(part)], part)
        for at, part in zip(rows.partition.starts, rows.local_shards, strict=True)
    ]
    rows.partition.mesh.sync.begin_op(seed)
    return from_local(parts, 0, rows.partition, range(rows.ndim))


def _context() -> Samples | None:
    """Activation checkpointing runs a function again in the backward pass, which must draw what the first run drew.

    So the count of draws at the function's start is kept on torch's record of that call, which both runs can reach.
    """
    context, frame, calls = batch_state.samples, sys._getframe(), []
    while frame := frame.f_back:  # type: ignore[assignment]
        if frame.f_globals is vars(torch.utils.checkpoint) and (record := _record(frame)) is not None:
            calls.append((frame, vars(record)))
    for frame, record in reversed(calls):
        if frame.f_code.co_name in ("backward", "unpack_hook") and "lockstep_start" in record:
            if record.get("lockstep_run") != (run := torch._C._current_graph_task_id()):
                record.update(lockstep_run=run, lockstep_again=dataclasses.replace(record["lockstep_start"]))
            context = record["lockstep_again"]
        elif context is not None:
            record.setdefault("lockstep_start", dataclasses.replace(context))
    return context


def _record(frame: FrameType) -> Any:
    """The names are torch's own, for its two kinds of checkpoint. A test fails if they change."""
    names = frame.f_locals
    if "gen" in names:
        return names["gen"].gi_frame.f_locals["new_frame"]
    return names.get("frame") if frame.f_code.co_name == "unpack_hook" else names.get("ctx")
