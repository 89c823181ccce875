"""Weights that FSDP2 gathers together, and the calls that need them.

FSDP2 is applied to holders of the parameters, not to the user's modules, whose classes and hooks it would change for
good. In a step all ranks run the same layers, so its own schedule serves: it gathers, prefetches and frees the weights,
and averages their gradients.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.utils._pytree import tree_map_only

from lockstep.distributed.fsdp.tensors import slice_of
from lockstep.distributed.fsdp.weights import Weight
from lockstep.distributed.group import ALL_GATHER, Group
from lockstep.messages import UsageError

# torch has renamed it, and warns of the old name.
_REDUCE_SCATTER = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


class _Holder(nn.Module):
    """Has the parameters, and runs whatever needs them as its forward pass."""

    def forward(self, function: Callable, /, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)


class _Collective:
    """FSDP2's interface for its all-gather and its reduce-scatter. The ranks first check that all are at the same."""

    def __init__(self, group: Group, function: Callable, topic: str) -> None:
        self.group, self.function, self.topic = group, function, topic

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        with torch.inference_mode(False):  # gloo's own thread may not write to inference tensors
            return torch.empty(size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **options: Any) -> None:
        self.group.announce((self.topic,), self.topic, "")
        with self.group.collective(input_tensor):
            self.function(output_tensor, input_tensor, **options | {"async_op": False})


@contextmanager
def hidden_from_fsdp2(weights: list[Weight]) -> Iterator[None]:
    """It refuses trained weights of several dtypes. So those whose gradients it never sees are frozen meanwhile."""
    others = [weight for weight in weights if not weight.is_averaged and weight.sharded.requires_grad]
    for weight in others:
        weight.sharded.requires_grad = False
    try:
        yield
    finally:
        for weight in others:
            weight.sharded.requires_grad = True


class Block:
    """One layer's weights. The root, which has the others as `inner`, holds the rest and is called for a whole step."""

    def __init__(self, weights: list[Weight], group: Group, mesh: DeviceMesh, inner: list["Block"] | None) -> None:
        self.weights, self.group, self.is_root = weights, group, inner is not None
        self.differences: list[tuple[Weight, Tensor]] = []  # between a call's weights afterwards and the real ones
        self.holder: Any = _Holder()
        self.holder.inner = nn.ModuleList(block.holder for block in inner or ())
        values = [weight.first_values() for weight in weights]
        group.share(values)
        for weight, value in zip(weights, values, strict=True):
            trains = weight.original.requires_grad
            if weight.is_sliced:
                self.holder.register_parameter(str(weight.number), nn.Parameter(value, trains))
            else:
                weight.take_over(nn.Parameter(DTensor.from_local(value.clone(), mesh, [Replicate()]), trains))
                weight.compute_with(nn.Parameter(value.clone(), trains))
        self._sliced = [weight for weight in weights if weight.is_sliced]
        self.holder = cast(Any, fully_shard(self.holder, mesh=mesh))
        self.holder.set_reshard_after_backward(not self.is_root, recurse=False)  # a checkpoint has a pass of its own
        name = weights[0].name if weights else "the model"
        self.holder.set_custom_all_gather(_Collective(group, ALL_GATHER, f"the weights of {name}"))
        self.holder.set_custom_reduce_scatter(_Collective(group, _REDUCE_SCATTER, f"the gradient of {name}"))
        for weight in self._sliced:
            weight.take_over(getattr(self.holder, str(weight.number)))

    @property
    def is_whole(self) -> bool:
        return any(getattr(self.holder, str(weight.number)) is weight.whole for weight in self._sliced[:1])

    def unshard(self) -> None:
        with hidden_from_fsdp2(self._sliced):
            gather = self.holder.unshard(async_op=True)
        gather.wait()

    def find_whole_weights(self) -> None:
        """FSDP2 makes them at their first gather, and keeps the objects."""
        self.unshard()
        for weight in self._sliced:
            weight.compute_with(getattr(self.holder, str(weight.number)))
        self.holder.reshard()

    def call(self, function: Callable, /, *args: Any, **kwargs: Any) -> Any:
        def gathered(*args: Any, **kwargs: Any) -> Any:
            with self.shown():
                output = function(*args, **kwargs)
            return output if self.is_root else tree_map_only(Tensor, self._leaving, output)

        return self.holder(gathered, *args, **kwargs)

    @contextmanager
    def shown(self) -> Iterator[None]:
        """The model has the whole weights meanwhile. They must have been gathered."""
        before = []
        for weight in self.weights:
            weight.refresh()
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
            now = [slice_of(each.whole, self.group) if each.is_sliced else each.whole for each in weights]
            differences = torch._foreach_sub(now, [each.local for each in weights])
            self.differences += zip(weights, torch._foreach_norm(differences), strict=True)
        for weight in weights:
            weight.whole.data = weight.memory  # an RNN's flatten_parameters moves it

    def _leaving(self, output: Tensor) -> Tensor:
        # A view's hooks are lost if the next layer changes it in place, and the view may be of a weight.
        is_view = output._base is not None
        output = output.clone() if is_view or isinstance(output, nn.Parameter) else output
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
