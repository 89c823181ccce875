"""Gives every rank the state that rank 0 has after hooks, which may have run there alone. See Note [One program].

That is the weights, buffers and tensor attributes, the train and `requires_grad` flags, the optimizers' settings and
state, and the generators. Before hooks run, `watch` marks each tensor as copy-on-write, and torch takes that mark off
at any write. Only tensors without it get a checksum, so hooks that write nothing cost no wait for the GPU.
"""

import pickle
import random
import zlib
from collections.abc import Iterator, MutableMapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lockstep.batches import generators, holdings
from lockstep.batches.holdings import Generator
from lockstep.distributed.group import Group
from lockstep.lightning_api import pl
from lockstep.messages import UsageError
from lockstep.sharding.memory import Geometry, has_plain_memory
from lockstep.sharding.tensor import version
from lockstep.trainer.one_program.checksums import checksums

_PLAIN = (Tensor, nn.Parameter)


class Report(NamedTuple):
    """What a rank tells the others after hooks."""

    written: list[str]  # the names of tensors
    settings: int  # a checksum
    generators: int
    written_slices: list[str]  # the names of weights that fsdp has cut


class _Slot(NamedTuple):
    """Where a tensor is kept."""

    table: MutableMapping
    key: str

    @property
    def tensor(self) -> Any:
        return self.table[self.key]


class _Fact(NamedTuple):
    """What a rank has in a slot."""

    kind: tuple  # the shape, the dtype and the kind of device
    is_weight: bool
    is_new: bool  # it has taken another tensor's place
    checksum: int


class ModuleState:
    """All ranks call each method together: `watch`, then the hooks, then `mend` with everyone's `report`."""

    def __init__(self, trainer: pl.Trainer, group: Group, device: torch.device) -> None:
        self._trainer = trainer
        self._group = group
        self._device = device
        self.is_watching = True  # the hooks of the set-up have run already, so nothing is marked
        self._is_thorough = True
        self._marks: dict[str, tuple] = {}
        self._generators: dict[str, Generator] = {}
        self._slice_versions = self._versions_of_slices()

    def watch(self, thorough: bool) -> None:
        """`thorough` takes in the optimizers' state and new generators, which would be too slow for each batch."""
        if self.is_watching:
            return
        self.is_watching = True
        self._is_thorough = thorough
        self._slice_versions = self._versions_of_slices()
        for name, slot in self._slots():
            self._marks[name] = _place(slot.tensor)
            with suppress(RuntimeError):  # torch refuses memory that is not its own, which then counts as written
                torch._lazy_clone(slot.tensor.detach())

    def report(self) -> Report:
        if not self.is_watching:  # a scheduler has run all the same
            return Report([], _checksum_of(self._settings()), 0, [])
        if self._is_thorough:
            trainer: Any = self._trainer
            owners = {"module": trainer.lightning_module, "data": trainer.datamodule, "callbacks": trainer.callbacks}
            self._generators = holdings.generators(owners, (trainer, *trainer.loggers))
        written = [
            name
            for name, slot in self._slots()
            if not torch._C._is_cow_tensor(slot.tensor) or self._marks.get(name) != _place(slot.tensor)  # type: ignore[attr-defined]
        ]
        slices = [name for name, now in self._versions_of_slices().items() if now != self._slice_versions.get(name)]
        return Report(written, _checksum_of(self._settings()), _checksum_of(self._generator_states()), slices)

    def mend(self, reports: Sequence[Report]) -> None:
        slices = [set(report.written_slices) for report in reports]
        if on_some_ranks := set.union(*slices) - set.intersection(*slices):
            raise UsageError(
                f"A hook has changed {min(on_some_ranks)} on some ranks only. Under fsdp each rank holds a slice of "
                "it, so change it on every rank, or before the Trainer runs."
            )
        if written := sorted({name for report in reports for name in report.written}):
            self._take_tensors(written)
        if len({report.settings for report in reports}) > 1:
            self._take_settings()
        if len({report.generators for report in reports}) > 1:
            first, own = self._group.broadcast("the first rank's generators", self._generator_states())
            set_global_generators(first, self._device)
            for path in own.keys() & self._generators.keys():
                generators.set_state(self._generators[path], own[path])
        self.is_watching = False
        self._marks = {}

    # Tensors

    def _versions_of_slices(self) -> dict[str, int]:
        weights = self._trainer.lightning_module.named_parameters()
        return {name: version(weight) for name, weight in weights if hasattr(weight, "device_mesh")}

    def _slots(self) -> Iterator[tuple[str, _Slot]]:
        for owner, table in self._tables():
            for key, value in table.items():
                if type(value) in _PLAIN and has_plain_memory(value) and not value.is_meta:
                    yield f"{owner} {key}", _Slot(table, key)

    def _tables(self) -> Iterator[tuple[str, MutableMapping]]:
        for path, layer in self._trainer.lightning_module.named_modules():
            yield f"{path}:weight", layer._parameters
            yield f"{path}:buffer", layer._buffers
            yield f"{path}:attribute", vars(layer)
        for number, optimizer in enumerate(self._trainer.optimizers if self._is_thorough else ()):
            for at, weight in enumerate(each for group in optimizer.param_groups for each in group["params"]):
                yield f"{number}.{at}:state", _StateOf(optimizer.state, weight)

    def _take_tensors(self, names: list[str]) -> None:
        slots = dict(self._slots())
        here = [name for name in names if name in slots]
        tensors = [slots[name].tensor for name in here]
        own = {
            name: _Fact(
                kind=(tuple(x.shape), x.dtype, x.device.type),
                is_weight=isinstance(x, nn.Parameter),
                is_new=self._marks.get(name, _place(x)) != _place(x),
                checksum=checksum,
            )
            for name, x, checksum in zip(here, tensors, checksums(tensors), strict=True)
        }
        first, *others = self._group.all_gather_object("the check of the module's state", own)
        to_overwrite = []
        to_replace = []
        for name in names:
            facts = [each.get(name) for each in (first, *others)]
            if len({fact and (fact.kind, fact.checksum) for fact in facts}) == 1:
                continue
            is_weight = any(fact and fact.is_weight for fact in facts)
            is_alike = len({fact and fact.kind for fact in facts}) == 1
            if is_weight and not is_alike:
                raise other_weights(name.replace(":weight ", "."), [fact and fact.kind[0] for fact in facts])
            if is_weight or (is_alike and not first[name].is_new):
                to_overwrite.append(slots[name].tensor)
            elif name in first:
                to_replace.append(name)
        with torch.inference_mode():  # in which any tensor may be written to
            self._group.share(to_overwrite)
        if to_replace:
            self._replace({name: slots[name].tensor for name in to_replace if self._group.rank == 0})

    def _replace(self, own: dict[str, Tensor]) -> None:
        """For tensors that are new on rank 0. The others' old ones may be in use elsewhere, so they are left alone."""
        with torch.inference_mode(False):
            first = self._group.broadcast("the first rank's tensors", own)
        tables = dict(self._tables())
        for name, tensor in first.items():
            owner, _, key = name.rpartition(" ")
            if owner in tables:
                tables[owner][key] = tensor

    # Settings and generators

    def _settings(self) -> tuple[list[dict], dict[str, bool], dict[str, bool]]:
        tables = [{key: value for key, value in each.items() if _is_setting(value)} for each in self._setting_tables()]
        if not self.is_watching:
            return tables, {}, {}
        module = self._trainer.lightning_module
        modes = {path: getattr(layer, "training", False) for path, layer in module.named_modules()}
        return tables, modes, {name: weight.requires_grad for name, weight in module.named_parameters()}

    def _setting_tables(self) -> list[dict]:
        tables = [group for optimizer in self._trainer.optimizers for group in optimizer.param_groups]
        if self.is_watching and self._is_thorough:
            tables += [vars(config.scheduler) for config in self._trainer.lr_scheduler_configs]
        return tables

    def _take_settings(self) -> None:
        tables, modes, trained = self._group.broadcast("the first rank's settings", self._settings())
        own = self._setting_tables()
        if len(set(self._group.all_gather_object("the check of the optimizers", len(own)))) > 1:
            raise UsageError("The ranks' optimizers have different groups of weights. Add a group on every rank.")
        for table, values in zip(own, tables, strict=True):
            table.update(values)
        module = self._trainer.lightning_module
        for path, layer in module.named_modules():
            if path in modes and modes[path] != getattr(layer, "training", False):  # frozen TorchScript has no flag
                layer.training = modes[path]
        for name, weight in module.named_parameters():
            if trained.get(name, weight.requires_grad) != weight.requires_grad:
                weight.requires_grad = trained[name]

    def _generator_states(self) -> tuple[tuple, dict[str, object]]:
        own = {path: generators.get_state(each) for path, each in self._generators.items()}
        return global_generators(self._device), own


