"""Slices a model's weights over the ranks, runs steps on them, and gives them back."""

import ctypes
import platform
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial, wraps
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from lockstep.distributed import gradients
from lockstep.distributed.fsdp import tensors
from lockstep.distributed.fsdp.block import Block
from lockstep.distributed.fsdp.traffic import Traffic
from lockstep.distributed.fsdp.weights import Weight
from lockstep.distributed.gradients import Grads
from lockstep.distributed.group import Group

LARGE_MODEL_BYTES = 2**28


class ShardedModel:
    """From its creation until `close`, the module's parameters are DTensors, with rank 0's values. Steps go by `run`.

    The module may be on the CPU, and is moved to the device in slices. `layers` become blocks.
    """

    def __init__(self, module: nn.Module, layers: list[nn.Module], group: Group, device: torch.device) -> None:
        self.module, self.group, self.device, self.traffic = module, group, device, Traffic(group, device)
        self.weights = _find_weights(module, device)
        give_back_freed_memory(module, device)
        self._wrappers, self._between_steps, self._guards = ExitStack(), ExitStack(), ExitStack()
        mesh = DeviceMesh.from_group(dist.group.WORLD, device.type)  # type: ignore[arg-type]
        rest = {id(weight.original): weight for weight in self.weights}
        self._layers = {
            layer: Block([rest.pop(id(each)) for each in layer.parameters()], self.traffic, mesh, None)
            for layer in layers
        }
        self._root = Block(list(rest.values()), self.traffic, mesh, list(self._layers.values()))
        self._blocks = [*self._layers.values(), self._root]
        self._root.holder(tuple)  # FSDP2 starts up at the root's first call, and may move the slices
        for block in self._blocks:
            block.find_whole_weights()
        self.traffic.local = {weight.number: weight.sharded.detach().to_local() for weight in self.weights}

        self._show(lambda weight: None)
        module.to(device)
        group.share(list(module.buffers()))
        self._show(lambda weight: weight.sharded)
        self._wrap_layers()
        self._expect_calls()
        self._guards.enter_context(tensors.guarded(group))
        group.overdue = self.traffic.settle

    def close(self, gather: bool, progress: Callable[[str], Any] = str) -> None:
        """With `gather`, which all ranks must ask for, the module gets its own parameters back, whole, on the CPU."""
        for stack in (self._wrappers, self._between_steps, self._guards):
            stack.close()
        if gather:
            self.traffic.settle()
        self.group.overdue = None
        gradients.take([weight.sharded for weight in self.weights])
        for weight in self.weights if gather else ():
            progress("the gathering of the weights")
            weight.give_back(tensors.whole(weight.sharded, self.group, self.device).cpu())

    def run(self, step: Callable[[], Any], keep_gradients: bool) -> Any:
        """One shard's forward and backward pass. Ranks may run different numbers of them: see Note [Rounds]."""
        for weight in self.weights:
            weight.check()
            weight.deliver = self.traffic.push if keep_gradients else None
        with self._instead_of_slices(lambda weight: weight.absent):
            try:
                result = self._root.call(step)
            except BaseException as error:
                # A backward pass that is cut short leaves FSDP2 in mid-air, and only newer releases recover.
                if hasattr(self._root.holder, "reset_iter_state"):
                    self._root.holder.reset_iter_state()
                elif isinstance(error, torch.OutOfMemoryError):
                    raise RuntimeError("A step ran out of memory. Pin more shards, or use more devices.") from error
                raise
            self._refuse_changes()
        return result

    @contextmanager
    def ordinary(self) -> Iterator[None]:
        """Meanwhile the module is an ordinary one, with all its weights whole. Changes to them are not kept."""

        def whole(weight: Weight) -> Tensor:
            values = weight.whole.detach() if weight.is_sliced else self.traffic.local[weight.number].clone()
            return nn.Parameter(values, weight.sharded.requires_grad)

        self._wrappers.close()
        try:
            for block in self._blocks:
                block.holder.unshard()
            with self._instead_of_slices(whole):
                yield
        finally:
            self._wrap_layers()

    @contextmanager
    def _instead_of_slices(self, form: Callable[[Weight], Tensor]) -> Iterator[None]:
        self._between_steps.close()
        try:
            self._show(form)
            yield
        finally:
            for block in self._blocks:
                block.holder.reshard()
                block.differences.clear()
            self._show(lambda weight: weight.sharded)
            self._expect_calls()

    def _show(self, form: Callable[[Weight], Tensor | None]) -> None:
        for weight in self.weights:
            weight.show(form(weight))

    def _refuse_changes(self) -> None:
        if differences := [each for block in self._blocks for each in block.differences]:
            weights, sizes = zip(*differences, strict=True)
            for weight, size in zip(weights, torch.stack(sizes).tolist(), strict=True):
                if size > 0:
                    raise weight.changed_in_step()

    def _wrap_layers(self) -> None:
        for layer, block in self._layers.items():
            if "forward" in vars(layer):
                self._wrappers.callback(vars(layer).update, forward=layer.forward)
            self._wrappers.callback(vars(layer).pop, "forward")
            call = torch.compiler.disable(partial(block.call, layer.forward))
            vars(layer)["forward"] = wraps(layer.forward)(call)

    def _expect_calls(self) -> None:
        """Let a hook or a callback call any part of the model, on any rank, without gradients."""
        calls: list[tuple[nn.Module, ExitStack]] = []

        def enter(module: nn.Module, _arguments: tuple) -> None:
            if not calls and any(isinstance(each, DTensor) for each in module.parameters()):
                calls.append((module, stack := ExitStack()))
                stack.enter_context(torch.no_grad())
                self._root.holder.unshard()
                stack.callback(self._root.holder.reshard)
                stack.enter_context(self._root.shown())

        def leave(module: nn.Module, *_: Any) -> None:
            if calls and calls[0][0] is module:
                calls.pop()[1].close()

        self._between_steps.callback(register_module_forward_pre_hook(enter).remove)
        self._between_steps.callback(register_module_forward_hook(leave, always_call=True).remove)


