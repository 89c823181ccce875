"""Between fsdp's slices and the ordinary tensors that a checkpoint holds."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lockstep.distributed.fsdp import tensors
from lockstep.distributed.group import Group
from lockstep.messages import UsageError
from lockstep.trainer.checkpointing.large_files import Pending, Place, copy_out, map_tensors

_REQUEST = "a tensor of a checkpoint"
_COUNTERS = ("step", "mu_product", "eta", "mu")  # in an optimizer's state: plain tensors, whatever the parameter is


class Gatherer:
    """Gives the first rank whole tensors, one at a time and in the order that it likes, while the others wait.

    `holder` has the DTensors, in the same places on every rank. `progress` tells the watchdog of each.
    """

    def __init__(self, holder: object, group: Group, device: torch.device, progress: Callable[[str], object]) -> None:
        self._group = group
        self._device = device
        self._progress = progress
        self._tensors: dict[str, Tensor] = {}
        self._places: dict[int, str] = {}
        self._gathered: list[Tensor] = []
        map_tensors(holder, self._note)

    def _note(self, tensor: Tensor, place: Place) -> None:
        if isinstance(tensor, DTensor):
            self._tensors[str(place)] = tensor
            self._places[id(tensor)] = str(place)

    @contextmanager
    def serving(self) -> Iterator[None]:
        """All ranks enter this together. Inside, the first may call `whole`."""
        self._group.servers[_REQUEST] = self._serve
        try:
            yield
            self._group.all_gather_object("the gathering of a checkpoint")
        finally:
            self._group.servers.pop(_REQUEST, None)

    def whole(self, tensor: Tensor) -> Tensor:
        """On this rank's device."""
        if not isinstance(tensor, DTensor):
            return tensor
        self._group.request(_REQUEST, self._places[id(tensor)])
        return self._gathered.pop()

    def _serve(self, places: list[str]) -> None:
        [place] = places
        if place not in self._tensors:
            raise UsageError(f"Only some ranks have put {place} into the checkpoint. Under fsdp, do it on every rank.")
        self._progress("the gathering of a checkpoint")
        values = tensors.whole(self._tensors[place], self._group, self._device)
        if self._group.rank == 0:
            self._gathered.append(values)

    def ordinary(self, checkpoint: dict[str, Any], pending: Pending | None) -> dict[str, Any]:
        """A copy without DTensors. With `pending`, it has stand-ins for them. Tied weights are stored once."""
        known: dict[tuple, Tensor] = {}

        def on_cpu(tensor: Tensor) -> Tensor:
            return self.whole(tensor).cpu().contiguous()

        def replace(tensor: Tensor, _: Place) -> Tensor:
            if not isinstance(tensor, DTensor):
                return tensor
            local = tensor.to_local()
            key = local.data_ptr(), local.stride(), tensor.shape, tensor.dtype
            if key not in known:
                known[key] = pending.stand_in(tensor, partial(on_cpu, tensor)) if pending else on_cpu(tensor)
            return known[key]

        return map_tensors(checkpoint, replace)


def sliced_bytes(checkpoint: dict[str, Any]) -> int:
    """Of its DTensors, when they are whole."""
    found: list[Tensor] = []
    map_tensors(checkpoint, lambda tensor, _: found.append(tensor))
    return sum(each.numel() * each.element_size() for each in found if isinstance(each, DTensor))


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def sliced_state(optimizer: torch.optim.Optimizer, stored: Mapping[str, Any], group: Group) -> dict[str, Any]:
    """This rank's part of an optimizer's stored state, in memory of its own."""
    numbers = [number for each in stored["param_groups"] for number in each["params"]]
    parameters = dict(zip(numbers, parameters_of(optimizer), strict=False))

    def own_part(tensor: Tensor, place: Place) -> Tensor:
        is_of_parameter = len(place) >= 3 and place[0] == "state" and place[1] in parameters
        if is_of_parameter and place[2] not in _COUNTERS:
            return tensors.sliced_like(tensor, parameters[place[1]], group)
        return copy_out(tensor)

    return map_tensors(dict(stored), own_part)
