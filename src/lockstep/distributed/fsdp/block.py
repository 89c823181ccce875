"""Weights that FSDP2 gathers together, and the calls that need them.

FSDP2 is applied to holders of the parameters, not to the user's modules, whose classes and hooks it would change for
good. In a step all ranks run the same layers, so its own schedule serves: it gathers, prefetches and frees the weights,
and averages their gradients.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.utils._pytree import tree_map_only

from lockstep.distributed.fsdp.tensors import slice_of
from lockstep.distributed.fsdp.weights import Weight
from lockstep.distributed.group import Group
from lockstep.distributed.tensor_collectives import ALL_GATHER
from lockstep.messages import UsageError

Result = TypeVar("Result")

# torch has renamed it, and warns of the old name.
_REDUCE_SCATTER = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


class _Holder(nn.Module):
    """The module that FSDP2 sees. It has a block's parameters, and its forward pass is whatever needs them."""

    def forward(self, function: Callable[..., Result], /, *args: object, **kwargs: object) -> Result:
        return function(*args, **kwargs)


class _CheckedCollective:
    """An all-gather or a reduce-scatter in the form that FSDP2 takes.

    The ranks first check that all are at the one with this `topic`, so that ranks that part ways get an error.
    """

    def __init__(self, group: Group, function: Callable[..., object], topic: str) -> None:
        self.group = group
        self.function = function
        self.topic = topic

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        with torch.inference_mode(False):  # gloo's own thread may not write to inference tensors
            return torch.empty(size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **options: object) -> None:
        self.group.announce((self.topic,), self.topic, "")
        options["async_op"] = False
        with self.group.collective(input_tensor):
            self.function(output_tensor, input_tensor, **options)


@contextmanager
def hidden_from_fsdp2(weights: list[Weight]) -> Iterator[None]:
    """Freeze the weights whose gradients FSDP2 never sees, since it refuses trained weights of several dtypes."""
    hidden = [weight for weight in weights if not weight.is_averaged and weight.sharded.requires_grad]
    for weight in hidden:
        weight.sharded.requires_grad = False
    try:
        yield
    finally:
        for weight in hidden:
            weight.sharded.requires_grad = True


class Difference(NamedTuple):
    """How far a call has moved a weight. Anything but zero means that the call wrote to it."""

    weight: Weight
    norm: Tensor  # left on the device, so that the host need not wait


