"""Notes what a step changes in a model's state, and puts the state back as it was."""

import dataclasses
from collections import deque
from dataclasses import dataclass, field
from operator import is_
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from lockstep.merging import attributes
from lockstep.merging.attributes import BOOKKEEPING, GENERATORS, HOOKS, SIMPLE, Path
from lockstep.merging.state import GROWN, IN_PLACE, SET, Changes, Removed
from lockstep.merging.trees import NUMERIC, gap, leaves

SMALL = 2**16  # bytes. A larger tensor is copied for a step only once a step is known to change it.
_HUGE = 2**30  # a data set in an attribute, most likely
_FEW = 32  # a longer list holds outputs, not one list for each loader
_MANY = 1000
_DEEPEST = 24
_NOT_OWN = {*BOOKKEEPING, *HOOKS, "_hparams", "log"}


@dataclass
class Scope:
    """Which state a snapshot covers. It always has the model's own attributes and buffers, and containers in those."""

    followed: set[Path] = field(default_factory=set)  # that steps have changed, and the paths that lead to those
    copied: set[Path] = field(default_factory=set)  # tensors that steps change in place, or containers of such
    grown: set[Path] = field(default_factory=set)  # lists that steps append to, whose items need no watching
    ignored: set[Path] = field(default_factory=set)

    def ignores(self, path: Path) -> bool:
        return bool(self.ignored) and any(path[:end] in self.ignored for end in range(1, len(path) + 1))

    def add(self, kind: str, path: Path, in_container: bool) -> None:
        self.followed.update(path[:end] for end in range(1, len(path) + 1))
        if kind == IN_PLACE:
            self.copied.add(path[:-1] if in_container else path)
        elif kind == GROWN:
            self.grown.add(path)


