"""Where a model keeps state: its attributes and buffers, and the containers, layers and helper objects in them."""

import io
import logging
import queue
import random
import socket
import threading
from collections import deque
from collections.abc import Iterable
from enum import Enum
from functools import cache, partial
from pathlib import PurePath
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lockstep import spelling

Path = tuple  # an attribute's name, then names, keys and positions
GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
SIMPLE = {bool, int, float, str, bytes, type(None)}
HOOKS = ("_forward_hooks", "_forward_pre_hooks")
# What torch and Lightning keep on a module.
BOOKKEEPING = {*vars(nn.Module()), "_current_fx_name", "_param_requires_grad_state", "_trainer", "_hparams_initial"}
BOOKKEEPING = (BOOKKEEPING | {"_metric_attributes"}) - set(HOOKS)

_NOT_HELPERS = (
    *(type, ModuleType, FunctionType, Enum, PurePath, Tensor, np.ndarray, nn.Module, logging.Logger, *GENERATORS),
    *(
        torch.optim.Optimizer,
        torch.optim.lr_scheduler.LRScheduler,
        torch.utils.data.Dataset,
        torch.utils.data.DataLoader,
    ),
)
_RESOURCES = (io.IOBase, socket.socket, threading.Thread, queue.Queue, type(threading.Lock()), type(threading.RLock()))


def is_helper(value: Any) -> bool:
    """Whether this is a plain object, such as a meter, that can be copied and put back as it was."""
    kind: Any = type(value)
    if not _may_be_helper(kind):
        return False
    state = getattr(value, "__dict__", None)
    return type(state) is dict and not any(isinstance(part, _RESOURCES) for part in state.values())


@cache
def _may_be_helper(kind: type) -> bool:
    is_lightnings = spelling.of(kind) is not None and not hasattr(kind, "state_key")  # callbacks are the user's
    is_ours = kind.__module__.startswith(("lockstep.", "torch.", "unittest.")) and not hasattr(kind, "state_key")
    is_ours &= not kind.__module__.startswith("torch.distributions")
    return not (issubclass(kind, _NOT_HELPERS + _RESOURCES) or hasattr(kind, "__del__") or is_lightnings or is_ours)


def holders(value: Any) -> list[Any]:
    """The dicts and sequences in which a value keeps its parts."""
    if isinstance(value, dict | list | tuple | deque | set):
        return [value]
    if isinstance(value, nn.Module):
        is_open = isinstance(value._modules, dict) and not isinstance(value, Metric)  # TorchScript is not
        return [vars(value), value._buffers, value._parameters, value._modules] if is_open else []
    if isinstance(value, MethodType):  # a hook's owner
        return [{"__self__": value.__self__}]
    if isinstance(value, partial):
        return [{"func": value.func, "args": value.args, "keywords": value.keywords}]
    if isinstance(value, FunctionType):
        return [closed_over(value)]
    return [vars(value)] if is_helper(value) else []


def closed_over(function: FunctionType) -> dict[str, Any]:
    """The variables of its closure, and the global containers that it names."""
    found = {name: function.__globals__.get(name) for name in function.__code__.co_names}
    found = {name: value for name, value in found.items() if type(value) in (dict, list, set)}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            found[name] = cell.cell_contents
        except ValueError:  # not yet assigned
            continue
    return found


def slots(holder: Any) -> Iterable[tuple[Any, Any]]:
    return holder.items() if isinstance(holder, dict) else () if isinstance(holder, set) else enumerate(holder)


def locate(root: Any, path: Path) -> tuple[Any, Any]:
    """The holder of the last key in the path, and the value there or None. A class's attribute counts as a value."""
    value = root
    for key in path:
        owner, found = value, holders(value)
        holder = next((each for each in found if not isinstance(each, dict) or key in each), found[0] if found else {})
        if not isinstance(holder, dict):
            value = holder[key] if key < len(holder) else None
        else:
            value = holder.get(key, None if holder is owner else getattr(type(owner), key, None))
    return holder, value


def spelled(root: Any, path: Path, name: str = "self") -> str:
    """The path as the user would write it."""
    value = root
    for at, key in enumerate(path):
        name += f"[{key!r}]" if isinstance(value, dict | list | tuple | deque) else f".{key}"
        value = locate(root, path[: at + 1])[1]
    return name.replace("[Ellipsis]", "[...]")


def generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)


def containers(module: nn.Module) -> dict[str, Any]:
    """The module's own lists and dicts that a step might fill, and not those that hold layers or hyperparameters."""
    return {
        name: value
        for name, value in vars(module).items()
        if name not in BOOKKEEPING and name not in (*HOOKS, "_hparams")
        if (type(value) is list or isinstance(value, dict)) and not _holds_model(value)
    }


def _holds_model(value: Any) -> bool:
    first = next(iter(value.values() if isinstance(value, dict) else value), None)
    return isinstance(first, nn.Module | nn.Parameter) or callable(first)
