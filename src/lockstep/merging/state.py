"""What the shards changed in the model's attributes and buffers, joined into what one device would have changed."""

from collections import deque
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lockstep.merging import attributes
from lockstep.merging.attributes import Path
from lockstep.merging.joiner import ANY_KEY, UNKNOWN, Joiner
from lockstep.merging.rules import ADDED, FIRST, Parts

SET, IN_PLACE, GROWN = "set", "in place", "grown"
Changes = dict[tuple[str, Path], Any]  # by kind and path: the new value, or what was added at the end
_FEW_KEYS = 8  # a container with more numbers for keys, or twice as many names, has one for each class or file


class Removed(Enum):
    """Stands for the value of a key that was deleted."""

    KEY = 0


def join(joiner: Joiner, module: nn.Module, shards: Parts, whole: Any = UNKNOWN) -> Changes:
    joined: Changes = {}
    everyone: list[Changes] = [*shards.values] if whole is UNKNOWN else [*shards.values, whole]
    for key in dict.fromkeys(key for changes in everyone for key in changes):
        kind, path = key
        holder, start = attributes.locate(module, path)
        # A shard that left a value alone has it as it was, and one that appended nothing has no say.
        unchanged = None if kind == GROWN else list(start) if isinstance(start, deque) else start
        parts = Parts([changes.get(key, unchanged) for changes in shards.values], shards.rows, unchanged)
        wanted = UNKNOWN if whole is UNKNOWN else whole.get(key, unchanged)
        if kind == GROWN and any(isinstance(value, list) for value in (*parts.values, wanted)):
            parts, wanted = parts.of([value or [] for value in parts.values]), [] if wanted is None else wanted
        name = _name(joiner, "new" if start is None else kind, _with_any_key(module, path, holder))
        default = _fallback(module, kind, path) if joiner.evidence.rules.get(name) == () else ADDED
        joined[key] = joiner.join(name, parts, wanted, default)
    return joined


def _name(joiner: Joiner, kind: str, path: Path) -> tuple:
    """A first value says nothing about later ones, where a sum becomes a running total. But rows stay rows."""
    first = joiner.evidence.rules.get(("state", "new", path))
    return "state", "new" if kind == SET and first and all(rule.name == "rows" for rule in first) else kind, path


def _with_any_key(module: nn.Module, path: Path, holder: Any) -> Path:
    if len(path) == 1 or attributes.locate(module, path[:-1])[1] is not holder:  # an attribute
        return path
    return (*path[:-1], ANY_KEY) if len(holder) > _FEW_KEYS * (1 + isinstance(path[-1], str)) else path


def _fallback(module: nn.Module, kind: str, path: Path) -> Any:
    """For a misfit. A buffer, and what is changed in place, must keep its shape."""
    return FIRST if kind == IN_PLACE or is_registered(module, path) else None


def is_registered(module: nn.Module, path: Path) -> bool:
    """Whether the path leads to a parameter, or to a buffer that checkpoints hold."""
    owner = attributes.locate(module, path[:-1])[1] if len(path) > 1 else module
    if not isinstance(owner, nn.Module) or path[-1] in owner._non_persistent_buffers_set:
        return False
    return path[-1] in owner._buffers or path[-1] in owner._parameters


@torch.no_grad()
def apply(module: nn.Module, changes: Changes) -> None:
    for (kind, path), value in changes.items():
        holder, old = attributes.locate(module, path)
        if value is Removed.KEY:
            holder.pop(path[-1], None)
        elif kind == GROWN and isinstance(old, Tensor | np.ndarray):
            holder[path[-1]] = torch.cat([old, value]) if isinstance(old, Tensor) else np.concatenate([old, value])
        elif isinstance(old, list | deque | set) and isinstance(value, list | set):
            if kind == SET:
                old.clear()
            (old.update if isinstance(old, set) else old.extend)(value)
        elif kind == IN_PLACE and getattr(value, "shape", None) == old.shape:
            np.copyto(old, value, "unsafe") if isinstance(old, np.ndarray) else old.copy_(value)
        else:
            holder[path[-1]] = value
