"""The details that a Hugging Face tokenizer adds to a batch for each text, such as its offsets.

Few steps read them, and to parse them takes a third as long as tokenising does. So a rank parses only those it uses.
"""

import sys
from collections.abc import Sequence
from itertools import accumulate
from typing import Protocol, overload

import torch


class _Encoding(Protocol):
    """A `tokenizers.Encoding`. That package need not be installed."""

    def __getstate__(self) -> bytes: ...
    def __setstate__(self, state: bytes) -> None: ...


class LazyEncodings(Sequence[_Encoding]):
    """Stands for a list of `tokenizers.Encoding`. It holds their states, which are JSON, end to end."""

    def __init__(self, encodings: list[_Encoding]) -> None:
        states = [each.__getstate__() for each in encodings]
        self._encoding_class = type(encodings[0])
        self._offsets = list(accumulate(map(len, states), initial=0))
        # As a tensor, it travels as the batch's other tensors do.
        self._states = torch.frombuffer(bytearray().join(states), dtype=torch.uint8)
        self._parsed: dict[int, _Encoding] = {}

    @staticmethod
    def can_stand_for(items: list[object]) -> bool:
        encoding_class = getattr(sys.modules.get("tokenizers"), "Encoding", None)
        return bool(items) and all(type(each) is encoding_class for each in items)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    @overload
    def __getitem__(self, index: int) -> _Encoding: ...
    @overload
    def __getitem__(self, index: slice) -> list[_Encoding]: ...
    def __getitem__(self, index: int | slice) -> _Encoding | list[_Encoding]:
        chosen = range(len(self))[index]  # this handles negative indices, and raises IndexError
        if isinstance(chosen, range):
            return [self._parse(number) for number in chosen]
        return self._parse(chosen)

    def _parse(self, number: int) -> _Encoding:
        if number not in self._parsed:
            state = self._states[self._offsets[number] : self._offsets[number + 1]]
            encoding = self._encoding_class()
            encoding.__setstate__(state.numpy().tobytes())
            self._parsed[number] = encoding
        return self._parsed[number]
