"""RNNs, their cells and packed sequences.

Each shard runs the recurrence on its own sequences, with their part of the state and all of the weights.

A packed sequence has, for each time step, a row of every sequence that still goes on, and `batch_sizes` counts those.
Its shard is the packing of that shard's own sequences, so it has `batch_sizes` of its own.
"""

from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep.sharding.communication.collectives import for_each_shard, full_tensor, local_shards_of, replicate
from lockstep.sharding.draws import rnn_dropout
from lockstep.sharding.draws.rnn_dropout import RnnCall, State
from lockstep.sharding.mesh import Partition
from lockstep.sharding.rules.table import TensorFunction, rewrite
from lockstep.sharding.tensor import LocalShards, Sharded, from_local

TupleFunction = Callable[..., tuple[Tensor, ...]]


class _Sequences(NamedTuple):
    """Which shard has each sequence."""

    partition: Partition
    batch_sizes: LocalShards | None  # of each local shard, if the sequences are packed


def _batch_dim(batch_first: bool) -> int:
    return 0 if batch_first else 1


def _local_states(state: State, shard_dim: int, partition: Partition) -> LocalShards:
    """Each local shard's state: a tensor, or an LSTM's pair of tensors."""
    if isinstance(state, Tensor):
        return local_shards_of(state, shard_dim, partition)
    shards_by_tensor = [local_shards_of(each, shard_dim, partition) for each in state]
    return LocalShards(zip(*shards_by_tensor, strict=True))


@rewrite(" ".join(rnn_dropout.NAMES))
def rnn(func: TupleFunction, input: Tensor, *args: object) -> tuple[Tensor, ...]:
    """`torch.lstm` and its kin. Returns the output and the last states."""
    call = RnnCall.of(input, *args)
    if not isinstance(input, Sharded) or input.partition.min_extent == 0:
        return NotImplemented
    if call.has_dropout:  # a shard cannot repeat the kernel's draws. See rnn_dropout.py.
        return rnn_dropout.layer_by_layer(func, call) if input.is_cpu else NotImplemented

    sequences = None
    if call.batch_sizes is not None:
        sequences = _sequences_of_packed(input, call.batch_sizes)
    elif input.shard_dim == _batch_dim(call.batch_first):
        sequences = _Sequences(input.partition, None)
    if sequences is None:
        return NotImplemented

    partition = sequences.partition
    states = _local_states(call.state, 1, partition)  # a state has the layers first, and then the batch
    replicas_by_weight = [replicate(partition.mesh, full_tensor(weight)) for weight in call.weights]
    results = []
    for index, shard in enumerate(input.local_shards):
        weights = [replicas[index] for replicas in replicas_by_weight]
        local_call = call._replace(input=shard, state=states[index], weights=weights)
        if sequences.batch_sizes is not None:
            local_call = local_call._replace(batch_sizes=sequences.batch_sizes[index])
        results.append(func(*local_call.arguments))

    outputs, *last_states = map(list, zip(*results, strict=True))
    order = (1, 0, 2) if call.batch_first else range(input.ndim)  # in memory, torch's output has the time first
    output = from_local(outputs, input.shard_dim, input.partition, order)
    return output, *(from_local(shards, 1, partition, range(3)) for shards in last_states)


@rewrite("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
def cell(func: TensorFunction, input: Tensor, state: State, *weights: Tensor | None) -> State:
    tensors = [input, state] if isinstance(state, Tensor) else [input, *state]
    x = next((each for each in tensors if isinstance(each, Sharded)), None)
    if x is None or x.shard_dim != 0 or any(len(each) != len(x) for each in tensors) or x.partition.min_extent == 0:
        return NotImplemented
    inputs = local_shards_of(input, 0, x.partition)
    states = _local_states(state, 0, x.partition)
    results = for_each_shard(x.partition.mesh, func, inputs, states, *weights)
    if isinstance(state, Tensor):
        return from_local(results, 0, x.partition)
    return tuple(from_local(list(shards), 0, x.partition) for shards in zip(*results, strict=True))


@rewrite("_pack_padded_sequence")
def pack(func: TupleFunction, input: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    """Returns the packed rows, which are sharded, and the whole's `batch_sizes`."""
    if not isinstance(input, Sharded) or input.shard_dim != _batch_dim(batch_first) or input.partition.min_extent == 0:
        return NotImplemented
    lengths = full_tensor(lengths)
    partition = input.partition
    # Packing a tensor without features gives the whole's batch sizes, and checks the lengths.
    _, batch_sizes = func(torch.empty(input.shape[:2], device="cpu"), lengths, batch_first)
    shards = []
    for shard, local_lengths in zip(input.local_shards, partition.local_slices(lengths, 0), strict=True):
        packed, _ = func(shard, local_lengths, batch_first)
        shards.append(packed)
    owners = []
    for batch_size in batch_sizes.tolist():  # the sequences are sorted by length, so the first ones go on
        owners += partition.owners[:batch_size]
    return from_local(shards, 0, partition.mesh.owned_by(owners), range(input.ndim - 1)), batch_sizes


def _sequences_of_packed(data: Sharded, batch_sizes: Tensor) -> _Sequences | None:
    """Which shard has each sequence of packed rows. None if a sequence lies on several shards, or a shard has none."""
    if data.shard_dim != 0:
        return None
    mesh = data.partition.mesh
    sizes = batch_sizes.tolist()
    row_owners = data.partition.owners
    sequence_owners = row_owners[: sizes[0]]  # the first time step has a row of every sequence
    for start, size in zip(accumulate(sizes, initial=0), sizes, strict=False):
        if row_owners[start : start + size] != sequence_owners[:size]:
            return None

    local_batch_sizes = LocalShards()
    for shard_id in mesh.local_ids:
        local_sizes = [sequence_owners[:size].count(shard_id) for size in sizes]
        local_batch_sizes.append(batch_sizes.new_tensor([size for size in local_sizes if size > 0]))
    partition = mesh.owned_by(sequence_owners)
    if partition.min_extent == 0:
        return None
    return _Sequences(partition, local_batch_sizes)


@rewrite("_pad_packed_sequence")
def unpack(
    func: TupleFunction, data: Tensor, batch_sizes: Tensor, batch_first: bool, padding: float, total_length: int
) -> tuple[Tensor, Tensor]:
    """Returns the padded sequences, which are sharded, and the lengths of all."""
    if not isinstance(data, Sharded):
        return NotImplemented
    sequences = _sequences_of_packed(data, batch_sizes)
    if sequences is None:
        return NotImplemented
    partition = sequences.partition
    if total_length <= 0:  # every shard pads to the longest sequence of the whole, and not to its own
        total_length = len(batch_sizes)
    options = (batch_first, padding, total_length)
    results = for_each_shard(partition.mesh, func, data.local_shards, sequences.batch_sizes, *options)

    order = [1, 0, *range(2, data.ndim + 1)] if batch_first else range(data.ndim + 1)  # the time is first in memory
    lengths = (batch_sizes[:, None] > torch.arange(partition.length, device="cpu")).sum(0)
    return from_local([padded for padded, _ in results], _batch_dim(batch_first), partition, order), lengths
