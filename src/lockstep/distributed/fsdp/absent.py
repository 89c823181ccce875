"""Parameters whose values are on the first rank alone.

Note [One copy of the model]
Before and after a Trainer's run, fsdp holds no slices, and a whole model on every rank may not fit the host. So under
the commands the other ranks have *absent* parameters then, which have a shape and no memory. Hooks such as `setup` and
`on_fit_end` run at those times, and may use any weight. One that is used is fetched from the first rank, which answers
at its next exchange, and is an ordinary parameter from then on. trainer/fsdp/one_copy.py builds such a model.
"""

from collections.abc import Callable
from typing import SupportsIndex

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from lockstep.distributed import group
from lockstep.messages import UsageError

_REQUEST = "absent parameters"
_NEED_NO_VALUES = {
    "size",
    "numel",
    "nelement",
    "dim",
    "element_size",
    "is_floating_point",
    "is_complex",
    "__len__",
    "requires_grad_",
    "_has_compatible_shallow_copy_type",
}
_MAY_RETURN_ITSELF = {"cpu", "to", "float", "double"}  # as when Lightning moves a module to where it is


class _ParameterServer:
    """Sends the first rank's parameters to the ranks that ask for them. Every rank has one.

    It keeps the parameters under the names that they have on all ranks now, since hooks may move or replace them later.
    """

    def __init__(self, module: nn.Module, ranks: group.Group) -> None:
        self._ranks = ranks
        self._parameters = dict(module.named_parameters())
        self._names = {id(parameter): name for name, parameter in self._parameters.items()}
        self._wanted: str | None = None  # the name that this rank is waiting for

    def fetch(self, parameter: nn.Parameter) -> None:
        """Wait for the first rank's values, and make `parameter` an ordinary one with those."""
        if id(parameter) not in self._names:
            raise UsageError(
                "A parameter is used that an earlier stage has taken out of the module. Under fsdp only the first "
                "rank still has its values. Keep a clone of it, or use ddp."
            )
        self._wanted = self._names[id(parameter)]
        self._ranks.request(_REQUEST, self._wanted)
        self._wanted = None

    def __call__(self, names: list[str]) -> None:
        """Serve the requests. All ranks run this together, but only those that asked for a parameter keep it."""
        for name in sorted(set(names)):
            parameter = self._parameters.get(name)
            offered = None
            if self._ranks.rank == 0 and parameter is not None:
                offered = parameter.detach()
            with torch.inference_mode(False):  # the values may be trained later
                values = self._ranks.broadcast(f"the values of {name}", offered)
            if name != self._wanted or parameter is None:
                continue
            parameter.__class__ = nn.Parameter
            if values is None:  # the first rank has no such weight, which the check of the layers will report
                values = parameter.data.clone()
            parameter.data = values


def start_serving(module: nn.Module, ranks: group.Group) -> None:
    """Call on every rank, once the module is built."""
    ranks.servers[_REQUEST] = _ParameterServer(module, ranks)


def renew(module: nn.Module, ranks: group.Group) -> None:
    """Call on every rank before a run's first hook, since the module may have other parameters by now."""
    if _REQUEST in ranks.servers:
        start_serving(module, ranks)


class AbsentParameter(nn.Parameter):
    """A parameter without memory, which fetches its values when they are used. See Note [One copy of the model]."""

    def fetch(self) -> None:
        server = group.current.servers[_REQUEST]
        assert isinstance(server, _ParameterServer)
        server.fetch(self)

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: tuple[type, ...],
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if _needs_values(func, args, kwargs):
                for each in tree_leaves((args, kwargs)):
                    if isinstance(each, AbsentParameter):
                        each.fetch()
            return func(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, object]) -> nn.Parameter:
        self.fetch()
        return nn.Parameter.__deepcopy__(self, memo)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        self.fetch()
        return nn.Parameter.__reduce_ex__(self, protocol)


def _needs_values(func: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
    """Whether this call reads or writes the values of its absent parameters. It may try the call to find out."""
    name = func.__name__
    if name == "__get__":  # an attribute: `shape` does not, and `data` and `T` do
        return isinstance(func(*args), Tensor)
    if name == "__set__":
        return isinstance(args[1], Tensor) and args[1] is not args[0]
    if name in _MAY_RETURN_ITSELF:
        return func(*args, **kwargs) is not args[0]
    return name not in _NEED_NO_VALUES