class ShardedReducer:
    """Stands in for `Reducer`. The sums are made while the shards run, so only their fate is decided here."""

    def __init__(self, model: ShardedModel) -> None:
        self.weights, self.traffic = model.weights, model.traffic

    def start(self, parameters: Sequence[Tensor], overlap: bool) -> None:
        pass

    def last_backward(self) -> AbstractContextManager:
        return nullcontext()

    def abandon(self) -> None:
        self.traffic.settle()
        self.traffic.take_sums()

    def reduce(
        self, parameters: Sequence[Tensor], parts: list[Grads], used_anywhere: int, factor: float, last: bool
    ) -> Grads:
        """The batch's gradients as DTensors, whether or not it is the `last`. The ranks must have had an exchange."""
        sums = self.traffic.take_sums()
        if not used_anywhere:
            sums = {}
        if sums and factor != 1:
            torch._foreach_mul_(list(sums.values()), factor)
        return [
            tensors.from_local(sums[weight.number], weight.sharded) if weight.number in sums else None
            for weight in self.weights
        ]


def give_back_freed_memory(module: nn.Module, device: torch.device) -> None:
    """In glibc's heap the gathers leave holes that add up to several models. So a large one's tensors stay out of it.

    That costs time, since the system must clear each page again.
    """
    is_large = sum(parameter.nbytes for parameter in module.parameters()) > LARGE_MODEL_BYTES
    if is_large and device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        mmap_threshold, mmap_max = -3, -4
        for setting, value in ((mmap_threshold, 2**20), (mmap_max, 2**16)):
            ctypes.CDLL(None).mallopt(setting, value)


def _find_weights(module: nn.Module, device: torch.device) -> list[Weight]:
    """FSDP2 takes no scalars, and one dtype. The few other parameters stay whole on every rank."""
    sizes: Counter[torch.dtype] = Counter()
    for parameter in module.parameters():
        sizes[parameter.dtype] += parameter.numel()
    found = {}
    for number, (name, parameter) in enumerate(module.named_parameters()):
        is_sliced = parameter.ndim > 0 and parameter.numel() > 0 and parameter.dtype == sizes.most_common(1)[0][0]
        found[id(parameter)] = Weight(number, name, parameter, is_sliced, device)
    for layer in module.modules():
        for name, held in layer._parameters.items():
            if held is not None:
                found[id(held)].places.append((layer, name))
    return list(found.values())
