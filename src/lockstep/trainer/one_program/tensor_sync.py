"""Finds the tensors that hooks have written, and gives every rank rank 0's. See Note [One program].

Before hooks run, `mark` makes each tensor copy-on-write, and torch takes that mark off at any write. Only tensors
without it get a checksum, so hooks that write nothing cost no wait for the GPU.
"""

from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lockstep.distributed.group import Group
from lockstep.lightning_api import pl
from lockstep.messages import UsageError
from lockstep.sharding.memory import Geometry, has_plain_memory
from lockstep.trainer.one_program.checksums import checksums

_PLAIN = (Tensor, nn.Parameter)

_Shape = tuple[int, ...]
_Table = MutableMapping[str, Any]  # a layer's parameters, buffers or attributes, or an optimizer's state for a weight
_Memory = tuple[int, Geometry]  # a tensor's storage, and its place in it


class _Kind(NamedTuple):
    """What two tensors must share for one to be copied into the other."""

    shape: _Shape
    dtype: torch.dtype
    device_type: str


class _Summary(NamedTuple):
    """What a rank has under a name. The defaults stand for no tensor."""

    kind: _Kind | None = None
    checksum: int | None = None
    is_weight: bool = False
    is_new: bool = False  # it has taken another tensor's place


class TensorSync:
    """The module's weights, buffers and tensor attributes, and the optimizers' state.

    A tensor's name is that of its table and its key there, as in "encoder.0:weight bias".
    """

    def __init__(self, trainer: pl.Trainer, group: Group) -> None:
        self._trainer = trainer
        self._group = group
        self._with_optimizers = True
        self._marked: dict[str, _Memory] = {}

    def mark(self, with_optimizers: bool) -> None:
        """Call before the hooks."""
        self._with_optimizers = with_optimizers
        for name, tensor in self._named_tensors():
            self._marked[name] = _memory_of(tensor)
            with suppress(RuntimeError):  # torch refuses memory that is not its own, which then counts as written
                torch._lazy_clone(tensor.detach())

    def forget_marks(self) -> None:
        self._marked = {}

    def written(self) -> list[str]:
        """Return the names of the tensors that this rank has written, replaced or added since `mark`."""
        names = []
        for name, tensor in self._named_tensors():
            is_marked = torch._C._is_cow_tensor(tensor)  # type: ignore[attr-defined]
            if not is_marked or self._marked.get(name) != _memory_of(tensor):
                names.append(name)
        return names

    def take_from_first_rank(self, names: list[str]) -> None:
        """Make those of these tensors that differ between the ranks rank 0's. All ranks call this together."""
        tensors = dict(self._named_tensors())
        own = self._summaries({name: tensors[name] for name in names if name in tensors})
        everyones = self._group.all_gather_object("the check of the module's state", own)
        to_overwrite = []
        to_replace = []
        for name in names:
            summaries = [of_rank.get(name, _Summary()) for of_rank in everyones]
            if len({(summary.kind, summary.checksum) for summary in summaries}) == 1:
                continue
            first = summaries[0]
            is_weight = any(summary.is_weight for summary in summaries)
            is_one_kind = len({summary.kind for summary in summaries}) == 1
            if is_weight and not is_one_kind:
                shapes = [summary.kind.shape if summary.kind else None for summary in summaries]
                raise different_models_error(name.replace(":weight ", "."), shapes)
            if is_weight or (is_one_kind and not first.is_new):
                to_overwrite.append(tensors[name])
            elif first.kind is not None:
                to_replace.append(name)
        with torch.inference_mode():  # in which any tensor may be written to
            self._group.broadcast_tensors(to_overwrite)
        if to_replace:
            self._replace(to_replace, tensors)

    def _summaries(self, tensors: dict[str, Tensor]) -> dict[str, _Summary]:
        summaries = {}
        for (name, tensor), checksum in zip(tensors.items(), checksums(tensors.values()), strict=True):
            summaries[name] = _Summary(
                kind=_Kind(tuple(tensor.shape), tensor.dtype, tensor.device.type),
                checksum=checksum,
                is_weight=isinstance(tensor, nn.Parameter),
                is_new=name in self._marked and self._marked[name] != _memory_of(tensor),
            )
        return summaries

    def _replace(self, names: list[str], tensors: dict[str, Tensor]) -> None:
        """For tensors that are new on rank 0. The others' old ones may be in use elsewhere, so they are left alone."""
        to_send = {name: tensors[name] for name in names} if self._group.rank == 0 else {}
        with torch.inference_mode(False):
            first = self._group.broadcast("the first rank's tensors", to_send)
        tables = dict(self._tables())
        for name, tensor in first.items():
            owner, _, key = name.rpartition(" ")
            if owner in tables:
                tables[owner][key] = tensor

    def _named_tensors(self) -> Iterator[tuple[str, Tensor]]:
        for owner, table in self._tables():
            for key, value in table.items():
                if type(value) in _PLAIN and has_plain_memory(value) and not value.is_meta:
                    yield f"{owner} {key}", value

    def _tables(self) -> Iterator[tuple[str, _Table]]:
        for path, layer in self._trainer.lightning_module.named_modules():
            yield f"{path}:weight", layer._parameters
            yield f"{path}:buffer", layer._buffers
            yield f"{path}:attribute", vars(layer)
        if not self._with_optimizers:
            return
        for number, optimizer in enumerate(self._trainer.optimizers):
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            for index, weight in enumerate(weights):
                yield f"{number}.{index}:state", _StateOf(optimizer.state, weight)


class _StateOf(dict[str, object]):
    """An optimizer's state for one weight. Unlike the optimizer's own table, reading it adds no empty entry there."""

    def __init__(self, states: Mapping[Tensor, _Table], weight: Tensor) -> None:
        super().__init__(states.get(weight, {}))
        self._states = states
        self._weight = weight

    def __setitem__(self, key: str, value: object) -> None:
        self._states[self._weight][key] = value


def different_models_error(name: str, shapes: Sequence[_Shape | None]) -> UsageError:
    """`shapes` are those of one weight on each rank, with None where it is missing."""
    rank = next((rank for rank, shape in enumerate(shapes) if shape != shapes[0]), 1)
    return UsageError(
        f"The ranks have built different models: {name.lstrip('.')} is {_describe(shapes[0])} on rank 0, and "
        f"{_describe(shapes[rank])} on rank {rank}. "
        "Make the same layers on every rank. If their sizes come from the data, seed its split."
    )


def _describe(shape: _Shape | None) -> str:
    if shape is None:
        return "missing"
    return f"of shape {list(shape)}"


def _memory_of(tensor: Tensor) -> _Memory:
    return tensor.untyped_storage()._cdata, Geometry.of(tensor)