class Snapshot:
    """With `deep`, it covers layers and helper objects too.

    What happens to tensors is chosen by `tensors`. With "swap", those that steps are expected to change in place are
    swapped for copies. The others swap nothing: "leave" them out, "watch" their values, or "back up" those on the CPU.
    Without `parameters` it leaves those alone, for a step in which an optimizer changes them.
    """

    def __init__(
        self, root: Any, scope: Scope, deep: bool = False, tensors: str = "swap", parameters: bool = True
    ) -> None:
        self._is_plain = not deep and scope.followed <= scope.grown  # steps change nothing but lists
        self._scope, self._deep, self._tensors, self._parameters = scope, deep, tensors, parameters
        self._holders: list[tuple[Path, Any, Any, Any]] = []  # with its contents before and after the swaps
        self._swapped: list[tuple[Path, Any, Any, int]] = []  # the original, the copy and the copy's version
        self._watched: list[tuple[Path, Any, Any]] = []  # a tensor or a generator, and its value
        self.metrics: dict[Path, Metric | MetricCollection] = {}
        self._copies: dict[int, Any] = {}
        self._records: set[Path] = set()  # long containers that steps leave alone, and the containers in those
        pending, seen = deque([((), root)]), {id(root)}
        while pending:
            path, value = pending.popleft()
            for holder in self._holders_of(path, value):
                for inner in self._take(path, value, holder):
                    if id(inner[1]) not in seen and len(path) < _DEEPEST:
                        seen.add(id(inner[1]))
                        pending.append(inner)
        self._holders.reverse()

    def _holders_of(self, path: Path, value: Any) -> list[Any]:
        if path or not self._is_plain:
            return attributes.holders(value)
        return [vars(value), value._buffers] if value._buffers else [vars(value)]  # the usual case, made quick

    def _take(self, path: Path, owner: Any, holder: Any) -> list[tuple[Path, Any]]:
        """Note one holder's contents. Returns those of them that are to be looked into."""
        before, inside, swaps = _copy(holder), [], {}
        is_long = len(holder) > _FEW and not isinstance(owner, nn.Module)
        if (is_long and path not in self._scope.followed) or path[:-1] in self._records:
            self._records.add(path)
        for key, value in self._slots(path, owner, holder):
            inner = (*path, key)
            if inner in self._scope.ignored:
                continue
            if type(value) is list or type(value) is dict:
                # A helper's large table, such as a vocabulary, is too dear to copy for every step.
                if (
                    len(value) < _MANY
                    or len(path) == 0
                    or self._deep
                    or inner in self._scope.followed
                    or isinstance(owner, dict | list)
                ):
                    inside.append((inner, value))
            elif isinstance(value, Tensor | np.ndarray):
                if (copy := self._take_tensor(inner, value, owner, is_long or path in self._records)) is not None:
                    swaps[key] = copy
            elif isinstance(value, GENERATORS):
                if self._tensors in ("watch", "back up"):
                    self._watched.append((inner, value, attributes.generator_state(value)))
            elif isinstance(value, Metric | MetricCollection):
                self.metrics[inner] = value
            elif self._looks_into(inner, value):
                inside.append((inner, value))
        if not isinstance(holder, tuple):
            for key, copy in swaps.items():
                holder[key] = copy
            self._holders.append((path, holder, before, _copy(holder) if swaps else before))
        return inside

    def _slots(self, path: Path, owner: Any, holder: Any) -> list[tuple[Any, Any]]:
        if isinstance(owner, nn.Module):
            skipped = _NOT_OWN if self._is_plain else BOOKKEEPING
            return [slot for slot in holder.items() if slot[0] not in skipped and type(slot[1]) not in SIMPLE]
        if path in self._scope.grown or isinstance(holder, set) or len(holder) > 10 * _MANY:  # samples, most likely
            return []
        if len(holder) > _FEW and {*map(type, holder.values() if isinstance(holder, dict) else holder)} <= SIMPLE:
            return []
        return [slot for slot in attributes.slots(holder) if type(slot[1]) not in SIMPLE]

    def _looks_into(self, path: Path, value: Any) -> bool:
        if path in self._scope.followed:
            return True
        if not self._deep:
            is_container = isinstance(value, dict | list | tuple | deque | set)
            return path[-1] not in HOOKS if is_container else len(path) == 1 and attributes.is_helper(value)
        return not isinstance(value, FunctionType) or any(key in HOOKS for key in path)

    def _take_tensor(self, path: Path, tensor: Any, owner: Any, among_many: bool) -> Any:
        """Returns a copy for the holder to have meanwhile, if any."""
        is_parameter = isinstance(tensor, nn.Parameter)
        if (
            type(tensor) not in (Tensor, nn.Parameter, np.ndarray)
            or getattr(tensor, "layout", torch.strided) != torch.strided
        ):
            return None
        if self._tensors == "leave" or (is_parameter and not self._parameters):
            return None
        if self._tensors != "swap":
            if is_parameter or tensor.nbytes < _HUGE:
                self._watched.append((path, tensor, _backup(tensor) if self._tensors == "back up" else _total(tensor)))
            return None
        expected = path in self._scope.copied or path[:-1] in self._scope.copied
        is_own = len(path) == 1 or (not self._deep and not isinstance(owner, nn.Module) and not among_many)
        if isinstance(owner, tuple) or not (expected or (is_own and not is_parameter and tensor.nbytes <= SMALL)):
            return None
        if isinstance(tensor, Tensor) and tensor.requires_grad and not is_parameter:
            return None
        if id(tensor) not in self._copies:
            with torch.inference_mode(False), torch.no_grad():
                original, copy = tensor, tensor.copy() if isinstance(tensor, np.ndarray) else tensor.clone()
                if is_parameter:  # the optimizer and the graph must keep the same object
                    original, tensor.data, copy = tensor.data, copy, tensor
            self._copies[id(tensor)] = copy
            self._swapped.append((path, original, copy, getattr(copy, "_version", 0)))
        return None if is_parameter else self._copies[id(tensor)]

    def changes(self) -> Changes:
        found: Changes = {}
        for path, holder, _, before in self._holders:
            if not _is_unchanged(holder, before):
                found.update(_differences(path, holder, before))
        for path, original, copy, version in self._swapped:
            # A write through `.data` leaves no trace but the value.
            changed = getattr(copy, "_version", 0) != version or not _equal(copy, original)
            if changed and (SET, path) not in found:
                found[IN_PLACE, path] = copy.data if isinstance(copy, nn.Parameter) else copy
        return {key: value for key, value in found.items() if not self._scope.ignores(key[1])}

    def overwritten(self) -> list[Path]:
        """The watched tensors and generators whose values have changed."""
        return [path for path, value, before in self._watched if not _equal(self._now(value), before)]

    def _now(self, value: Any) -> Any:
        if isinstance(value, GENERATORS):
            return attributes.generator_state(value)
        return value if self._tensors == "back up" else _total(value)

    def restore(self, keep: Any = ()) -> None:
        """All but the slots whose paths are in `keep`."""
        for path, holder, before, swapped in self._holders:
            if before is swapped and _is_unchanged(holder, before):
                continue
            if isinstance(holder, dict):
                stays = {key: value for key, value in holder.items() if (*path, key) in keep} if keep else {}
                for key in holder.keys() - before.keys():
                    del holder[key]
                for key, value in (before | stays).items():  # never empty meanwhile: another thread may read it
                    holder[key] = value
            else:
                holder.clear()
                (holder.update if isinstance(holder, set) else holder.extend)(before)
        with torch.inference_mode(False), torch.no_grad():
            for _, original, copy, _ in self._swapped:
                if isinstance(copy, nn.Parameter):
                    copy.data = original
        for _, value, before in self._watched:
            if isinstance(value, GENERATORS):
                attributes.set_generator_state(value, before)
            elif self._tensors == "back up" and not _equal(value, before):
                np.copyto(value, before) if isinstance(value, np.ndarray) else value.data.copy_(before)


