"""RNNs, their cells and packed sequences."""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from lockstep.sharding.moves import each, parts_of, spread, whole
from lockstep.sharding.rules.table import first_sharded, rule
from lockstep.sharding.tensor import Parts, Sharded, sharded
from lockstep.sharding.world import Cut


def _states(state: Any, axis: int, cut: Cut) -> Parts:
    """An LSTM has two, and the others one."""
    if isinstance(state, Tensor):
        return parts_of(state, axis, cut)
    return Parts(zip(*[parts_of(each, axis, cut) for each in state], strict=True))


def _weights(weights: list[Tensor], cut: Cut) -> Parts:
    return Parts(map(list, zip(*[spread(cut.world, weight) for weight in weights], strict=True)))


@rule("lstm gru rnn_tanh rnn_relu")
def recurrent(func: Any, input: Any, *args: Any) -> Any:
    if type(input) is not Sharded or not input.cut.fewest:
        return NotImplemented
    if type(args[2]) is not bool:
        return _packed(func, input, *args)
    state, weights, has_biases, layers, dropout, train, both_ways, batch_first = args
    axis, cut = 0 if batch_first else 1, input.cut
    if input.axis != axis:
        return NotImplemented
    if dropout and train and layers > 1:
        # cuDNN draws the masks inside its kernel. A CPU draws them between the layers, with time first.
        return _layer_by_layer(func, input, *args) if input.is_cpu else NotImplemented
    settings = has_biases, layers, dropout, train, both_ways, batch_first
    results = each(cut.world, func, input.parts, _states(state, 1, cut), _weights(weights, cut), *settings)
    output, *ends = map(list, zip(*results, strict=True))
    order = (1, 0, 2) if batch_first else range(3)
    return sharded(output, axis, cut, order), *(sharded(end, 1, cut, range(3)) for end in ends)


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
    if x is None or x.axis != 0 or any(len(each) != len(x) for each in (input, *states)) or not x.cut.fewest:
        return NotImplemented
    results = each(x.cut.world, func, parts_of(input, 0, x.cut), _states(state, 0, x.cut), *weights)
    if isinstance(state, Tensor):
        return sharded(results, 0, x.cut)
    return tuple(sharded(list(parts), 0, x.cut) for parts in zip(*results, strict=True))


# A packed sequence has, for each time, the rows that still go on. A shard's part is the packing of its own sequences.


@rule("_pack_padded_sequence")
def pack(func: Any, input: Any, lengths: Tensor, batch_first: bool) -> Any:
    if type(input) is not Sharded or input.axis != (not batch_first) or not input.cut.fewest:
        return NotImplemented
    lengths, cut = whole(lengths), input.cut
    _, sizes = func(torch.empty(input.shape[:2], device="cpu"), lengths, batch_first)  # which checks the lengths too
    parts = [func(part, own, batch_first)[0] for part, own in zip(input.parts, cut.take(lengths, 0), strict=True)]
    packed = cut.world.owned_by([owner for size in sizes.tolist() for owner in cut.owners[:size]])
    return sharded(parts, 0, packed, range(input.ndim - 1)), sizes


def _sequences(data: Any, sizes: Tensor) -> tuple[Cut, Parts] | None:
    """The cut of the sequences, and each part's own `batch_sizes`. None if a sequence's rows lie on several shards."""
    if type(data) is not Sharded or data.axis != 0:
        return None
    counts, owners, world = sizes.tolist(), data.cut.owners, data.cut.world
    first = owners[: counts[0]]
    starts = accumulate(counts, initial=0)
    if any(owners[at : at + count] != first[:count] for at, count in zip(starts, counts, strict=False)):
        return None
    own = [[n for count in counts if (n := first[:count].count(shard))] for shard in world.mine]
    cut = world.owned_by(first)
    return (cut, Parts(map(sizes.new_tensor, own))) if cut.fewest else None


def _packed(func: Any, data: Sharded, sizes: Tensor, state: Any, weights: list, *settings: Any) -> Any:
    _, layers, dropout, train, _ = settings
    if (dropout and train and layers > 1) or (found := _sequences(data, sizes)) is None:
        return NotImplemented
    cut, own = found
    results = each(cut.world, func, data.parts, own, _states(state, 1, cut), _weights(weights, cut), *settings)
    output, *ends = map(list, zip(*results, strict=True))
    return sharded(output, 0, data.cut, range(2)), *(sharded(end, 1, cut, range(3)) for end in ends)


@rule("_pad_packed_sequence")
def unpack(func: Any, data: Any, sizes: Tensor, batch_first: bool, padding: Any, total_length: int) -> Any:
    if (found := _sequences(data, sizes)) is None:
        return NotImplemented
    cut, own = found
    total_length = total_length if total_length > 0 else len(sizes)
    parts = [
        func(part, each, batch_first, padding, total_length)[0] for part, each in zip(data.parts, own, strict=True)
    ]
    order = [1, 0, *range(2, data.ndim + 1)] if batch_first else range(data.ndim + 1)
    lengths = (sizes[:, None] > torch.arange(cut.length, device="cpu")).sum(0)
    return sharded(parts, int(not batch_first), cut, order), lengths