class _StateOf(dict):
    """An optimizer's state for one weight. Unlike the optimizer's own table, reading it adds no empty entry there."""

    def __init__(self, states: MutableMapping, weight: Tensor) -> None:
        super().__init__(states.get(weight, {}))
        self._states = states
        self._weight = weight

    def __setitem__(self, key: str, value: object) -> None:
        self._states[self._weight][key] = value


def other_weights(name: str, shapes: Sequence[tuple | None]) -> UsageError:
    rank = next((at for at, shape in enumerate(shapes) if shape != shapes[0]), 1)
    first, other = ("missing" if shapes[at] is None else f"of shape {list(shapes[at] or ())}" for at in (0, rank))
    return UsageError(
        f"The ranks have built different models: {name.lstrip('.')} is {first} on rank 0, and {other} on rank {rank}. "
        "Make the same layers on every rank. If their sizes come from the data, seed its split."
    )


def global_generators(device: torch.device) -> tuple:
    """The states of torch's, Python's and NumPy's, and of the GPU's."""
    on_gpu = generators.get_state(torch.cuda.default_generators[device.index]) if device.type == "cuda" else None
    return generators.get_state(torch.default_generator), random.getstate(), np.random.get_state(), on_gpu


def set_global_generators(states: tuple, device: torch.device) -> None:
    generators.set_state(torch.default_generator, states[0])
    random.setstate(states[1])
    np.random.set_state(states[2])
    if device.type == "cuda":
        generators.set_state(torch.cuda.default_generators[device.index], states[3])


def _place(x: Tensor) -> tuple:
    return x.untyped_storage()._cdata, Geometry.of(x)


def _is_setting(value: object) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_setting, value))  # type: ignore[call-overload]
    if type(value) is dict:
        return all(map(_is_setting, value.values()))
    return value is None or isinstance(value, int | float | str)


def _checksum_of(value: object) -> int:
    """Equal values that are pickled differently only cost a needless broadcast."""
    return zlib.crc32(pickle.dumps(value))
