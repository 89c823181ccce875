"""Builds a model for fsdp with real weights on the first rank only. See Note [One copy of the model].

The other ranks run the constructor too, with each parameter on the meta device from the moment that it is registered.
A constructor may need the values, or draw random numbers that the skipped weights would have changed. Then a rank's
model fails to build or is not the first rank's. Those ranks build it again in the ordinary way and let go of the
values, and they take turns at that, so that a node holds two copies at most.
"""

import warnings
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.weak import WeakIdKeyDictionary

from lockstep.batches.holdings import Value, holdings
from lockstep.distributed.fsdp import absent, host_memory
from lockstep.distributed.group import Group
from lockstep.sharding.memory import has_plain_memory
from lockstep.trainer.one_program.checksums import checksums

Model = TypeVar("Model", bound=nn.Module)


def build(make: Callable[[], Model], group: Group, ranks_on_node: int) -> Model:
    """All ranks call this together. `make` seeds the generators and calls the constructor."""
    model = _first_try(make, group)
    needing_values = [
        rank for rank, failed in enumerate(group.all_gather_object("the building", model is None)) if failed
    ]
    for turn in sorted({rank % ranks_on_node for rank in needing_values}):
        if model is None and turn == group.rank % ranks_on_node:
            model = make()
            _make_absent(model)
            host_memory.trim_heap()
        group.all_gather_object("a turn at building the model")
    assert model is not None
    absent.start_serving(model, group)
    return model


def _first_try(make: Callable[[], Model], group: Group) -> Model | None:
    """The real model on the first rank. On the others one without values, or None if that is not the same model."""
    if group.rank == 0:
        # A hook here too, since torch numbers all hooks, and the models are compared.
        with register_module_parameter_registration_hook(_keep):
            model = make()
        group.broadcast("the first rank's model", _contents(model))
        return model
    try:
        with register_module_parameter_registration_hook(_ToMeta()), warnings.catch_warnings(action="ignore"):
            model = make()
    except Exception:  # a real fault is raised by the first rank, or in the second try
        group.broadcast("the first rank's model", None)
        return None
    has_drawn = _has_drawn()
    _replace_meta_tensors(model)
    first = group.broadcast("the first rank's model", None)
    if not _is_same(_contents(model), first, has_drawn):
        return None
    _make_absent(model)
    return model


def _make_absent(model: nn.Module) -> None:
    for parameter in model.parameters():
        if type(parameter) is nn.Parameter and parameter.is_cpu and has_plain_memory(parameter):
            parameter.data = _without_memory(parameter)
            parameter.__class__ = absent.AbsentParameter


def _without_memory(like: Tensor) -> Tensor:
    return torch.zeros((), dtype=like.dtype).expand(like.shape)


def _keep(layer: nn.Module, name: str, parameter: nn.Parameter) -> None:
    """Leaves the parameter as it is."""


class _ToMeta:
    """A parameter that is registered twice, as a tied one is, stays one."""

    def __init__(self) -> None:
        self._replacements = WeakIdKeyDictionary()

    def __call__(self, layer: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if type(parameter) is not nn.Parameter or parameter.is_meta:
            return parameter
        if parameter not in self._replacements:
            self._replacements[parameter] = _like(parameter, parameter.detach().to("meta"))
        return self._replacements[parameter]


def _like(parameter: nn.Parameter, values: Tensor) -> nn.Parameter:
    made = nn.Parameter(values, parameter.requires_grad)
    vars(made).update(vars(parameter))
    return made


def _replace_meta_tensors(model: nn.Module) -> None:
    """By tensors on the CPU, as the first rank has."""
    emptied = {
        parameter: _like(parameter, _without_memory(parameter))
        for parameter in model.parameters()
        if parameter.is_meta and type(parameter) is nn.Parameter
    }
    for layer in model.modules():
        for name, parameter in list(layer.named_parameters(recurse=False, remove_duplicate=False)):
            if parameter in emptied:
                setattr(layer, name, emptied[parameter])
        for name, buffer in list(layer.named_buffers(recurse=False, remove_duplicate=False)):
            if buffer.is_meta:  # the strategy gives every rank the first one's buffers
                setattr(layer, name, torch.zeros_like(buffer, device="cpu"))


def _has_drawn() -> bool:
    """Whether torch's generator has been used since it was seeded."""
    return not torch.equal(torch.get_rng_state(), torch.Generator().manual_seed(torch.initial_seed()).get_state())


class _Held(NamedTuple):
    """A value that a model holds."""

    description: str
    always_counts: bool  # a number or a text counts only if it may have been drawn. Others, as the time, may differ.


def _contents(model: nn.Module) -> dict[str, _Held]:
    """By their paths."""
    sent = {id(each) for each in (*model.parameters(), *model.buffers()) if not each.is_meta}
    found = {}
    for path, value in holdings(model):
        if isinstance(value, Value) and ".__class__" not in path:  # a class is not the constructor's work
            found[path] = _Held("sent" if id(value) in sent else _describe(value), isinstance(value, Tensor))
    for path, layer in model.named_modules():
        for name, attribute in vars(layer).items():
            if isinstance(attribute, torch.device):
                found[f"{path}.{name}"] = _Held(attribute.type, always_counts=True)
    return found


def _describe(value: Value) -> str:
    if isinstance(value, Tensor):
        return str(checksums([value])) if has_plain_memory(value) and not value.is_meta else value.device.type
    return str(zlib.crc32(value.tobytes() if isinstance(value, np.ndarray) else repr(value).encode()))


def _is_same(own: dict[str, _Held], first: dict[str, _Held], has_drawn: bool) -> bool:
    differing = own.items() ^ first.items()
    return not any(held.always_counts or has_drawn for _, held in differing)
