"""Plain attributes of the module: lists that steps append to are merged, and other changes are pointed out."""

import copy
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lockstep.merging.rules import Merger

KeyPath = tuple  # an attribute's name, then keys or positions
GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_TORCH_OWN = {*vars(nn.Module()), "_current_fx_name", "_param_requires_grad_state", "_hparams", "_hparams_initial"}
_FEW = 32  # a list of lists that is longer holds outputs, not one list per loader


class Appended(NamedTuple):
    items: list
    extended: bool  # by `extend` or `+=`, so the items are rows


class _Shadow(list):
    """A shard's copy of a list."""

    start = 0
    extended = rewritten = False

    def extend(self, items: Any) -> None:
        self.extended = True
        super().extend(items)

    def __iadd__(self, items: Any) -> "_Shadow":  # type: ignore[misc]
        self.extend(items)
        return self

    def clear(self) -> None:
        self.rewritten = True
        super().clear()

    def __setitem__(self, index: Any, item: Any) -> None:
        self.rewritten |= self[index] is not item  # `lists[0] += rows` assigns the same list again
        super().__setitem__(index, item)

    def __delitem__(self, index: Any) -> None:
        self.rewritten = True
        super().__delitem__(index)

    def pop(self, index: Any = -1) -> Any:
        self.rewritten = True
        return super().pop(index)


def containers(module: nn.Module) -> dict[str, Any]:
    """The attributes that a step might append to: lists, and lists inside a dict or a list."""
    return {
        name: value
        for name, value in vars(module).items()
        if name not in _TORCH_OWN and (type(value) is list or isinstance(value, dict)) and not _holds_model(value)
    }


def _holds_model(value: Any) -> bool:
    """Such a container is part of the model, and each replica has its own."""
    first = next(iter(value.values() if isinstance(value, dict) else value), None)
    return isinstance(first, nn.Module | nn.Parameter) or callable(first)


@contextmanager
def shadowed(
    module: nn.Module, originals: dict[str, Any], appends: dict[KeyPath, Appended], dropped: list[str]
) -> Iterator[None]:
    """Run a step on copies of the containers. Notes what it added, and the names of those that it changed otherwise."""
    state = vars(module)
    shadows = {name: _shadow(value) for name, value in originals.items()}
    state.update(shadows)
    try:
        yield
    finally:
        for name, shadow in shadows.items():
            if state.get(name) is shadow:
                appends.update(_additions(shadow, (name,)))
                if _rewritten(shadow, originals[name]):
                    dropped.append(name)
                state[name] = originals[name]


def _shadow(value: Any) -> Any:
    if isinstance(value, dict):
        twin = copy.copy(value)
        for key, item in value.items():
            twin[key] = _shadow(item)
        return twin
    if type(value) is not list:
        return value
    shadow = _Shadow(map(_shadow, value) if len(value) <= _FEW else value)
    shadow.start = len(value)
    return shadow


def _rewritten(shadow: Any, original: Any) -> bool:
    if isinstance(shadow, dict):
        before = original if isinstance(original, dict) else {}
        return bool(before.keys() - shadow.keys()) or any(_rewritten(shadow[key], before.get(key)) for key in shadow)
    if isinstance(shadow, _Shadow):
        inner = zip(shadow, original, strict=False) if shadow.start <= _FEW else ()
        return bool(shadow or original) if shadow.rewritten else any(_rewritten(*pair) for pair in inner)
    return shadow is not original and not (isinstance(shadow, list) and original is None)


def _additions(value: Any, path: KeyPath) -> Iterator[tuple[KeyPath, Appended]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _additions(item, (*path, key))
    elif isinstance(value, list) and not getattr(value, "rewritten", False):
        start = getattr(value, "start", 0)  # a plain list is new, as in a defaultdict
        if len(value) > start:
            yield path, Appended(value[start:], getattr(value, "extended", False))
        if start <= _FEW:
            for at, item in enumerate(value[:start]):
                if isinstance(item, _Shadow):
                    yield from _additions(item, (*path, at))


def replay(module: nn.Module, shards: Sequence[dict[KeyPath, Appended]], sizes: Sequence[int], merger: Merger) -> None:
    """Append to the main module's lists what one device would have."""
    for path in dict.fromkeys(path for appends in shards for path in appends):
        parts = [appends.get(path, Appended([], False)) for appends in shards]
        target: Any = vars(module)
        for key in path[:-1]:
            target = target.setdefault(key, {}) if isinstance(target, dict) else target[key]
        target = target.setdefault(path[-1], []) if isinstance(target, dict) else target[path[-1]]
        rows = True if any(part.extended for part in parts) else None
        target.extend(merger.items([part.items for part in parts], sizes, (*path, "appended"), rows))


def fingerprint(module: nn.Module) -> dict[str, Any]:
    """Differs from an earlier one in the attributes that were changed since."""
    # By value, since a write through `.data` leaves no other trace.
    tensors = (*module.named_parameters(), *module.named_buffers())
    prints: dict[str, Any] = {name: repr(tensor.detach().sum().item()) for name, tensor in tensors}
    for prefix, part in module.named_modules():
        if isinstance(part, Metric):
            continue
        for name, value in vars(part).items():
            if name not in _TORCH_OWN and not callable(value):
                prints[f"{prefix}.{name}".lstrip(".")] = _fingerprint_of(value)
    return prints


def _fingerprint_of(value: Any) -> Any:
    if isinstance(value, Tensor):
        return id(value), 0 if value.is_inference() else value._version
    if isinstance(value, dict):
        return [(key, _fingerprint_of(item)) for key, item in value.items() if not isinstance(item, list)]
    if isinstance(value, GENERATORS):
        return "generator", hash(repr(_generator_state(value)))
    return repr(value) if isinstance(value, int | float | str) else None if isinstance(value, list) else id(value)


def _generator_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().tolist()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()
