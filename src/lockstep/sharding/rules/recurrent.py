"""RNNs, their cells and packed sequences."""

from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep.sharding.communication.collectives import for_each_shard, full_tensor, local_shards_of, replicate
from lockstep.sharding.draws import rnn_dropout
from lockstep.sharding.draws.rnn_dropout import Call, State
from lockstep.sharding.mesh import Partition
from lockstep.sharding.rules.table import rewrite
from lockstep.sharding.tensor import LocalShards, Sharded, from_local


def _states(state: State, shard_dim: int, partition: Partition) -> LocalShards:
    if isinstance(state, Tensor):
        return local_shards_of(state, shard_dim, partition)
    return LocalShards(zip(*[local_shards_of(each, shard_dim, partition) for each in state], strict=True))


@rewrite(" ".join(rnn_dropout.NAMES))
def recurrent(func: Callable, input: Tensor, *args: object) -> tuple[Tensor, ...]:
    call = Call.of(input, *args)
    if not isinstance(input, Sharded) or not input.partition.fewest:
        return NotImplemented
    if call.has_dropout:
        return rnn_dropout.layer_by_layer(func, call) if input.is_cpu else NotImplemented
    if call.batch_sizes is None:
        sequences = _Sequences(input.partition, None) if input.shard_dim == int(not call.batch_first) else None
    else:
        sequences = _unpacked(input, call.batch_sizes)
    if sequences is None:
        return NotImplemented

    partition = sequences.partition
    states = _states(call.state, 1, partition)
    weights = [replicate(partition.mesh, full_tensor(weight)) for weight in call.weights]
    results = []
    for at, shard in enumerate(input.local_shards):
        own = call._replace(input=shard, state=states[at], weights=[copies[at] for copies in weights])
        if sequences.batch_sizes is not None:
            own = own._replace(batch_sizes=sequences.batch_sizes[at])
        results.append(func(*own.arguments))
    outputs, *ends = map(list, zip(*results, strict=True))
    order = (1, 0, 2) if call.batch_first else range(input.ndim)
    output = from_local(outputs, input.shard_dim, input.partition, order)
    return output, *(from_local(end, 1, partition, range(3)) for end in ends)


@rewrite("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
def cell(func: Callable, input: Tensor, state: State, *weights: Tensor | None) -> Tensor | tuple[Tensor, ...]:
    tensors = [input, state] if isinstance(state, Tensor) else [input, *state]
    x = next((each for each in tensors if isinstance(each, Sharded)), None)
    if x is None or x.shard_dim != 0 or any(len(each) != len(x) for each in tensors) or not x.partition.fewest:
        return NotImplemented
    inputs = local_shards_of(input, 0, x.partition)
    results = for_each_shard(x.partition.mesh, func, inputs, _states(state, 0, x.partition), *weights)
    if isinstance(state, Tensor):
        return from_local(results, 0, x.partition)
    return tuple(from_local(list(shards), 0, x.partition) for shards in zip(*results, strict=True))


# A packed sequence has, for each time, the rows that still go on. A shard is the packing of its own sequences.


class _Sequences(NamedTuple):
    partition: Partition
    batch_sizes: LocalShards | None  # of each local shard, if they are packed


@rewrite("_pack_padded_sequence")
def pack(func: Callable, input: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    if not isinstance(input, Sharded) or input.shard_dim != int(not batch_first) or not input.partition.fewest:
        return NotImplemented
    lengths = full_tensor(lengths)
    partition = input.partition
    _, sizes = func(torch.empty(input.shape[:2], device="cpu"), lengths, batch_first)  # which checks the lengths too
    shards = [
        func(shard, own, batch_first)[0]
        for shard, own in zip(input.local_shards, partition.local_slices(lengths, 0), strict=True)
    ]
    packed = partition.mesh.owned_by([owner for size in sizes.tolist() for owner in partition.owners[:size]])
    return from_local(shards, 0, packed, range(input.ndim - 1)), sizes


def _unpacked(data: Sharded, sizes: Tensor) -> _Sequences | None:
    """None if a sequence lies on several shards, or a shard has none."""
    if data.shard_dim != 0:
        return None
    mesh = data.partition.mesh
    counts = sizes.tolist()
    owners = data.partition.owners
    first = owners[: counts[0]]
    starts = accumulate(counts, initial=0)
    if any(owners[at : at + count] != first[:count] for at, count in zip(starts, counts, strict=False)):
        return None
    own_sizes = LocalShards()
    for shard_id in mesh.local_ids:
        own = [first[:count].count(shard_id) for count in counts]
        own_sizes.append(sizes.new_tensor([count for count in own if count]))
    partition = mesh.owned_by(first)
    return _Sequences(partition, own_sizes) if partition.fewest else None


@rewrite("_pad_packed_sequence")
def unpack(
    func: Callable, data: Tensor, sizes: Tensor, batch_first: bool, padding: float, total_length: int
) -> tuple[Tensor, Tensor]:
    if not isinstance(data, Sharded) or (sequences := _unpacked(data, sizes)) is None:
        return NotImplemented
    partition = sequences.partition
    options = (batch_first, padding, total_length if total_length > 0 else len(sizes))
    results = for_each_shard(partition.mesh, func, data.local_shards, sequences.batch_sizes, *options)
    order = [1, 0, *range(2, data.ndim + 1)] if batch_first else range(data.ndim + 1)
    lengths = (sizes[:, None] > torch.arange(partition.length, device="cpu")).sum(0)
    return from_local([padded for padded, _ in results], int(not batch_first), partition, order), lengths
