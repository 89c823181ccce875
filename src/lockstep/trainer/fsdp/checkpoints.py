"""Converts between fsdp's slices and the plain tensors that a checkpoint holds, so that any strategy can load it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lockstep import trees
from lockstep.distributed.fsdp import tensors
from lockstep.distributed.group import Group
from lockstep.messages import UsageError
from lockstep.trainer.checkpointing.large_files import Checkpoint, Pending, copy_out, is_opaque

_REQUEST = "a tensor of a checkpoint"
_COUNTERS = ("step", "mu_product", "eta", "mu")  # in an optimizer's state: plain tensors, whatever the parameter is


class Gatherer:
    """Gives the first rank whole tensors, one at a time and in the order that it likes, while the others wait.

    tree: holds the DTensors, under the same paths on every rank.
    progress: is called for each tensor, to tell the watchdog.
    """

    def __init__(
        self, tree: object, group: Group, device: torch.device, progress: Callable[[str], object] | None
    ) -> None:
        self._group = group
        self._device = device
        self._progress = progress
        self._tensor_at: dict[str, DTensor] = {}  # by path, which is how the ranks name a tensor to each other
        self._path_of: dict[int, str] = {}  # by the tensor's id
        self._gathered: list[Tensor] = []  # passes the result from `_serve` to `whole`
        trees.map_with_path(DTensor, self._note, tree, is_opaque)

    def _note(self, tensor: DTensor, path: trees.KeyPath) -> DTensor:
        self._tensor_at[str(path)] = tensor
        self._path_of[id(tensor)] = str(path)
        return tensor

    @contextmanager
    def serving(self) -> Iterator[None]:
        """All ranks enter this together. Inside, the first may call `whole`. The others serve it as they leave."""
        self._group.servers[_REQUEST] = self._serve
        try:
            yield
            self._group.barrier("the gathering of a checkpoint")
        finally:
            self._group.servers.pop(_REQUEST, None)

    def whole(self, tensor: Tensor) -> Tensor:
        """A DTensor's whole value, on this rank's device. A plain tensor is returned as it is."""
        if not isinstance(tensor, DTensor):
            return tensor
        self._group.request(_REQUEST, self._path_of[id(tensor)])
        return self._gathered.pop()

    def _serve(self, paths: list[str]) -> None:
        [path] = paths
        if path not in self._tensor_at:
            raise UsageError(f"Only some ranks have put {path} into the checkpoint. Under fsdp, do it on every rank.")
        if self._progress is not None:
            self._progress("the gathering of a checkpoint")
        values = tensors.all_gather(self._tensor_at[path], self._group, self._device)
        if self._group.rank == 0:
            self._gathered.append(values)

    def with_plain_tensors(self, checkpoint: Checkpoint, pending: Pending | None) -> Checkpoint:
        """The checkpoint with a whole tensor on the CPU in place of each DTensor. Tied weights are stored once.

        With `pending` it has stand-ins instead, and each tensor is gathered when its turn comes to be written.
        """
        replacements: dict[tuple[object, ...], Tensor] = {}

        def on_cpu(tensor: Tensor) -> Tensor:
            return self.whole(tensor).cpu().contiguous()

        def replace(tensor: DTensor) -> Tensor:
            local = tensor.to_local()
            key = (local.data_ptr(), local.stride(), tensor.shape, tensor.dtype)  # the same for tied weights
            if key in replacements:
                return replacements[key]
            if pending is None:
                replacements[key] = on_cpu(tensor)
            else:
                replacements[key] = pending.stand_in(tensor, partial(on_cpu, tensor))
            return replacements[key]

        return trees.map_leaves(DTensor, replace, checkpoint, is_opaque)


def sliced_bytes(checkpoint: Checkpoint) -> int:
    """How large the checkpoint's DTensors are when they are whole."""
    return sum(each.numel() * each.element_size() for each in trees.leaves(DTensor, checkpoint, is_opaque))


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def sliced_state(optimizer: Optimizer, stored: Mapping[str, Any], group: Group) -> dict[str, object]:
    """This rank's part of an optimizer's stored state dict, in memory of its own."""
    numbers = [number for param_group in stored["param_groups"] for number in param_group["params"]]
    parameters = dict(zip(numbers, parameters_of(optimizer), strict=False))  # loading will report a mismatch

    def local_part(tensor: Tensor, path: trees.KeyPath) -> Tensor:
        match path:
            case ("state", number, name, *_) if number in parameters and name not in _COUNTERS:
                return tensors.sliced_like(tensor, parameters[number], group)
        return copy_out(tensor)

    return trees.map_with_path(Tensor, local_part, dict(stored), is_opaque)
