"""Slices a model's weights over the ranks, runs steps on them, and gives them back."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, reduce, wraps
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from lockstep.distributed.fsdp import host_memory, tensors
from lockstep.distributed.fsdp.block import Block, hidden_from_fsdp2
from lockstep.distributed.fsdp.weights import Weight
from lockstep.distributed.group import Group
from lockstep.sharding import batch_state
from lockstep.sharding.communication import collectives
from lockstep.sharding.lifetime import NeedsWhole
from lockstep.sharding.mesh import Mesh
from lockstep.sharding.tensor import LocalShards


class ShardedModel:
    """From its creation until `close`, the module's parameters are DTensors, with rank 0's values. Steps go by `run`.

    The module may be on the CPU, and is moved to the device in slices. `layers` become blocks.
    """

    def __init__(self, module: nn.Module, layers: list[nn.Module], group: Group, device: torch.device) -> None:
        self.module, self.group, self.device = module, group, device
        self.weights = _find_weights(module, group, device)
        self.changes = torch.zeros(len(self.weights), dtype=torch.float32, device=device)  # writes by steps
        host_memory.keep_out_of_the_heap(module, device)
        self._wrappers, self._between_steps, self._guards = ExitStack(), ExitStack(), ExitStack()
        mesh = DeviceMesh.from_group(dist.group.WORLD, device.type)  # type: ignore[arg-type]
        rest = {id(weight.original): weight for weight in self.weights}
        self._layers = {
            layer: Block([rest.pop(id(each)) for each in layer.parameters()], group, mesh, None) for layer in layers
        }
        self._root = Block(list(rest.values()), group, mesh, list(self._layers.values()))
        self._blocks = [*self._layers.values(), self._root]
        self._wanted: Block | None = None
        self._is_stepping = False
        host_memory.trim_heap()
        with hidden_from_fsdp2(self.weights):
            self._root.holder(tuple)  # FSDP2 starts up at the root's first call, and may move the slices
        for block in self._blocks:
            block.find_whole_weights()

        self._show(lambda weight: None)
        module.to(device)
        group.share(list(module.buffers()))
        self._show(lambda weight: weight.sharded)
        self._wrap_layers()
        self._expect_calls()
        self._guards.enter_context(tensors.guarded(group))
        group.servers["weights"] = self._serve

    def follow(self, optimizers: list[torch.optim.Optimizer]) -> None:
        """For manual optimisation, where a step goes on after these have changed or frozen the slices."""
        for optimizer in optimizers:
            self._wrappers.callback(optimizer.register_step_post_hook(partial(self.refresh, gather=True)).remove)

        def toggle(method: Callable, optimizer: Any) -> None:
            method(optimizer)
            self.refresh()

        for name in ("toggle_optimizer", "untoggle_optimizer"):
            vars(self.module)[name] = partial(toggle, getattr(self.module, name))
            self._wrappers.callback(vars(self.module).pop, name)

    def close(self, gather: bool, progress: Callable[[str], Any] = str) -> None:
        """With `gather`, which all ranks must ask for, the module gets its own parameters back, whole, on the CPU.

        Those that were absent stay so. See Note [One copy of the model].
        """
        if gather:
            self.group.all_gather_object("the end of the run")  # a hook on another rank may still want the weights
        for stack in (self._wrappers, self._between_steps, self._guards):
            stack.close()
        self.group.servers.pop("weights", None)
        for weight in self.weights:
            weight.sharded.grad = None
        for weight in self.weights if gather else ():
            progress("the gathering of the weights")
            weight.give_back(tensors.whole(weight.sharded, self.group, self.device))

    def run(self, step: Callable[[], Any]) -> Any:
        """A step's forward pass."""
        for weight in self.weights:
            weight.check()
        results = []
        self._root.holder.reshard()  # a step that had no backward pass has left them whole
        with self._instead_of_slices():
            self._root.call(lambda: results.append(step()))  # FSDP2 has no business with the outputs
            self._note_changes()
        return results.pop()

    def backward(self, backward: Callable[[], None]) -> None:
        """After a step or, with manual optimisation, inside one."""
        inside, root = self._is_stepping, self._root
        with ExitStack() as stack:
            for weight in root.weights if inside else ():
                if weight.whole.requires_grad and not weight.sharded.requires_grad:
                    raise weight.changed_in_step()
            if inside:
                stack.callback(self.refresh)
            else:
                stack.enter_context(self._instead_of_slices())
            root.unshard()
            for weight in self.weights:
                weight.expects_gradient = True
                stack.callback(setattr, weight, "expects_gradient", False)
            for weight in root.weights:  # activation checkpointing runs parts of the step again
                weight.show(weight.whole)
            backward()
            # FSDP2 ends a pass that has reached one of its calls, and reduces the gradients that are left.
            if any(weight.whole.grad is not None for weight in root.weights):
                with torch.enable_grad():
                    root.holder(lambda: torch.zeros((), requires_grad=True).clone()).backward()
            if not inside:
                root.holder.reshard()

    def refresh(self, *_: Any, gather: bool = False) -> None:
        """Inside a step, bring what it computes with up to date. `gather` after an optimizer has changed the slices."""
        if self._is_stepping:
            self._show(lambda weight: weight.absent)
            for block in self._blocks if gather else ():
                block.holder.reshard()
            self._root.unshard()
            for weight in self._root.weights:
                weight.refresh()
                weight.show(weight.whole)

    def _call(self, block: Block, forward: Callable, /, *args: Any, **kwargs: Any) -> Any:
        if batch_state.current is not None and batch_state.current.batch.in_per_shard:
            raise NeedsWhole("it calls a block of fsdp, whose weights all ranks gather together")
        if self._is_stepping:
            return block.call(forward, *args, **kwargs)
        with self._requested(block):
            return forward(*args, **kwargs)

    @contextmanager
    def _requested(self, block: Block) -> Iterator[None]:
        """Outside a step this rank may be the only one to want the weights. See Note [Outside a step]."""
        self._wanted = block
        self.group.request("weights", self._blocks.index(block))
        self._wanted = None
        try:
            with block.shown():
                yield
        finally:
            block.holder.reshard()
            block.differences.clear()

    def _serve(self, numbers: list[int]) -> None:
        for block in [self._blocks[number] for number in sorted(set(numbers))]:
            was_whole = block.is_whole
            block.holder.reshard()  # so that every rank joins the gather
            block.unshard()
            if not (was_whole or block is self._wanted):
                block.holder.reshard()

    @contextmanager
    def _instead_of_slices(self) -> Iterator[None]:
        self._between_steps.close()
        try:
            self._show(lambda weight: weight.absent)
            self._is_stepping = True
            yield
        finally:
            self._is_stepping = False
            for block in self._blocks:
                if not (block.is_root and torch.is_grad_enabled()):  # the backward pass is about to need those
                    block.holder.reshard()
                block.differences.clear()
            self._show(lambda weight: weight.sharded)
            self._expect_calls()

    def _show(self, form: Callable[[Weight], Tensor | None]) -> None:
        for weight in self.weights:
            weight.show(form(weight))

    def _note_changes(self) -> None:
        if differences := [each for block in self._blocks for each in block.differences]:
            weights, sizes = zip(*differences, strict=True)
            numbers = torch.tensor([each.number for each in weights], device="cpu").to(self.device, non_blocking=True)
            self.changes.index_add_(0, numbers, (torch.stack(sizes) > 0).float())

    def refuse_changes(self) -> None:
        """Raise if a step has written to a weight. All ranks call this together, and the host waits for a GPU."""
        own = [at for at, count in enumerate(self.changes.tolist()) if count]
        for numbers in filter(None, self.group.all_gather_object("the check for changed weights", own)):
            raise self.weights[numbers[0]].changed_in_step()

    def _wrap_layers(self) -> None:
        for layer, block in self._layers.items():
            if "forward" in vars(layer):
                self._wrappers.callback(vars(layer).update, forward=layer.forward)
            self._wrappers.callback(vars(layer).pop, "forward")
            call = torch.compiler.disable(partial(self._call, block, layer.forward))
            vars(layer)["forward"] = wraps(layer.forward)(call)

    def _expect_calls(self) -> None:
        """Let a hook or a callback call any part of the model, on any rank, without gradients."""
        calls: list[tuple[nn.Module, ExitStack]] = []

        def enter(module: nn.Module, _arguments: tuple) -> None:
            if not calls and any(isinstance(each, DTensor) for each in module.parameters()):
                calls.append((module, stack := ExitStack()))
                stack.enter_context(torch.no_grad())
                stack.enter_context(self._requested(self._root))

        def leave(module: nn.Module, *_: Any) -> None:
            if calls and calls[0][0] is module:
                calls.pop()[1].close()

        self._between_steps.callback(register_module_forward_pre_hook(enter).remove)
        self._between_steps.callback(register_module_forward_hook(leave, always_call=True).remove)


