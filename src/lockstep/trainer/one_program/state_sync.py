"""Gives every rank the state that rank 0 has after hooks, which may have run there alone. See Note [One program].

That is the tensors (see `TensorSync`), the train and `requires_grad` flags, the settings of the optimizers and their
schedulers, and the generators. The ranks compare checksums, and send only what differs.
"""

import pickle
import random
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from lockstep.batches import generators, holdings
from lockstep.batches.holdings import Generator
from lockstep.distributed.group import Group
from lockstep.lightning_api import callbacks_of, datamodule_of, pl
from lockstep.messages import UsageError
from lockstep.sharding.tensor import version
from lockstep.trainer.one_program.tensor_sync import TensorSync


class StateReport(NamedTuple):
    """What a rank tells the others after hooks."""

    written: list[str]  # the names of tensors
    settings: int  # a checksum
    generators: int  # a checksum
    written_slices: list[str]  # the names of weights that fsdp has cut


class _Settings(NamedTuple):
    tables: list[dict[str, object]]  # the plain values of each group of weights, and of each scheduler
    training: dict[str, bool]  # by layer
    requires_grad: dict[str, bool]  # by weight


class GlobalGenerators(NamedTuple):
    """The states of the generators that a process shares."""

    of_torch: object
    of_python: tuple[object, ...]
    of_numpy: Any
    of_gpu: object  # None on a CPU

    @classmethod
    def capture(cls, device: torch.device) -> "GlobalGenerators":
        of_gpu = None
        if device.type == "cuda":
            of_gpu = generators.get_state(torch.cuda.default_generators[device.index])
        return cls(generators.get_state(torch.default_generator), random.getstate(), np.random.get_state(), of_gpu)

    def restore(self, device: torch.device) -> None:
        generators.set_state(torch.default_generator, self.of_torch)
        random.setstate(self.of_python)
        np.random.set_state(self.of_numpy)
        if device.type == "cuda":
            generators.set_state(torch.cuda.default_generators[device.index], self.of_gpu)


class StateSync:
    """All ranks call each method together: `watch`, then the hooks, then `mend` with everyone's `report`."""

    def __init__(self, trainer: pl.Trainer, group: Group, device: torch.device) -> None:
        self._trainer = trainer
        self._group = group
        self._device = device
        self.is_watching = True  # the hooks of the set-up have run already, so nothing is marked
        self._is_thorough = True
        self._tensors = TensorSync(trainer, group)
        self._generators: dict[str, Generator] = {}  # of the module, the data module and the callbacks, by path
        self._slice_versions = self._versions_of_slices()

    def watch(self, thorough: bool) -> None:
        """`thorough` takes in the optimizers' state and new generators, which would be too slow for each batch."""
        if self.is_watching:
            return
        self.is_watching = True
        self._is_thorough = thorough
        self._slice_versions = self._versions_of_slices()
        self._tensors.mark(with_optimizers=thorough)

    def report(self) -> StateReport:
        if not self.is_watching:  # a scheduler has run all the same
            return StateReport([], _checksum_of(self._settings()), 0, [])
        if self._is_thorough:
            self._find_generators()
        written = self._tensors.written()
        slices = [name for name, now in self._versions_of_slices().items() if now != self._slice_versions.get(name)]
        return StateReport(written, _checksum_of(self._settings()), _checksum_of(self._generator_states()), slices)

    def mend(self, reports: Sequence[StateReport]) -> None:
        _check_slices(reports)
        written = {name for report in reports for name in report.written}
        if written:
            self._tensors.take_from_first_rank(sorted(written))
        if len({report.settings for report in reports}) > 1:
            self._take_settings()
        if len({report.generators for report in reports}) > 1:
            self._take_generators()
        self.is_watching = False
        self._tensors.forget_marks()

    def _versions_of_slices(self) -> dict[str, int]:
        weights = self._trainer.lightning_module.named_parameters()
        return {name: version(weight) for name, weight in weights if hasattr(weight, "device_mesh")}

    # Settings

    def _settings(self) -> _Settings:
        tables = [_plain_items(table) for table in self._setting_tables()]
        if not self.is_watching:
            return _Settings(tables, {}, {})
        module = self._trainer.lightning_module
        training = {path: getattr(layer, "training", False) for path, layer in module.named_modules()}
        requires_grad = {name: weight.requires_grad for name, weight in module.named_parameters()}
        return _Settings(tables, training, requires_grad)

    def _setting_tables(self) -> list[dict[str, object]]:
        tables = [group for optimizer in self._trainer.optimizers for group in optimizer.param_groups]
        if self.is_watching and self._is_thorough:
            tables += [vars(config.scheduler) for config in self._trainer.lr_scheduler_configs]
        return tables

    def _take_settings(self) -> None:
        first = self._group.broadcast("the first rank's settings", self._settings())
        tables = self._setting_tables()
        if len(set(self._group.all_gather_object("the check of the optimizers", len(tables)))) > 1:
            raise UsageError("The ranks' optimizers have different groups of weights. Add a group on every rank.")
        for table, values in zip(tables, first.tables, strict=True):
            table.update(values)
        module = self._trainer.lightning_module
        for path, layer in module.named_modules():
            is_training = getattr(layer, "training", False)  # frozen TorchScript has no flag
            if first.training.get(path, is_training) != is_training:
                layer.training = first.training[path]
        for name, weight in module.named_parameters():
            if first.requires_grad.get(name, weight.requires_grad) != weight.requires_grad:
                weight.requires_grad = first.requires_grad[name]

    # Generators

    def _find_generators(self) -> None:
        trainer = self._trainer
        owners = {
            "module": trainer.lightning_module,
            "data": datamodule_of(trainer),
            "callbacks": callbacks_of(trainer),
        }
        self._generators = holdings.generators(owners, (trainer, *trainer.loggers))

    def _generator_states(self) -> tuple[GlobalGenerators, dict[str, object]]:
        by_path = {path: generators.get_state(generator) for path, generator in self._generators.items()}
        return GlobalGenerators.capture(self._device), by_path

    def _take_generators(self) -> None:
        shared, by_path = self._group.broadcast("the first rank's generators", self._generator_states())
        shared.restore(self._device)
        for path in by_path.keys() & self._generators.keys():
            generators.set_state(self._generators[path], by_path[path])


def _check_slices(reports: Sequence[StateReport]) -> None:
    by_rank = [set(report.written_slices) for report in reports]
    on_some_ranks = set.union(*by_rank) - set.intersection(*by_rank)
    if on_some_ranks:
        raise UsageError(
            f"A hook has changed {min(on_some_ranks)} on some ranks only. Under fsdp each rank holds a slice of "
            "it, so change it on every rank, or before the Trainer runs."
        )


def _plain_items(table: dict[str, object]) -> dict[str, object]:
    return {key: value for key, value in table.items() if _is_setting(value)}


def _is_setting(value: object) -> bool:
    """Whether it holds nothing but numbers and text."""
    if type(value) is list or type(value) is tuple:
        return all(map(_is_setting, value))
    if type(value) is dict:
        return all(map(_is_setting, value.values()))
    return value is None or isinstance(value, int | float | str)


def _checksum_of(value: object) -> int:
    """Equal values that are pickled differently only cost a needless broadcast."""
    return zlib.crc32(pickle.dumps(value))
