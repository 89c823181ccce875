"""Builds a model for fsdp with real weights on the first rank only. See Note [One copy of the model].

The other ranks run the constructor too, with each parameter on the meta device from the moment that it is registered.
A constructor may need the values, or draw random numbers that the skipped weights would have changed. Then a rank's
model fails to build or is not the first rank's, and that rank builds it again in the ordinary way.
"""

import warnings
import zlib
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.weak import WeakIdKeyDictionary

from lockstep.batches.holdings import Value, holdings
from lockstep.distributed.fsdp import absent
from lockstep.distributed.fsdp.host_memory import is_large
from lockstep.distributed.group import Group
from lockstep.messages import notice
from lockstep.sharding.memory import has_plain_memory
from lockstep.trainer.checksums import checksums

Model = TypeVar("Model", bound=nn.Module)


def build(make: Callable[[], Model], group: Group) -> Model:
    """All ranks call this together. `make` seeds the generators and calls the constructor."""
    model: Model | None = None
    problem = None
    is_first = group.rank == 0
    hook: Callable = _keep if is_first else _ToMeta()
    # On every rank, since torch numbers all hooks, and the models are compared.
    with register_module_parameter_registration_hook(hook):
        if is_first:
            model = make()
        else:
            try:
                with warnings.catch_warnings(action="ignore"):  # of copies to the meta device
                    model = make()
            except Exception as error:  # a real fault is raised again below, and by the first rank
                problem = f"its constructor needs their values ({_first_line(error)})"
    has_drawn = _has_drawn()
    emptied = [] if model is None or is_first else _replace_meta_tensors(model)
    first = group.broadcast("the first rank's model", _contents(model) if is_first else None)
    if model is not None and not is_first:
        problem = _difference(_contents(model), first, has_drawn)
    if model is None or problem:
        emptied = []
        model = make()
    absent.start_serving(model, group)
    for parameter in emptied:
        parameter.__class__ = absent.AbsentParameter
    problems = [each for each in group.exchange("the building of the model", problem) if each]
    if problems and is_large(model):
        notice(f"Every rank has built the whole model in host memory, since {problems[0]}.")
    return model


def _keep(layer: nn.Module, name: str, parameter: nn.Parameter) -> None:
    """Leaves the parameter as it is."""


class _ToMeta:
    """A parameter that is registered twice, as a tied one is, stays one."""

    def __init__(self) -> None:
        self._replacements = WeakIdKeyDictionary()

    def __call__(self, layer: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        if type(parameter) is not nn.Parameter or parameter.is_meta:
            return parameter
        if parameter not in self._replacements:
            self._replacements[parameter] = _like(parameter, parameter.detach().to("meta"))
        return self._replacements[parameter]


def _like(parameter: nn.Parameter, values: Tensor) -> nn.Parameter:
    made = nn.Parameter(values, parameter.requires_grad)
    vars(made).update(vars(parameter))
    return made


def _replace_meta_tensors(model: nn.Module) -> list[nn.Parameter]:
    """By tensors on the CPU, as the first rank has. Returns the new parameters, which hold no memory."""
    emptied = {
        parameter: _like(parameter, torch.zeros((), dtype=parameter.dtype).expand(parameter.shape))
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
    return list(emptied.values())


def _has_drawn() -> bool:
    """Whether torch's generator has been used since it was seeded."""
    return not torch.equal(torch.get_rng_state(), torch.Generator().manual_seed(torch.initial_seed()).get_state())


def _contents(model: nn.Module | None) -> dict[str, tuple[bool, str]]:
    """For each value that the model holds, by its path: whether it is a tensor, and a short description."""
    assert model is not None
    sent = {id(each) for each in (*model.parameters(), *model.buffers())}
    found = {}
    for path, value in holdings(model):
        if isinstance(value, Value) and ".__class__" not in path:  # a class is not the constructor's work
            found[path] = isinstance(value, Tensor), "sent" if id(value) in sent else _describe(value)
    return found


def _describe(value: Value) -> str:
    if isinstance(value, Tensor):
        return str(checksums([value])) if has_plain_memory(value) and not value.is_meta else value.device.type
    return str(zlib.crc32(value.tobytes() if isinstance(value, np.ndarray) else repr(value).encode()))


def _difference(own: dict[str, tuple[bool, str]], first: dict[str, tuple[bool, str]], has_drawn: bool) -> str | None:
    """A number or a text counts only if it may have been drawn. Others, such as the time, may well differ."""
    for path in sorted(own.keys() | first.keys()):
        is_tensor, _ = own.get(path) or first[path]
        if own.get(path) != first.get(path) and (is_tensor or has_drawn):
            name = path.replace("._modules", "").replace("._parameters", "")
            return f"self{name} would differ without the weights"
    return None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200]
