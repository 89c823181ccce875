"""The details that a Hugging Face tokenizer adds to a batch for each text, such as its offsets.

Few steps read them, and to parse them takes a third as long as tokenising does. So a rank parses only those it uses.
"""

import sys
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch


class LazyEncodings(Sequence):
    """Stands for a list of `tokenizers.Encoding`. It holds their states, which are JSON, end to end."""

    def __init__(self, encodings: list) -> None:
        states = [each.__getstate__() for each in encodings]
        self._kind = type(encodings[0])
        self._edges = list(accumulate(map(len, states), initial=0))
        self._text = torch.frombuffer(bytearray().join(states), dtype=torch.uint8)
        self._parsed: dict[int, Any] = {}

    @staticmethod
    def can_stand_for(value: object) -> bool:
        kind = getattr(sys.modules.get("tokenizers"), "Encoding", None)
        return type(value) is list and bool(value) and all(type(each) is kind for each in value)

    def __len__(self) -> int:
        return len(self._edges) - 1

    def __getitem__(self, index: Any) -> Any:
        at = range(len(self))[index]
        if isinstance(at, range):
            return [self[each] for each in at]
        if at not in self._parsed:
            self._parsed[at] = self._kind()
            self._parsed[at].__setstate__(self._text[self._edges[at] : self._edges[at + 1]].numpy().tobytes())
        return self._parsed[at]
