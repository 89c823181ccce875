"""Noise that belongs to a sample, and not to its place in a batch."""

import dataclasses
import sys
from types import FrameType
from typing import Protocol

import torch
import torch.utils.checkpoint
from torch import Tensor

from lockstep.batches.randomness import derive, keyed_normal
from lockstep.sharding import batch_state
from lockstep.sharding.batch_state import Samples
from lockstep.sharding.tensor import Sharded, from_local


def randn_like(rows: Tensor) -> Tensor:
    """Return normal noise for a tensor with one row per sample. A sample's noise does not depend on the others.

    In training the noise is new at every step. In evaluation it is the same in every epoch.
    """
    return _keyed_like(rows)


@torch.compiler.disable
def _keyed_like(rows: Tensor) -> Tensor:
    samples = _current_samples()
    if samples is None:  # outside a step, or the loader does not tell which samples a batch has
        return torch.randn_like(rows)
    indices = samples.indices
    if len(rows) != len(indices):
        raise ValueError(f"lockstep.randn_like needs one row per sample: {len(indices)}, not {len(rows)}")
    samples.draws += 1
    seed = derive(samples.seed, samples.draws)

    if type(rows) is not Sharded or not _has_rows_on_shards(rows):
        return _noise(seed, indices, rows)
    local_shards = []
    for start, shard in zip(rows.partition.starts, rows.local_shards, strict=True):
        local_shards.append(_noise(seed, indices[start : start + len(shard)], shard))
    rows.partition.mesh.sync.begin_op(seed)
    return from_local(local_shards, 0, rows.partition, range(rows.ndim))


def _has_rows_on_shards(x: Sharded) -> bool:
    """Whether each shard holds a run of consecutive samples, and may draw their noise by itself."""
    return x.shard_dim == 0 and x.partition.in_order and x.partition.mesh.batch.in_step


def _noise(seed: int, indices: list[int], like: Tensor) -> Tensor:
    return keyed_normal(seed, indices, like.shape[1:].numel(), like.dtype, like.device).view(like.shape)


def _current_samples() -> Samples | None:
    """Return the samples of the running step, with the right count of draws.

    Activation checkpointing runs a function again in the backward pass, which must draw what the first run drew. So the
    count at the function's start is kept on torch's record of that call, which both runs can reach.
    """
    samples = batch_state.samples
    for frame, record in reversed(_checkpointed_calls()):
        is_recomputing = frame.f_code.co_name in ("backward", "unpack_hook")
        if is_recomputing and hasattr(record, "lockstep_start"):
            backward_pass = torch._C._current_graph_task_id()
            if getattr(record, "lockstep_pass", None) != backward_pass:  # each pass recomputes from the start
                record.lockstep_pass = backward_pass
                record.lockstep_recomputing = dataclasses.replace(record.lockstep_start)
            samples = record.lockstep_recomputing
        elif samples is not None and not hasattr(record, "lockstep_start"):
            record.lockstep_start = dataclasses.replace(samples)
    return samples


class _Record(Protocol):
    """torch's record of one checkpointed call, with the attributes that we add to it."""

    lockstep_start: Samples  # a copy, from when the first run first drew
    lockstep_recomputing: Samples  # the copy that counts the draws of the run in the backward pass
    lockstep_pass: int  # the id of that backward pass


def _checkpointed_calls() -> list[tuple[FrameType, _Record]]:
    """Return the frames of torch.utils.checkpoint on the stack, the innermost first, each with its record."""
    calls = []
    frame = sys._getframe().f_back
    while frame is not None:
        if frame.f_globals is vars(torch.utils.checkpoint):
            record = _record_in(frame)
            if record is not None:
                calls.append((frame, record))
        frame = frame.f_back
    return calls


def _record_in(frame: FrameType) -> _Record | None:
    """The names are torch's own. A test fails if they change."""
    names = frame.f_locals
    if "gen" in names:  # the first run, with use_reentrant=False
        return names["gen"].gi_frame.f_locals["new_frame"]
    if frame.f_code.co_name == "unpack_hook":  # its second run
        return names.get("frame")
    return names.get("ctx")  # either run, with use_reentrant=True
