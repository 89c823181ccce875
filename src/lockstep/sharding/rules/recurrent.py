"""RNNs, their cells and packed sequences."""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from lockstep.sharding.collectives import for_each_shard, full_tensor, local_shards_of, replicate
from lockstep.sharding.mesh import Partition
from lockstep.sharding.rules.table import first_sharded, rule
from lockstep.sharding.tensor import LocalShards, Sharded, from_local


def _states(state: Any, shard_dim: int, partition: Partition) -> LocalShards:
    """An LSTM has two, and the others one."""
    if isinstance(state, Tensor):
        return local_shards_of(state, shard_dim, partition)
    return LocalShards(zip(*[local_shards_of(each, shard_dim, partition) for each in state], strict=True))


def _weights(weights: list[Tensor], partition: Partition) -> LocalShards:
    return LocalShards(map(list, zip(*[replicate(partition.mesh, weight) for weight in weights], strict=True)))


@rule("lstm gru rnn_tanh rnn_relu")
def recurrent(func: Any, input: Any, *args: Any) -> Any:
    if type(input) is not Sharded or not input.partition.fewest:
        return NotImplemented
    if type(args[2]) is not bool:
        return _packed(func, input, *args)
    state, weights, has_biases, layers, dropout, train, both_ways, batch_first = args
    shard_dim, partition = 0 if batch_first else 1, input.partition
    if input.shard_dim != shard_dim:
        return NotImplemented
    if dropout and train and layers > 1:
        # cuDNN draws the masks inside its kernel. A CPU draws them between the layers, with time first.
        return _layer_by_layer(func, input, *args) if input.is_cpu else NotImplemented
    settings = has_biases, layers, dropout, train, both_ways, batch_first
    results = for_each_shard(
        partition.mesh, func, input.local_shards, _states(state, 1, partition), _weights(weights, partition), *settings
    )
    output, *ends = map(list, zip(*results, strict=True))
    order = (1, 0, 2) if batch_first else range(3)
    return from_local(output, shard_dim, partition, order), *(from_local(end, 1, partition, range(3)) for end in ends)


def _layer_by_layer(func: Any, x: Tensor, state: Any, weights: list, *settings: Any) -> tuple:
    has_biases, layers, dropout, _, both_ways, batch_first = settings
    x, count, ends = x.transpose(0, 1) if batch_first else x, len(weights) // layers, []
    for at in range(layers):
        own = state.chunk(layers)[at] if isinstance(state, Tensor) else [each.chunk(layers)[at] for each in state]
        x = torch.dropout(x, dropout, True) if at else x
        x, *end = func(x, own, weights[at * count : (at + 1) * count], has_biases, 1, 0.0, True, both_ways, False)
        ends.append(end)
    return x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*ends, strict=True))


@rule("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
def cell(func: Any, input: Tensor, state: Any, *weights: Any) -> Any:
    states = [state] if isinstance(state, Tensor) else state
    x = first_sharded(input, *states)
    if x is None or x.shard_dim != 0 or any(len(each) != len(x) for each in (input, *states)) or not x.partition.fewest:
        return NotImplemented
    results = for_each_shard(
        x.partition.mesh, func, local_shards_of(input, 0, x.partition), _states(state, 0, x.partition), *weights
    )
    if isinstance(state, Tensor):
        return from_local(results, 0, x.partition)
    return tuple(from_local(list(shards), 0, x.partition) for shards in zip(*results, strict=True))


# A packed sequence has, for each time, the rows that still go on. A shard is the packing of its own sequences.


@rule("_pack_padded_sequence")
def pack(func: Any, input: Any, lengths: Tensor, batch_first: bool) -> Any:
    if type(input) is not Sharded or input.shard_dim != (not batch_first) or not input.partition.fewest:
        return NotImplemented
    lengths, partition = full_tensor(lengths), input.partition
    _, sizes = func(torch.empty(input.shape[:2], device="cpu"), lengths, batch_first)  # which checks the lengths too
    shards = [
        func(shard, own, batch_first)[0]
        for shard, own in zip(input.local_shards, partition.local_slices(lengths, 0), strict=True)
    ]
    packed = partition.mesh.owned_by([owner for size in sizes.tolist() for owner in partition.owners[:size]])
    return from_local(shards, 0, packed, range(input.ndim - 1)), sizes


def _sequences(data: Any, sizes: Tensor) -> tuple[Partition, LocalShards] | None:
    """The sequences' partition, and each shard's own `batch_sizes`. None if a sequence lies on several shards."""
    if type(data) is not Sharded or data.shard_dim != 0:
        return None
    counts, owners, mesh = sizes.tolist(), data.partition.owners, data.partition.mesh
    first = owners[: counts[0]]
    starts = accumulate(counts, initial=0)
    if any(owners[at : at + count] != first[:count] for at, count in zip(starts, counts, strict=False)):
        return None
    own = [[n for count in counts if (n := first[:count].count(shard_id))] for shard_id in mesh.local_ids]
    partition = mesh.owned_by(first)
    return (partition, LocalShards(map(sizes.new_tensor, own))) if partition.fewest else None


def _packed(func: Any, data: Sharded, sizes: Tensor, state: Any, weights: list, *settings: Any) -> Any:
    _, layers, dropout, train, _ = settings
    if (dropout and train and layers > 1) or (found := _sequences(data, sizes)) is None:
        return NotImplemented
    partition, own = found
    results = for_each_shard(
        partition.mesh,
        func,
        data.local_shards,
        own,
        _states(state, 1, partition),
        _weights(weights, partition),
        *settings,
    )
    output, *ends = map(list, zip(*results, strict=True))
    return from_local(output, 0, data.partition, range(2)), *(from_local(end, 1, partition, range(3)) for end in ends)


@rule("_pad_packed_sequence")
def unpack(func: Any, data: Any, sizes: Tensor, batch_first: bool, padding: Any, total_length: int) -> Any:
    if (found := _sequences(data, sizes)) is None:
        return NotImplemented
    partition, own = found
    total_length = total_length if total_length > 0 else len(sizes)
    shards = [
        func(shard, each, batch_first, padding, total_length)[0]
        for shard, each in zip(data.local_shards, own, strict=True)
    ]
    order = [1, 0, *range(2, data.ndim + 1)] if batch_first else range(data.ndim + 1)
    lengths = (sizes[:, None] > torch.arange(partition.length, device="cpu")).sum(0)
    return from_local(shards, int(not batch_first), partition, order), lengths
