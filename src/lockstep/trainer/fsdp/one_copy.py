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
    """Return the model: real on the first rank, and with absent parameters on the others.

    All ranks call this together. `make` seeds the generators and calls the constructor.
    """
    model = _build_real(make, group) if group.rank == 0 else _try_without_values(make, group)
    has_failed = group.all_gather_object("the building", model is None)
    # A rank's turn is its local rank, so the nodes work side by side.
    turns = {rank % ranks_on_node for rank in range(group.size) if has_failed[rank]}
    for turn in sorted(turns):
        if model is None and turn == group.rank % ranks_on_node:
            model = make()
            _make_absent(model)
            host_memory.trim_heap()
        group.barrier("a turn at building the model")
    assert model is not None
    absent.start_serving(model, group)
    return model


def _build_real(make: Callable[[], Model], group: Group) -> Model:
    """On the first rank. It tells the others what the model holds, for them to compare."""
    # A hook here too, since torch numbers all hooks, and the models are compared.
    with register_module_parameter_registration_hook(_keep):
        model = make()
    group.broadcast("the first rank's model", _contents(model))
    return model


def _try_without_values(make: Callable[[], Model], group: Group) -> Model | None:
    """On the other ranks. Returns None if the constructor fails without values, or builds another model."""
    to_meta: Callable[..., Any] = _ToMeta()  # torch's annotation denies that such a hook may return a parameter
    try:
        with register_module_parameter_registration_hook(to_meta), warnings.catch_warnings(action="ignore"):
            model = make()
    except Exception:  # a real fault is raised by the first rank, or in the second try
        group.broadcast("the first rank's model", None)
        return None
    has_drawn = _has_drawn()
    _replace_meta_tensors(model)
    first_ranks_contents = group.broadcast("the first rank's model", None)
    if not _is_same(_contents(model), first_ranks_contents, has_drawn):
        return None
    _make_absent(model)
    return model


def _make_absent(model: nn.Module) -> None:
    """Free the values of the plain parameters, which will be fetched from the first rank if they are used."""
    for parameter in model.parameters():
        if type(parameter) is nn.Parameter and parameter.is_cpu and has_plain_memory(parameter):
            parameter.data = _without_memory(parameter)
            parameter.__class__ = absent.AbsentParameter


def _without_memory(like: Tensor) -> Tensor:
    return torch.zeros((), dtype=like.dtype).expand(like.shape)


def _keep(layer: nn.Module, name: str, parameter: nn.Parameter) -> None:
    """A registration hook that leaves the parameter as it is."""


class _ToMeta:
    """A registration hook that moves each parameter to the meta device. One that is registered twice stays tied."""

    def __init__(self) -> None:
        self._replacements = WeakIdKeyDictionary()

    def __call__(self, layer: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        if type(parameter) is not nn.Parameter or parameter.is_meta:
            return parameter
        if parameter not in self._replacements:
            self._replacements[parameter] = _parameter_like(parameter, parameter.detach().to("meta"))
        return self._replacements[parameter]


def _parameter_like(parameter: nn.Parameter, values: Tensor) -> nn.Parameter:
    """A new parameter with these values, and with the attributes that the user has set on `parameter`."""
    made = nn.Parameter(values, parameter.requires_grad)
    vars(made).update(vars(parameter))
    return made


def _replace_meta_tensors(model: nn.Module) -> None:
    """Replace meta parameters and buffers by tensors on the CPU, where the first rank has its own."""
    replacements = {
        parameter: _parameter_like(parameter, _without_memory(parameter))
        for parameter in model.parameters()
        if parameter.is_meta and type(parameter) is nn.Parameter
    }
    for layer in model.modules():
        for name, parameter in list(layer.named_parameters(recurse=False, remove_duplicate=False)):
            if parameter in replacements:
                setattr(layer, name, replacements[parameter])
        for name, buffer in list(layer.named_buffers(recurse=False, remove_duplicate=False)):
            if buffer.is_meta:  # the strategy gives every rank the first one's buffers
                setattr(layer, name, torch.zeros_like(buffer, device="cpu"))


def _has_drawn() -> bool:
    """Whether torch's generator has been used since it was seeded."""
    return not torch.equal(torch.get_rng_state(), torch.Generator().manual_seed(torch.initial_seed()).get_state())


class _Held(NamedTuple):
    """A value that a model holds, in a form that the ranks can compare."""

    description: str
    # A tensor or a device must always be the first rank's. A number or a text must only if it may have been drawn from
    # the generator, since others, such as the time, may differ anyway.
    must_match: bool


def _contents(model: nn.Module) -> dict[str, _Held]:
    """The values that the model holds, by their paths."""
    # The strategy will send the first rank's parameters and buffers, so their values do not matter here.
    sent = {id(each) for each in (*model.parameters(), *model.buffers()) if not each.is_meta}
    found = {}
    for path, value in holdings(model):
        if not isinstance(value, Value) or ".__class__" in path:  # a class is not the constructor's work
            continue
        description = "sent" if id(value) in sent else _describe(value)
        found[path] = _Held(description, must_match=isinstance(value, Tensor))
    for path, layer in model.named_modules():
        for name, attribute in vars(layer).items():
            if isinstance(attribute, torch.device):
                found[f"{path}.{name}"] = _Held(attribute.type, must_match=True)
    return found


def _describe(value: Value) -> str:
    """A checksum of the value. For a tensor whose values cannot be read, its kind of device."""
    if isinstance(value, Tensor):
        if has_plain_memory(value) and not value.is_meta:
            return str(checksums([value]))
        return value.device.type
    if isinstance(value, np.ndarray):
        return str(zlib.crc32(value.tobytes()))
    return str(zlib.crc32(repr(value).encode()))


def _is_same(own: dict[str, _Held], first: dict[str, _Held], has_drawn: bool) -> bool:
    """Whether this rank's `_contents` are the first rank's, in all that must match."""
    differing = own.items() ^ first.items()
    return not any(held.must_match or has_drawn for _, held in differing)
