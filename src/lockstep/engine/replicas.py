"""Copies of the model, one per device, that follow the main module."""

import copy
import types
from collections.abc import Container, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

_STRUCTURE = {"_parameters", "_buffers", "_modules", "_compiled_call_impl"}
_SIMPLE = {bool, int, float, str, set, type(None)}

Slot = tuple[int, str]  # a module's place in `Replica.modules`, and a buffer's name


def walk(module: nn.Module) -> list[nn.Module]:
    """Like `module.modules()`, without the cost of naming them."""
    found = {id(module): module}
    queue = [module]
    for parent in queue:
        for child in parent._modules.values():
            if child is not None and id(child) not in found:
                found[id(child)] = child
                queue.append(child)
    return queue


class Replica:
    """The main module, which is replica 0."""

    def __init__(self, module: Any, device: torch.device) -> None:
        self.module, self.device = module, device
        self.modules = walk(module)
        self.parameters: list[Tensor] = list(module.parameters())
        self.metrics = {name: metric for name, metric in module.named_modules() if isinstance(metric, Metric)}
        self.stand_ins: dict[str, Metric] = {}
        self._structure = self._current_structure()

    def outdated(self) -> bool:
        """Whether a hook has added or replaced a layer or a parameter."""
        return self._current_structure() != self._structure

    def _current_structure(self) -> list[int]:
        return [id(part) for m in self.modules for parts in (m._modules, m._parameters) for part in parts.values()]

    def buffers(self, statistics_only: bool = False) -> dict[Slot, Tensor]:
        """The buffers that belong to the model's state. The others are caches, and each replica's own affair."""
        return {
            (at, name): buffer
            for at, module in enumerate(self.modules)
            for name, buffer in module._buffers.items()
            if buffer is not None and name not in module._non_persistent_buffers_set
            if not statistics_only or hasattr(module, "track_running_stats")
        }

    @contextmanager
    def starting_from(self, buffers: dict[Slot, Tensor]) -> Iterator[list[Any]]:
        """Run on copies of these buffers. Afterwards the list holds what became of them."""
        own = {(at, name): self.modules[at]._buffers[name] for at, name in buffers}
        for (at, name), buffer in buffers.items():
            self.modules[at]._buffers[name] = buffer.to(self.device, copy=True)
        ended: list[Any] = []
        try:
            yield ended
        finally:
            for (at, name), original in own.items():
                ended.append(self.modules[at]._buffers[name])
                self.modules[at]._buffers[name] = original


class Follower(Replica):
    """A copy with parameters of its own, on another device or for another thread.

    It is not a deep copy, which would drop the trainer, leave lambdas pointing at the original, and fail on a tensor
    that is part of a graph.
    """

    def __init__(self, main: Replica, device: torch.device) -> None:
        self.main, self.device = main, device
        self._twins: dict[int, Any] = {id(module): object.__new__(type(module)) for module in main.modules}
        for parameter in main.parameters:
            self._twins[id(parameter)] = nn.Parameter(parameter.detach().to(device), parameter.requires_grad)
        for module in main.modules:
            vars(self._twins[id(module)]).update(
                _modules={name: self._twins.get(id(child)) for name, child in module._modules.items()},
                _parameters={name: self._twins.get(id(value)) for name, value in module._parameters.items()},
            )
        self.follow()
        super().__init__(self._twins[id(main.module)], device)

    @torch.inference_mode(False)
    def follow(self, lists: Container[str] = ()) -> None:
        """Take over the main module's weights, buffers, modes and attributes, but for the `lists` that steps fill."""
        for parameter in self.main.parameters:
            twin = self._twins[id(parameter)]
            twin.data = parameter.detach().to(self.device)  # no copy where the memory is shared
            twin.requires_grad = parameter.requires_grad
            if parameter._backward_hooks:
                twin._backward_hooks = parameter._backward_hooks
        for module in self.main.modules:
            twin = self._twins[id(module)]
            state = vars(twin)
            state["_buffers"] = {name: self._translate(buffer) for name, buffer in module._buffers.items()}
            if isinstance(module, Metric) and "_defaults" in state:
                continue  # its calls are recorded, so its state is never read here
            for name, value in vars(module).items():
                if name not in _STRUCTURE and not (module is self.main.module and name in lists):
                    # Most attributes are flags and empty dicts of hooks.
                    simple = type(value) in _SIMPLE or (name.endswith("hooks") and not value)
                    state[name] = value if simple else self._translate(value)
            if "_device" in state:
                state["_device"] = self.device
            if vars(module).get("_compiled_call_impl") and "_compiled_call_impl" not in state:
                twin.compile()

    def _translate(self, value: Any, depth: int = 3) -> Any:
        """The value as this replica needs it. Objects that cannot refer to the model are shared."""
        if id(value) in self._twins:
            return self._twins[id(value)]
        if isinstance(value, Tensor):
            return value.detach().to(self.device if value.device == self.main.device else value.device)
        if depth == 0:
            return value
        inner = partial(self._translate, depth=depth - 1)
        if isinstance(value, dict):
            twin = copy.copy(value)
            for key, item in value.items():
                twin[key] = inner(item)
            return twin
        if type(value) in (list, tuple):
            return type(value)(map(inner, value))
        if isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, inner(value.__self__))
        if isinstance(value, partial):
            return partial(inner(value.func), *inner(value.args), **inner(value.keywords))
        if isinstance(value, types.FunctionType) and value.__closure__:
            cells = tuple(map(self._cell, value.__closure__))
            function = types.FunctionType(value.__code__, value.__globals__, value.__name__, value.__defaults__, cells)
            function.__kwdefaults__ = value.__kwdefaults__
            return function
        return value

    def _cell(self, cell: types.CellType) -> types.CellType:
        try:
            return types.CellType(self._twins[id(cell.cell_contents)])
        except (KeyError, ValueError):  # not a part of the model, or not yet assigned
            return cell
