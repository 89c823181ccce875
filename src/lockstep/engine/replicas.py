"""The model on each device, and for each shard that must be alive at the same time."""

import copy
import types
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torchmetrics import Metric

from lockstep.distributed import copies
from lockstep.merging import attributes
from lockstep.merging.attributes import HOOKS, SIMPLE

_STRUCTURE = {"_parameters", "_buffers", "_modules", "_compiled_call_impl", *HOOKS}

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
    """A model that one shard at a time runs on. This class itself holds the user's own module, the main replica."""

    def __init__(self, module: Any, device: torch.device) -> None:
        self.module, self.device = module, device
        self.modules = walk(module)
        self.parameters: list[Tensor] = list(module.parameters())
        self.norms = [layer for layer in self.modules if isinstance(layer, _BatchNorm)]
        self.scratch_metrics: dict[str, tuple[Metric, Metric]] = {}  # by name: the real one, and a copy
        self._structure = self._current_structure()
        self._slots = [
            (at, name)
            for at, layer in enumerate(self.modules)
            for name, buffer in layer._buffers.items()
            if buffer is not None and name not in layer._non_persistent_buffers_set
        ]

    def run(self, step: Callable[[], Any]) -> Any:
        """A shard's step and backward pass go through here, for a replica that has to prepare its weights."""
        return step()

    def copy(self, device: torch.device) -> "Replica":
        return ReplicaCopy(self, device)

    def outdated(self) -> bool:
        """Whether a hook has added, replaced or renamed a layer, a parameter or a buffer, as pruning does."""
        return self._current_structure() != self._structure

    def _current_structure(self) -> list:
        parts = [
            (name, id(part))
            for m in self.modules
            for each in (m._modules, m._parameters)
            for name, part in each.items()
        ]
        return [parts, sum(len(layer._buffers) for layer in self.modules)]

    def buffers(self, statistics: bool) -> dict[Slot, Tensor]:
        """The statistics of layers that update them, or else the other buffers that checkpoints hold."""
        return {
            (at, name): buffer
            for at, name in self._slots
            if ("track_running_stats" in vars(self.modules[at])) == statistics
            if (buffer := self.modules[at]._buffers[name]) is not None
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


class ReplicaCopy(Replica):
    """A copy with parameters and attributes of its own, which follows its source before each batch.

    It is not a deep copy, which would copy the trainer, leave lambdas pointing at the original, and fail on a tensor
    that is part of a graph. Metrics are shared, since a step's calls of them are only recorded.
    """

    def __init__(self, source: Replica, device: torch.device) -> None:
        self.source, self.device = source, device
        self.shares_hook_state = False  # a forward hook keeps something where all replicas see it
        self._twins: dict[int, Any] = {}
        self._compiled: dict[int, Callable] = {}
        for module in source.modules:
            self._twins[id(module)] = module if isinstance(module, Metric) else object.__new__(type(module))
        for parameter in source.parameters:
            self._twins[id(parameter)] = nn.Parameter(parameter.detach().to(device), parameter.requires_grad)
        self._copied = [module for module in source.modules if not isinstance(module, Metric)]
        for module in self._copied:
            vars(self._twins[id(module)]).update(
                _modules={name: self._twins.get(id(child)) for name, child in module._modules.items()},
                _parameters={name: self._twins.get(id(value)) for name, value in module._parameters.items()},
            )
        self.follow()
        super().__init__(self._twins[id(source.module)], device)
        self.parameters = [self._twins[id(parameter)] for parameter in source.parameters]

    @torch.inference_mode(False)
    def follow(self, grown: Collection[tuple] = (), own_memory: bool = False) -> None:
        """Take over the source's weights, buffers, modes and attributes. Steps only append to the `grown` lists."""
        self.follow_weights(self.source.parameters, own_memory)
        buffers = [buffer for module in self._copied for buffer in module._buffers.values() if buffer is not None]
        self._memo = self._twins | {
            id(old): new.detach() for old, new in zip(buffers, self._moved(buffers), strict=True)
        }
        for path in grown:
            if isinstance(found := attributes.locate(self.source.module, path)[1], list | deque):
                self._memo[id(found)] = copy.copy(found)
        for module in self._copied:
            state = vars(self._twins[id(module)])
            for name in state.keys() - vars(module).keys() - _STRUCTURE:
                del state[name]
            state["_buffers"] = {name: self._memo.get(id(buffer)) for name, buffer in module._buffers.items()}
            for name, value in vars(module).items():
                if name not in _STRUCTURE:
                    # Most attributes are flags and empty dicts of hooks.
                    simple = type(value) in SIMPLE or name in attributes.BOOKKEEPING
                    state[name] = value if simple and not (name.endswith("hooks") and value) else self._translate(value)
            if "_orig_mod" in module._modules:  # `torch.compile(layer)` holds the layer inside its `forward`
                self._recompile(self._twins[id(module)])
            if "_device" in state:
                state["_device"] = self.device
            if vars(module).get("_compiled_call_impl") and "_compiled_call_impl" not in state:
                self._twins[id(module)].compile()
        for module in self._copied:  # last, since only what the attributes lead to has been copied
            for name in HOOKS:
                hooks = vars(module)[name]
                twins = {key: self._hook(hook) for key, hook in hooks.items()} if hooks else {}
                vars(self._twins[id(module)])[name] = type(hooks)(twins)

    def _recompile(self, wrapper: Any) -> None:
        if id(wrapper) not in self._compiled:
            self._compiled[id(wrapper)] = wrapper.dynamo_ctx(wrapper._orig_mod.__call__)
        vars(wrapper)["forward"] = self._compiled[id(wrapper)]

    def follow_weights(self, parameters: Sequence[Tensor], own_memory: bool) -> None:
        for parameter, value in zip(parameters, self._moved(parameters), strict=True):
            twin = self._twins[id(parameter)]
            twin.data = value.detach().clone() if own_memory and value is parameter else value.detach()
            twin.requires_grad = parameter.requires_grad
            if type(parameter) is nn.Parameter:
                vars(twin).update(vars(parameter))  # flags such as `no_decay`
            if parameter._backward_hooks:
                twin._backward_hooks = parameter._backward_hooks

    def _moved(self, tensors: Sequence[Tensor]) -> list[Any]:
        """What the model keeps on another device, such as the CPU, stays there."""
        moved = copies.move(
            [tensor if tensor.device == self.source.device else None for tensor in tensors], self.device
        )
        return [old if new is None else new for old, new in zip(tensors, moved, strict=True)]

    def _hook(self, hook: Any) -> Any:
        """An object that only the hook leads to stays shared, since the step may reach it in another way."""
        owner = getattr(hook, "__self__", None) or getattr(hook, "func", hook)
        held = attributes.closed_over(owner).values() if isinstance(owner, types.FunctionType) else [owner]
        held = [*held, *getattr(hook, "args", ()), *getattr(hook, "keywords", {}).values()]
        mutable = [each for each in held if isinstance(each, dict | list | set) or attributes.is_helper(each)]
        self.shares_hook_state |= any(id(each) not in self._memo for each in mutable)
        return self._translate(hook, may_copy=False)

    def _translate(self, value: Any, depth: int = 6, may_copy: bool = True) -> Any:
        """The value as this replica needs it."""
        if type(value) in SIMPLE:
            return value
        if id(value) in self._memo:
            return self._memo[id(value)]
        if isinstance(value, Tensor):
            self._memo[id(value)] = value.detach().to(
                self.device if value.device == self.source.device else value.device
            )
            return self._memo[id(value)]
        inner = partial(self._translate, depth=depth - 1, may_copy=may_copy)
        if depth == 0:
            return value
        if type(value) is tuple:
            return tuple(map(inner, value))
        if isinstance(value, tuple) and hasattr(value, "_make"):
            return value._make(map(inner, value))
        if isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, inner(value.__self__))
        if isinstance(value, partial):
            return partial(
                inner(value.func), *inner(value.args), **{key: inner(each) for key, each in value.keywords.items()}
            )
        if isinstance(value, types.FunctionType) and value.__closure__:
            cells = tuple(map(self._cell, value.__closure__))
            function = types.FunctionType(value.__code__, value.__globals__, value.__name__, value.__defaults__, cells)
            function.__kwdefaults__ = value.__kwdefaults__
            return function
        return self._copy(value, inner) if may_copy else value

    def _copy(self, value: Any, translate: Any) -> Any:
        kind: Any = type(value)
        holder: Any
        if isinstance(value, dict | list | deque | set):
            twin = holder = copy.copy(value)
        elif attributes.is_helper(value) and kind.__new__ in (object.__new__, types.SimpleNamespace.__new__):
            twin = kind.__new__(kind)
            holder = vars(twin)
            holder.update(vars(value))
        else:
            return value
        self._memo[id(value)] = twin
        if not {*map(type, holder.values() if isinstance(holder, dict) else holder)} <= SIMPLE:
            for key, item in list(attributes.slots(holder)):
                holder[key] = translate(item)
        if isinstance(holder, dict) and not {*map(type, holder)} <= SIMPLE:  # keyed by parameters or layers
            items = [(self._twins.get(id(key), key), item) for key, item in holder.items()]
            holder.clear()
            holder.update(dict(items))
        return twin

    def _cell(self, cell: types.CellType) -> types.CellType:
        try:
            if type(cell.cell_contents) is Tensor and cell.cell_contents.device == self.source.device != self.device:
                return types.CellType(self._translate(cell.cell_contents))
            return types.CellType(self._memo[id(cell.cell_contents)])
        except (KeyError, ValueError):  # not a part of the model, or not yet assigned
            return cell