def is_data(value: Any) -> bool:
    """Whether it can be joined and sent, unlike a figure, a file or a layer."""
    if not dataclasses.is_dataclass(value) and not isinstance(
        value, (*NUMERIC, str, bytes, dict, list, tuple, set, deque, Removed, type(None))
    ):
        return False
    return all(isinstance(leaf, (*NUMERIC, str, bytes, set, deque, Removed, type(None))) for leaf in leaves(value))


def _copy(holder: Any) -> Any:
    return dict(holder) if isinstance(holder, dict) else set(holder) if isinstance(holder, set) else list(holder)


def _is_unchanged(holder: Any, before: Any) -> bool:
    if isinstance(holder, set):
        return holder == before
    if isinstance(holder, dict):
        return holder.keys() == before.keys() and all(map(is_, holder.values(), before.values()))
    return len(holder) == len(before) and all(map(is_, holder, before))


def _differences(path: Path, holder: Any, before: Any) -> Changes:
    if isinstance(holder, set):
        return {(GROWN, path): holder - before} if holder >= before else {(SET, path): set(holder)}
    if not isinstance(holder, dict):
        if (tail := _growth(list(holder), before)) is not None:
            return {(GROWN, path): tail}
        if len(holder) != len(before):
            return {(SET, path): list(holder)}
        holder, before = dict(enumerate(holder)), dict(enumerate(before))
    found: Changes = {(SET, (*path, key)): Removed.KEY for key in before.keys() - holder.keys()}
    for key, value in holder.items():
        old = before.get(key, Removed.KEY)
        if value is old or key in BOOKKEEPING or (type(value) is type(old) in SIMPLE and value == old):
            continue
        tail, key = _growth(value, old), int(key) if isinstance(key, int) and not isinstance(key, bool) else key
        found[SET if tail is None else GROWN, (*path, key)] = value if tail is None else tail
    return found


def _growth(value: Any, old: Any) -> Any:
    """What was added at the end, if that is all that happened."""
    if type(value) is type(old) is list:
        return value[len(old) :] if len(value) > len(old) and all(map(is_, value, old)) else None
    if type(value) is type(old) and isinstance(value, Tensor | np.ndarray) and value.ndim and old.ndim:
        return value[len(old) :] if 0 < len(old) < len(value) and _equal(value[: len(old)], old) else None
    return None


def _backup(tensor: Any) -> Any:
    return tensor.copy() if isinstance(tensor, np.ndarray) else tensor.detach().to("cpu", copy=True)


def _total(tensor: Any) -> Any:
    return hash(tensor.tobytes()) if isinstance(tensor, np.ndarray) else tensor.detach().sum()


def _equal(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor) and torch.equal(one, other.to(one.device)):
        return True
    return gap(one, other, 1e-300) == 0  # which takes NaN for equal to itself
