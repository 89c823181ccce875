"""Dropout between the layers of an RNN, as a call of its own.

cuDNN draws these masks inside its kernel, in a way that a shard cannot repeat. So in a step on a GPU such an RNN runs
layer by layer, on one device too. A CPU does so by itself.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep.sharding.draws.own_draws import thread_count

State = Tensor | Sequence[Tensor]  # an LSTM has two tensors, and the others one

NAMES = ("lstm", "gru", "rnn_tanh", "rnn_relu")


class Call(NamedTuple):
    """The arguments of `torch.lstm` and its kin, in either of their two forms."""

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
    def of(cls, input: Tensor, *args: object) -> "Call":
        is_packed = type(args[2]) is not bool
        return cls._make((input, *args, False) if is_packed else (input, None, *args))

    @property
    def arguments(self) -> tuple:
        return (self.input, *self[2:]) if self.batch_sizes is None else self[:-1]

    @property
    def has_dropout(self) -> bool:
        return bool(self.dropout) and self.train and self.layers > 1


def layer_by_layer(func: Callable, call: Call) -> tuple[Tensor, ...]:
    """The output and the last states, as `func` gives them."""
    x = call.input.transpose(0, 1) if call.batch_first else call.input
    count = len(call.weights) // call.layers
    ends = []
    for at in range(call.layers):
        if isinstance(call.state, Tensor):
            state: State = call.state.chunk(call.layers)[at]
        else:
            state = [each.chunk(call.layers)[at] for each in call.state]
        if at:
            x = _dropout(x, call.dropout)
        weights = call.weights[at * count : (at + 1) * count]
        layer = call._replace(input=x, state=state, weights=weights, layers=1, dropout=0.0, batch_first=False)
        x, *end = func(*layer.arguments)
        ends.append(end)
    return x.transpose(0, 1) if call.batch_first else x, *map(torch.cat, zip(*ends, strict=True))


def _dropout(x: Tensor, p: float) -> Tensor:
    """`x` has the time first, and torch draws in that order. A shard can skip to its own part of a large draw only if
    the samples come first. See Note [A shard's own draws]."""
    if x.is_cuda and x.ndim == 3 and x.numel() > thread_count(x.device):
        return torch.dropout(x.transpose(0, 1).contiguous(), p, True).transpose(0, 1)
    return torch.dropout(x, p, True)


@contextmanager
def in_layers() -> Iterator[None]:
    """Meanwhile `nn.LSTM` and its kin run so on a GPU. They look their functions up in `torch._VF`."""
    vars(torch._VF).update({name: partial(_run, getattr(torch, name)) for name in NAMES})
    try:
        yield
    finally:
        for name in NAMES:
            vars(torch._VF).pop(name, None)


def _run(func: Callable, input: Tensor, *args: object) -> tuple[Tensor, ...]:
    call = Call.of(input, *args)
    if not (call.has_dropout and input.is_cuda):
        return func(input, *args)
    with warnings.catch_warnings():
        # One layer's weights are not a buffer of their own, so cuDNN copies them.
        warnings.filterwarnings("ignore", "RNN module weights are not part")
        return layer_by_layer(func, call)
