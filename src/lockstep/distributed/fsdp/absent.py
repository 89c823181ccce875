"""Parameters whose values are on the first rank alone.

Note [One copy of the model]
Before and after a Trainer's run, fsdp holds no slices, and a whole model on every rank may not fit the host. So under
the commands the other ranks have *absent* parameters then, which have a shape and no memory. Hooks such as `setup` and
`on_fit_end` run at those times, and may use any weight. One that is used is fetched from the first rank, which answers
at its next exchange, and is an ordinary parameter from then on.
"""

from collections.abc import Callable
from typing import Any, SupportsIndex, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from lockstep.distributed import group
from lockstep.messages import UsageError

_REQUEST = "absent parameters"
_NEED_NO_VALUES = {
    *("size", "numel", "nelement", "dim", "element_size", "is_floating_point", "is_complex", "__len__"),
    *("requires_grad_", "_has_compatible_shallow_copy_type"),
}
_MAY_RETURN_ITSELF = {"cpu", "to", "float", "double"}  # as when Lightning moves a module to where it is


class _Source:
    """The module's parameters, under the names that they have on all ranks. Hooks may move or replace them later."""

    def __init__(self, module: nn.Module, ranks: group.Group) -> None:
        self._ranks = ranks
        self._parameters = dict(module.named_parameters())
        self._names = {id(parameter): name for name, parameter in self._parameters.items()}
        self._wanted: str | None = None

    def fetch(self, parameter: nn.Parameter) -> None:
        if id(parameter) not in self._names:
            raise UsageError(
                "A parameter is used that an earlier stage has taken out of the module. Under fsdp only the first "
                "rank still has its values. Keep a clone of it, or use ddp."
            )
        self._wanted = self._names[id(parameter)]
        self._ranks.request(_REQUEST, self._wanted)
        self._wanted = None

    def __call__(self, names: list[str]) -> None:
        """Serves the ranks' requests."""
        for name in sorted(set(names)):
            own = self._parameters.get(name)
            offered = own.detach() if self._ranks.rank == 0 and own is not None else None
            with torch.inference_mode(False):
                values = self._ranks.broadcast(f"the values of {name}", offered)
            if name == self._wanted and own is not None:
                own.__class__ = nn.Parameter
                # If the first rank has no such weight, the check of the layers will say so.
                own.data = own.data.clone() if values is None else values


def start_serving(module: nn.Module, ranks: group.Group) -> None:
    """Call on every rank, once the module is built."""
    ranks.servers[_REQUEST] = _Source(module, ranks)


def renew(module: nn.Module, ranks: group.Group) -> None:
    """Call on every rank before a run's first hook, since the module may have other parameters by now."""
    if _REQUEST in ranks.servers:
        start_serving(module, ranks)


class AbsentParameter(nn.Parameter):
    """See Note [One copy of the model]."""

    def fetch(self) -> None:
        cast(_Source, group.current.servers[_REQUEST]).fetch(self)

    @classmethod
    def __torch_function__(cls, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if _needs_values(function, args, kwargs):
                for each in tree_leaves((args, kwargs)):
                    if isinstance(each, AbsentParameter):
                        each.fetch()
            return function(*args, **kwargs)

    def __deepcopy__(self, memo: dict) -> nn.Parameter:
        self.fetch()
        return nn.Parameter.__deepcopy__(self, memo)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        self.fetch()
        return nn.Parameter.__reduce_ex__(self, protocol)


def _needs_values(function: Any, args: tuple, kwargs: dict) -> bool:
    name = function.__name__
    if name == "__get__":  # `shape` does not, and `data` and `T` do
        return isinstance(function(*args), Tensor)
    if name == "__set__":
        return isinstance(args[1], Tensor) and args[1] is not args[0]
    if name in _MAY_RETURN_ITSELF:
        return function(*args, **kwargs) is not args[0]
    return name not in _NEED_NO_VALUES
