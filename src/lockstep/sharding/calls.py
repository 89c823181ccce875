"""A call of a torch function, and what the function's name says about it."""

import zlib
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

TorchFunction = Callable[..., object]  # a function, a method, an attribute's getter or setter, or an ATen operator
Args = tuple[object, ...]
Kwargs = dict[str, object]

_IN_PLACE_OPERATORS = {
    "__setitem__",
    "__set__",
    *(f"__i{name}__" for name in "add sub mul div truediv floordiv mod pow and or xor lshift rshift".split()),
}
_EXPOSE_MEMORY = {
    "__array__",
    "__cuda_array_interface__",
    "__dlpack__",
    "__reduce_ex__",  # `copy.copy` makes a second tensor on the same memory with it
    "as_strided",
    "as_subclass",
    "const_data_ptr",
    "data_ptr",
    "is_set_to",
    "numpy",
    "storage",
    "storage_offset",
    "untyped_storage",
}


class Call(NamedTuple):
    func: TorchFunction
    args: Args
    kwargs: Kwargs


class Traits(NamedTuple):
    """What follows from a function's name, by torch's conventions."""

    name_hash: int  # the same on every rank, unlike `hash(func)`
    writes: bool  # to its first argument
    exposes_memory: bool  # its result depends on where the first argument lies, or lets the caller write there
    rebinds_memory: bool  # the first argument may take over another's memory, as in `x.set_(y)` and `x.data = y`


@lru_cache(4096)
def traits_of(func: TorchFunction) -> Traits:
    name = _name_of(func)
    is_in_place_method = name.endswith("_") and not name.endswith("__")
    return Traits(
        name_hash=zlib.crc32(name.encode()),
        writes=is_in_place_method or name in _IN_PLACE_OPERATORS,
        exposes_memory=name in _EXPOSE_MEMORY,
        rebinds_memory=name in ("set_", "__set__"),
    )


def _name_of(func: TorchFunction) -> str:
    """For example "add_" for `aten.add_.Tensor`, and "data" for the getter of `Tensor.data`."""
    name = getattr(func, "__name__", "")
    if name == "__get__" and hasattr(func, "__self__"):
        descriptor = func.__self__
        name = getattr(descriptor, "__name__", None) or descriptor.fget.__name__  # a `property` has no name
    return name.partition(".")[0]