class Block:
    """One layer's weights, which are gathered while that layer runs. All ranks create it together.

    The root block has the weights of no such layer, and is gathered for a whole step. Only it has `inner` blocks.
    """

    def __init__(self, weights: list[Weight], group: Group, mesh: DeviceMesh, inner: list["Block"] | None) -> None:
        self.weights = weights
        self.group = group
        self.is_root = inner is not None
        self.differences: list[Difference] = []  # from the calls of this step
        self._sliced = [weight for weight in weights if weight.is_sliced]

        self.holder = _Holder()
        self.holder.inner = nn.ModuleList(block.holder for block in inner or ())
        self._take_first_ranks_values(mesh)

        self._fsdp = fully_shard(self.holder, mesh=mesh)  # the holder itself, which now has FSDP2's methods
        # The root stays gathered, since activation checkpointing may run a backward pass inside the step's.
        self._fsdp.set_reshard_after_backward(not self.is_root, recurse=False)
        name = weights[0].name if weights else "the model"
        all_gather = _CheckedCollective(group, ALL_GATHER, f"the weights of {name}")
        reduce_scatter = _CheckedCollective(group, _REDUCE_SCATTER, f"the gradient of {name}")
        self._fsdp.set_custom_all_gather(all_gather)  # type: ignore[arg-type]  # FSDP2's base class is private
        self._fsdp.set_custom_reduce_scatter(reduce_scatter)  # type: ignore[arg-type]
        for weight in self._sliced:
            weight.set_sharded(self._held(weight))

    def _take_first_ranks_values(self, mesh: DeviceMesh) -> None:
        """Give the holder the weights that FSDP2 will slice. The others get both their forms here."""
        values = [weight.initial_values() for weight in self.weights]
        self.group.broadcast_tensors(values)
        for weight, value in zip(self.weights, values, strict=True):
            requires_grad = weight.original.requires_grad
            if weight.is_sliced:
                self.holder.register_parameter(str(weight.number), nn.Parameter(value, requires_grad))
            else:
                replicated = DTensor.from_local(value.clone(), mesh, [Replicate()])
                weight.set_sharded(nn.Parameter(replicated, requires_grad))
                weight.set_unsharded(nn.Parameter(value.clone(), requires_grad))

    def _held(self, weight: Weight) -> nn.Parameter:
        """The form of a sliced weight that FSDP2 has put into the holder."""
        return getattr(self.holder, str(weight.number))

    @property
    def is_unsharded(self) -> bool:
        if not self._sliced:
            return False
        first = self._sliced[0]
        return self._held(first) is first.unsharded

    def unshard(self) -> None:
        """All-gather the weights, unless they are gathered already. All ranks call this together."""
        with hidden_from_fsdp2(self._sliced):
            handle = self._fsdp.unshard(async_op=True)
        assert handle is not None
        handle.wait()

    def reshard(self) -> None:
        """Free the gathered weights."""
        self._fsdp.reshard()

    def find_unsharded_parameters(self) -> None:
        """Tell each weight its unsharded form. FSDP2 makes those at the first gather, and keeps the objects."""
        self.unshard()
        for weight in self._sliced:
            weight.set_unsharded(self._held(weight))
        self.reshard()

    def call(self, function: Callable[..., Result], /, *args: object, **kwargs: object) -> Result:
        """Call `function` as the holder's forward pass, with the whole weights in the model."""

        def with_weights(*args: object, **kwargs: object) -> Result:
            with self.installed():
                output = function(*args, **kwargs)
            if self.is_root:
                return output
            return tree_map_only(Tensor, self._prepare_output, output)

        return self.holder(with_weights, *args, **kwargs)

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Put the gathered weights into the model meanwhile. Afterwards, check that nothing has changed them."""
        earlier_forms = []
        versions = []
        for weight in self.weights:
            weight.refresh()
            earlier_forms.append(weight.installed)
            versions.append(weight.unsharded._version)
            weight.install(weight.unsharded)
        try:
            yield
        finally:
            for weight, form in zip(self.weights, earlier_forms, strict=True):
                weight.install(form)
        for weight, version in zip(self.weights, versions, strict=True):
            if weight.unsharded._version != version or weight.unsharded.requires_grad != weight.sharded.requires_grad:
                raise weight.changed_in_step_error()
        self._note_differences()

    @torch.no_grad()
    def _note_differences(self) -> None:
        """A write through `.data` leaves the version as it is, so each rank also compares the values of its slice."""
        weights = [weight for weight in self.weights if weight.unsharded.is_floating_point()]
        if not weights:
            return
        after_call = [slice_of(each.unsharded, self.group) if each.is_sliced else each.unsharded for each in weights]
        differences = torch._foreach_sub(after_call, [each.local for each in weights])
        self.differences += map(Difference, weights, torch._foreach_norm(differences))
        for weight in weights:
            weight.unsharded.data = weight.unsharded_data  # an RNN's flatten_parameters moves it

    def _prepare_output(self, output: Tensor) -> Tensor:
        """Hook one of the block's results, so that the weights are back in the model for its backward pass."""
        # A view's hooks are lost if the next layer changes it in place, and the view may be of a weight.
        if output._base is not None or isinstance(output, nn.Parameter):
            output = output.clone()
        if output.requires_grad:
            output.register_hook(self._before_backward)
        return output

    def _before_backward(self, _grad: Tensor) -> None:
        if torch.is_grad_enabled():
            raise UsageError(
                f"A step takes a gradient with create_graph=True through the block of {self.weights[0].name}, whose "
                "weights fsdp frees too early for that. Leave it out of fsdp.blocks, which may be an empty list."
            )
        for weight in self.weights:  # activation checkpointing runs parts of the block again
            weight.install(weight.unsharded)