class AveragedWeights:
    """Replicates the weights under fsdp. FSDP2 will average their gradients over the ranks, where a sum is wanted."""

    def __init__(self, model: ShardedModel, mesh: Mesh) -> None:
        self.mesh = mesh
        self._sliced = {id(weight.whole): weight.number for weight in model.weights if weight.is_averaged}

    def refresh(self) -> None:
        """A step cannot change the weights here."""

    def replicate(self, weight: Tensor) -> LocalShards | None:
        if id(weight) not in self._sliced:
            return None
        self.mesh.sync.extend_op(self._sliced[id(weight)])
        return LocalShards(_Scale.apply(self.mesh, weight))


class _Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, mesh: Any, weight: Tensor) -> tuple:
        ctx.set_materialize_grads(False)
        ctx.mesh = mesh
        return tuple(weight.detach() for _ in mesh.local_ids)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple:
        if (terms := collectives.filled(gradients, ctx.mesh)) is None:
            return None, None
        try:
            torch._C._will_engine_execute_node(ctx.next_functions[-1][0])
        except RuntimeError:  # which it raises for an input of `autograd.grad`. FSDP2 will not see that gradient.
            return None, collectives.all_reduce(ctx.mesh, terms)
        return None, reduce(torch.add, terms) * ctx.mesh.peers.size


def _find_weights(module: nn.Module, group: Group, device: torch.device) -> list[Weight]:
    """FSDP2 slices neither scalars nor whole numbers, and reduces the gradients of one dtype: the one most trained."""
    sizes: Counter[torch.dtype] = Counter()
    for parameter in [each for each in module.parameters() if each.requires_grad] or module.parameters():
        sizes[parameter.dtype] += parameter.numel()
    [(main_dtype, _)] = sizes.most_common(1)
    found = {}
    for number, (name, parameter) in enumerate(module.named_parameters()):
        found[id(parameter)] = Weight(number, name, parameter, main_dtype, group, device)
    for layer in module.modules():
        for name, held in layer._parameters.items():
            if held is not None:
                found[id(held)].places.append((layer, name))
    return list(found.values())
