"""Weights that FSDP2 gathers together, and the calls that need them.

FSDP2 is applied to holders of the parameters, not to the user's modules, whose classes and hooks it would change for
good. It gathers, prefetches and frees the weights. Their gradients are taken from it and summed by `Traffic`, so that
a parameter that no rank used keeps `grad=None`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.utils._pytree import tree_map_only

from lockstep.distributed.fsdp.traffic import Traffic, slice_of
from lockstep.distributed.fsdp.weights import Weight
from lockstep.messages import UsageError


class _Holder(nn.Module):
    """Has the parameters, and runs whatever needs them as its forward pass."""

    def forward(self, function: Callable, /, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)


class _Gather:
    """FSDP2's interface for a custom all-gather."""

    def __init__(self, traffic: Traffic, block: int) -> None:
        self.traffic, self.block = traffic, block

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        with torch.inference_mode(False):  # gloo's own thread may not write to inference tensors
            return torch.empty(size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> None:
        self.traffic.gather(self.block, output_tensor, input_tensor)


class Block:
    """One layer's weights. The root, which has the others as `inner`, holds the rest and is called for a whole step."""

    def __init__(self, weights: list[Weight], traffic: Traffic, mesh: DeviceMesh, inner: list["Block"] | None) -> None:
        self.weights, self.traffic, self.is_root = weights, traffic, inner is not None
        self.differences: list[tuple[Weight, Tensor]] = []  # between a call's weights afterwards and the real ones
        self.holder: Any = _Holder()
        self.holder.inner = nn.ModuleList(block.holder for block in inner or ())
        values = [weight.original.detach().to(traffic.device).contiguous() for weight in weights]
        traffic.group.share(values)
        for weight, value in zip(weights, values, strict=True):
            trains = weight.original.requires_grad
            if weight.is_sliced:
                self.holder.register_parameter(str(weight.number), nn.Parameter(value, trains))
                traffic.shapes[weight.number] = value.shape
            else:
                weight.take_over(nn.Parameter(DTensor.from_local(value.clone(), mesh, [Replicate()]), trains))
                weight.compute_with(nn.Parameter(value.clone(), trains))
        self._sliced = [weight for weight in weights if weight.is_sliced]
        self.holder = cast(Any, fully_shard(self.holder, mesh=mesh))
        self.holder.set_requires_gradient_sync(False)
        self.holder.set_reshard_after_backward(not self.is_root, recurse=False)
        self.holder.set_custom_all_gather(_Gather(traffic, len(traffic.blocks)))
        traffic.blocks.append([weight.number for weight in self._sliced])
        for weight in self._sliced:
            weight.take_over(getattr(self.holder, str(weight.number)))

    def find_whole_weights(self) -> None:
        """FSDP2 makes them at their first gather, and keeps the objects."""
        self.holder.unshard()
        for weight in self._sliced:
            weight.compute_with(getattr(self.holder, str(weight.number)))
        self.holder.reshard()

    def call(self, function: Callable, /, *args: Any, **kwargs: Any) -> Any:
        errors: list[BaseException] = []

        def gathered(*args: Any, **kwargs: Any) -> Any:
            try:
                with self.shown():
                    output = function(*args, **kwargs)
            except BaseException as error:  # raised later, so that FSDP2 finishes the call and the step can be redone
                return errors.append(error)
            return output if self.is_root else tree_map_only(Tensor, self._leaving, output)

        output = self.holder(gathered, *args, **kwargs)
        if errors:
            raise errors.pop()
        return output

    @contextmanager
    def shown(self) -> Iterator[None]:
        """The model has the whole weights meanwhile. They must have been gathered."""
        before = []
        for weight in self.weights:
            if not weight.is_sliced:
                weight.memory.copy_(self.traffic.local[weight.number])
                weight.whole.requires_grad = weight.sharded.requires_grad
            before.append((weight, weight.shown, weight.whole._version))
            weight.show(weight.whole)
        try:
            yield
        finally:
            for weight, shown, _ in before:
                weight.show(shown)
        for weight, _, version in before:
            if weight.whole._version != version or weight.whole.requires_grad != weight.sharded.requires_grad:
                raise weight.changed_in_step()
        self._compare_values()

    @torch.no_grad()
    def _compare_values(self) -> None:
        """A write through `.data` leaves the version as it is, so each rank also compares its own slice."""
        if weights := [weight for weight in self.weights if weight.whole.is_floating_point()]:
            now = [slice_of(each.whole, self.traffic.group) if each.is_sliced else each.whole for each in weights]
            differences = torch._foreach_sub(now, [self.traffic.local[each.number] for each in weights])
            self.differences += zip(weights, torch._foreach_norm(differences), strict=True)
        for weight in weights:
            weight.whole.data = weight.memory  # an RNN's flatten_parameters moves it

    def _leaving(self, output: Tensor) -> Tensor:
        # A view's hooks are lost if the next layer changes it in place, and the view may be of a weight.
        output = output if output._base is None and not isinstance(output, nn.Parameter) else output.clone()
        if output.requires_grad:
            output.register_hook(self._entering_backward)
        return output

    def _entering_backward(self, _grad: Tensor) -> None:
        if torch.is_grad_enabled():
            raise UsageError(
                f"A step takes a gradient with create_graph=True through the block of {self.weights[0].name}, whose "
                "weights fsdp frees too early for that. Leave it out of fsdp.blocks, which may be an empty list."
            )
        for weight in self.weights:  # activation checkpointing runs parts of the block again
            weight.show(weight.whole)
