"""Dropout between the layers of an RNN, as a call of its own.

cuDNN draws these masks inside its kernel, in a way that a shard cannot repeat. So in a step on a GPU such an RNN runs
layer by layer, on one device too. A CPU does so by itself.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep.patches import patch
from lockstep.sharding.draws.own_draws import thread_count

State = Tensor | Sequence[Tensor]  # an LSTM has two tensors, and the others one
RnnFunction = Callable[..., tuple[Tensor, ...]]  # returns the output and the last states

NAMES = ("lstm", "gru", "rnn_tanh", "rnn_relu")


class RnnCall(NamedTuple):
    """The arguments of `torch.lstm` and the other functions in `NAMES`, in either of their two forms.

    padded: (input, state, weights, has_biases, layers, dropout, train, bidirectional, batch_first)
    packed: (input, batch_sizes, state, weights, has_biases, layers, dropout, train, bidirectional)
    """

    input: Tensor
    batch_sizes: Tensor | None  # of a packed sequence
    state: State
    weights: Sequence[Tensor]
    has_biases: bool
    layers: int
    dropout: float
    train: bool
    bidirectional: bool
    batch_first: bool = False

    @classmethod
    def of(cls, input: Tensor, *args: object) -> "RnnCall":
        is_padded = type(args[2]) is bool  # it is `has_biases`, and not `weights`
        if is_padded:
            return cls._make((input, None, *args))
        return cls._make((input, *args, False))

    @property
    def arguments(self) -> tuple[object, ...]:
        """The arguments in the form that they came in."""
        if self.batch_sizes is None:
            return (self.input, *self[2:])
        return self[:-1]

    @property
    def has_dropout(self) -> bool:
        return bool(self.dropout) and self.train and self.layers > 1


def layer_by_layer(func: RnnFunction, call: RnnCall) -> tuple[Tensor, ...]:
    """The output and the last states, as `func` gives them, from one call of `func` for each layer."""
    x = call.input
    if call.batch_first:
        x = x.transpose(0, 1)
    last_states = []
    for layer in range(call.layers):
        state = _state_of_layer(call, layer)
        if layer > 0:
            x = _dropout(x, call.dropout)
        weights = _weights_of_layer(call, layer)
        one_layer = call._replace(input=x, state=state, weights=weights, layers=1, dropout=0.0, batch_first=False)
        x, *last_state = func(*one_layer.arguments)
        last_states.append(last_state)
    if call.batch_first:
        x = x.transpose(0, 1)
    return x, *[torch.cat(of_all_layers) for of_all_layers in zip(*last_states, strict=True)]


def _state_of_layer(call: RnnCall, layer: int) -> State:
    if isinstance(call.state, Tensor):
        return call.state.chunk(call.layers)[layer]
    return [tensor.chunk(call.layers)[layer] for tensor in call.state]


def _weights_of_layer(call: RnnCall, layer: int) -> Sequence[Tensor]:
    count = len(call.weights) // call.layers
    return call.weights[layer * count : (layer + 1) * count]


def _dropout(x: Tensor, p: float) -> Tensor:
    """Dropout on a tensor that has the time first.

    torch draws in the order of memory, and a shard can skip to its own part of a large draw only if the samples come
    first. See Note [A shard's own draws].
    """
    if x.is_cuda and x.ndim == 3 and x.numel() > thread_count(x.device):
        samples_first = x.transpose(0, 1).contiguous()
        return torch.dropout(samples_first, p, True).transpose(0, 1)
    return torch.dropout(x, p, True)


@contextmanager
def in_layers() -> Iterator[None]:
    """A context in which `nn.LSTM`, `nn.GRU` and `nn.RNN` with dropout run layer by layer on a GPU."""
    with ExitStack() as undo:
        for name in NAMES:
            patch(torch._VF, name, partial(_run, getattr(torch, name)), undo)  # the modules look them up there
        yield


def _run(func: RnnFunction, input: Tensor, *args: object) -> tuple[Tensor, ...]:
    call = RnnCall.of(input, *args)
    if not (call.has_dropout and input.is_cuda):
        return func(input, *args)
    with warnings.catch_warnings():
        # One layer's weights are not a buffer of their own, so cuDNN copies them.
        warnings.filterwarnings("ignore", "RNN module weights are not part")
        return layer_by_layer(func, call)
