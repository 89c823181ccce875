"""Slices a model's weights over the ranks, runs steps on them, and gives them back.

weights.py lists the forms that a parameter takes. This file decides which of them the model holds at each moment.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

from lockstep.distributed.fsdp import dtensor_patches, host_memory, tensors
from lockstep.distributed.fsdp.between_steps import BlockServer
from lockstep.distributed.fsdp.block import Block, hidden_from_fsdp2
from lockstep.distributed.fsdp.weights import weights_of
from lockstep.distributed.group import Group
from lockstep.sharding import batch_state
from lockstep.sharding.lifetime import NeedsWhole

Result = TypeVar("Result")


class ShardedModel:
    """From its creation until `close`, the module's parameters are DTensors, with the first rank's values.

    All ranks create it together. A step must go through `run`, and a backward pass through `backward`.

    module: may be on the CPU, and is moved to `device` in slices.
    layers: those that become blocks, whose weights are gathered only while they run. See wrapping.py.
    """

    def __init__(self, module: nn.Module, layers: list[nn.Module], group: Group, device: torch.device) -> None:
        self.module = module
        self.group = group
        self.device = device
        self.weights = weights_of(module, group, device)
        # For each weight, how often a step has written to it. It stays on the device until `refuse_changes` reads it.
        self.changes = torch.zeros(len(self.weights), dtype=torch.float32, device=device)
        self._in_step = False
        self._undo = ExitStack()

        host_memory.keep_out_of_the_heap(module, device)
        self._layer_blocks, self._root = self._make_blocks(layers)
        self._blocks = [*self._layer_blocks.values(), self._root]
        host_memory.trim_heap()
        with hidden_from_fsdp2(self.weights):
            self._root.holder(tuple)  # an empty call, since FSDP2 starts up at the first and may move the slices
        for block in self._blocks:
            block.find_unsharded_parameters()
        self._move_buffers()

        self._install_sharded()
        for layer, block in self._layer_blocks.items():
            self._wrap_forward(layer, block)
        self._server = BlockServer(self._blocks, self._root, group)
        self._undo.callback(self._server.close)
        self._server.watch_calls()
        dtensor_patches.install(group, self._undo)

    def _make_blocks(self, layers: list[nn.Module]) -> tuple[dict[nn.Module, Block], Block]:
        """Returns the block of each layer, and the root block, which has all other weights."""
        mesh = DeviceMesh.from_group(dist.group.WORLD, self.device.type)  # type: ignore[arg-type]
        remaining = {id(weight.original): weight for weight in self.weights}
        blocks = {}
        for layer in layers:
            weights = [remaining.pop(id(parameter)) for parameter in layer.parameters()]
            blocks[layer] = Block(weights, self.group, mesh, inner=None)
        root = Block(list(remaining.values()), self.group, mesh, inner=list(blocks.values()))
        return blocks, root

    def _move_buffers(self) -> None:
        """Move the module to the device while it has no parameters, and give it the first rank's buffers."""
        for weight in self.weights:
            weight.install(None)
        self.module.to(self.device)
        self.group.broadcast_tensors(list(self.module.buffers()))

    def _wrap_forward(self, layer: nn.Module, block: Block) -> None:
        call = torch.compiler.disable(partial(self._call_layer, block, layer.forward))
        self._override(layer, "forward", wraps(layer.forward)(call))

    def _override(self, module: nn.Module, name: str, method: Callable[..., object]) -> None:
        """Replace a method of this one module until `close`. That goes round its `__setattr__`, which may refuse."""
        attributes = vars(module)
        if name in attributes:
            self._undo.callback(attributes.update, {name: attributes[name]})
        else:
            self._undo.callback(attributes.pop, name)
        attributes[name] = method

    def follow_optimizers(self, optimizers: list[Optimizer]) -> None:
        """For manual optimisation, where a step goes on after these have changed or frozen the slices."""

        def after_optimizer_step(*_: object) -> None:
            self._refresh(values_changed=True)

        def toggle(method: Callable[[Optimizer], None], optimizer: Optimizer) -> None:
            method(optimizer)
            self._refresh()

        for optimizer in optimizers:
            self._undo.callback(optimizer.register_step_post_hook(after_optimizer_step).remove)
        for name in ("toggle_optimizer", "untoggle_optimizer"):
            self._override(self.module, name, partial(toggle, getattr(self.module, name)))

    def close(self, gather: bool, progress: Callable[[str], object] | None = None) -> None:
        """Undo all patches. With `gather`, the module also gets its own parameters back, whole and on the CPU.

        All ranks must ask for `gather` together. Absent parameters stay so: see Note [One copy of the model].
        `progress` is called for each weight, to tell the watchdog.
        """
        if gather:
            self.group.barrier("the end of the run")  # a hook on another rank may still want the weights
        self._undo.close()
        for weight in self.weights:
            weight.sharded.grad = None
        if not gather:
            return
        for weight in self.weights:
            if progress is not None:
                progress("the gathering of the weights")
            weight.restore_original(tensors.all_gather(weight.sharded, self.group, self.device))

    # Steps

    def run(self, step: Callable[[], Result]) -> Result:
        """Run a step's forward pass, and return its result. All ranks call this together."""
        for weight in self.weights:
            weight.check_before_step()
        results = []  # the result goes round the holder, since FSDP2 would hook its tensors
        self._root.reshard()  # a step that had no backward pass has left it gathered
        with self._stepping():
            self._root.call(lambda: results.append(step()))
            self._count_changes()
        return results.pop()

    def backward(self, backward: Callable[[], None]) -> None:
        """Run a backward pass, after a step or, with manual optimisation, inside one."""
        if not self._in_step:
            with self._stepping():
                self._backward(backward)
                self._root.reshard()
            return
        for weight in self._root.weights:
            if weight.unsharded.requires_grad and not weight.sharded.requires_grad:
                raise weight.changed_in_step_error()
        try:
            self._backward(backward)
        finally:
            self._refresh()  # the step goes on

    def _backward(self, backward: Callable[[], None]) -> None:
        root = self._root
        root.unshard()
        for weight in self.weights:
            weight.in_backward = True
        try:
            for weight in root.weights:  # activation checkpointing runs parts of the step again
                weight.install(weight.unsharded)
            backward()
            # FSDP2 reduces the gradients that are left at the end of a pass that has reached one of its calls. If this
            # pass has reached none, run an empty one that does.
            if any(weight.unsharded.grad is not None for weight in root.weights):
                with torch.enable_grad():
                    root.holder(lambda: torch.zeros((), requires_grad=True).clone()).backward()
        finally:
            for weight in self.weights:
                weight.in_backward = False

    @contextmanager
    def _stepping(self) -> Iterator[None]:
        """Meanwhile the model has placeholders and not slices, and all ranks run the same layers."""
        self._server.stop_watching_calls()
        try:
            self._install_placeholders()
            self._in_step = True
            yield
        finally:
            self._in_step = False
            for block in self._blocks:
                is_needed_by_backward = block.is_root and torch.is_grad_enabled()
                if not is_needed_by_backward:
                    block.reshard()
                block.differences.clear()
            self._install_sharded()
            self._server.watch_calls()

    def _refresh(self, values_changed: bool = False) -> None:
        """Inside a step, bring the weights that it computes with up to date with the slices."""
        if not self._in_step:
            return
        self._install_placeholders()
        if values_changed:
            for block in self._blocks:
                block.reshard()
        self._root.unshard()
        for weight in self._root.weights:
            weight.refresh()
            weight.install(weight.unsharded)

    def _call_layer(self, block: Block, forward: Callable[..., Result], /, *args: object, **kwargs: object) -> Result:
        """Takes the place of the `forward` of a block's layer."""
        if batch_state.current is not None and batch_state.current.batch.in_per_shard:
            raise NeedsWhole("it calls a block of fsdp, whose weights all ranks gather together")
        if self._in_step:
            return block.call(forward, *args, **kwargs)
        with self._server.gathered(block):
            return forward(*args, **kwargs)

    def _install_sharded(self) -> None:
        for weight in self.weights:
            weight.install(weight.sharded)

    def _install_placeholders(self) -> None:
        for weight in self.weights:
            weight.install(weight.placeholder)

    # A step that writes to a weight changes only the gathered copy, so that is refused.

    def _count_changes(self) -> None:
        """Add this step's writes to `changes`, without making the host wait for a GPU."""
        differences = [each for block in self._blocks for each in block.differences]
        if not differences:
            return
        numbers = torch.tensor([each.weight.number for each in differences], device="cpu")
        numbers = numbers.to(self.device, non_blocking=True)
        has_changed = torch.stack([each.norm for each in differences]) > 0
        self.changes.index_add_(0, numbers, has_changed.float())

    def refuse_changes(self) -> None:
        """Raise if a step has written to a weight. All ranks call this together, and the host waits for a GPU."""
        changed_here = [number for number, count in enumerate(self.changes.tolist()) if count]
        for changed in self.group.all_gather_object("the check for changed weights", changed_here):
            if changed:
                raise self.weights[changed[0]].changed_in_step_error()
