"""Takes back changes that are made in place, in the very objects, which others may refer to."""

from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeVar

from torch import Tensor

from lockstep.sharding.tensor import version

T = TypeVar("T")
K = TypeVar("K")


class Contents:
    """What some tensors and containers hold now, and the containers inside them."""

    def __init__(self, values: Iterable[object]) -> None:
        self._restorers: dict[int, Callable[[], None]] = {}  # by the object's id
        for value in values:
            self._note(value)

    def restore(self) -> None:
        for restore in self._restorers.values():
            restore()

    def _note(self, value: object) -> None:
        if id(value) in self._restorers:
            return
        if type(value) is Tensor:
            self._restorers[id(value)] = partial(_restore_tensor, value, version(value), value.detach().clone())
        elif isinstance(value, dict):
            self._restorers[id(value)] = partial(_restore_dict, value, dict(value))
            for item in value.values():
                self._note(item)
        elif isinstance(value, list | deque | set):
            self._restorers[id(value)] = partial(_restore_items, value, list(value))
            for item in value:
                if not isinstance(item, Tensor):  # a list's tensors are appended and then left alone
                    self._note(item)


def _restore_tensor(tensor: Tensor, known_version: int, values: Tensor) -> None:
    if tensor.is_inference() or version(tensor) != known_version:  # an inference tensor counts no writes
        tensor.data = values


def _restore_dict(container: dict[K, T], items: dict[K, T]) -> None:
    container.clear()
    for key, item in items.items():  # not by `update`, with which a Counter adds
        container[key] = item


def _restore_items(container: list[T] | deque[T] | set[T], items: list[T]) -> None:
    container.clear()
    if isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)
