"""A simulated GPU's memory as CPU tensors, and copies to, from and between GPUs."""

import ctypes
from typing import NamedTuple

import torch
from torch import Tensor

from . import counting
from .library import native, variable

CPU = torch.device("cpu")


def stream_of(index):
    return torch._C._cuda_getCurrentRawStream(index)


def address(x):
    """Not by `data_ptr`, which tells torch that the memory is about to be written."""
    return torch._C._data_address(x) + x.storage_offset() * x.itemsize


def extent(x):
    """The bytes from the first element to the end of the last."""
    return (1 + sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))) * x.itemsize


def _sparse(x, move):
    indices, values = move(x._indices()), move(x._values())
    options = dict(dtype=x.dtype, layout=x.layout, device=values.device, is_coalesced=x.is_coalesced())
    return torch.ops.aten._sparse_coo_tensor_with_dims_and_tensors(
        x.sparse_dim(), x.dense_dim(), x.shape, indices, values, **options
    )


def on_host(x):
    """The same memory as a CPU tensor."""
    if not x.is_cuda:
        return x
    if x.is_sparse:
        return _sparse(x, on_host)
    if x._is_zerotensor():
        return torch.zeros(x.shape, dtype=x.dtype, device=CPU)
    if not x.numel():
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=CPU)
    if not x.untyped_storage().nbytes():
        raise RuntimeError("CUDA error: an illegal memory access was encountered (the storage was freed)")
    storage = torch._C._construct_storage_from_data_pointer(address(x), CPU, extent(x))
    mirror = torch.empty(0, dtype=x.dtype, device=CPU).set_(storage, 0, x.shape, x.stride())
    torch._C._set_conj(mirror, x.is_conj())
    torch._C._set_neg(mirror, x.is_neg())
    return mirror


def on_device(x, device):
    """A copy of a CPU kernel's result, with the same strides."""
    if x.is_sparse:
        return _sparse(x, lambda part: on_device(part, device))
    x = x.resolve_conj().resolve_neg()
    result = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)
    if x.numel():
        ctypes.memmove(address(result), address(x), extent(x))
    touch(result, writes=True)
    return result


def touch(x, writes, index=None):
    """Tells the race check that the current stream of GPU `index` uses this memory."""
    x = x._values() if x.is_sparse else x
    if not x.is_cuda or not x.numel() or x._is_zerotensor():
        return
    index = x.device.index if index is None else index
    if writes:
        x.untyped_storage().data_ptr()  # as a real kernel asks for it, which ends copy-on-write
    races = variable("sim_races").value
    native().sim_touch(stream_of(index), index, address(x), extent(x), writes)
    if variable("sim_races").value > races:
        counting.note_place("races")


class InFlight(NamedTuple):
    """A non-blocking copy to the host. Its target holds NaN, or -1, until the host has waited for it."""

    target: Tensor
    values: Tensor
    stream: int
    index: int
    tick: int


_in_flight = []


def _deliver(has_arrived):
    arrived = [each for each in _in_flight if has_arrived(each)]
    _in_flight[:] = [each for each in _in_flight if not has_arrived(each)]
    for each in arrived:
        ctypes.memmove(address(each.target), address(each.values), each.values.nbytes)


def hang():
    """From now on no kernel finishes, so whoever waits for one spins for ever, as in CUDA's runtime."""
    variable("sim_is_stuck").value = 1


@ctypes.CFUNCTYPE(None)
def on_wait():
    counting.note_place("waits")
    _deliver(lambda each: native().sim_awaited(each.stream, each.index) >= each.tick)


def copy(target, source, non_blocking=False):
    if not isinstance(source, Tensor):
        source = torch.tensor(source, dtype=target.dtype, device=CPU)
    if target.is_meta or not target.numel():
        return target
    index = (source if source.is_cuda else target).device.index
    stream = stream_of(index)
    counting.add_kernel(index)
    if target.is_cuda and target.device.index != index:
        _copy_to_peer(target, source)
        return target
    if source.is_cpu:  # a stream sees its own earlier copies to the host
        memory = source.untyped_storage().data_ptr()
        _deliver(
            lambda each: (each.stream, each.index, each.target.untyped_storage().data_ptr()) == (stream, index, memory)
        )
    _move_values(target, source, index)
    if source.is_cuda != target.is_cuda and not non_blocking:
        torch.cuda.current_stream(index).synchronize()
    elif target.is_cpu and target.is_pinned() and target.is_contiguous():
        # Its own alias, since the caller may point `target` at other memory.
        _in_flight.append(InFlight(target.detach(), target.clone(), stream, index, native().sim_given(stream, index)))
        ctypes.memset(address(target), 0xFF, target.nbytes)
    return target


def _copy_to_peer(target, source):
    """torch copies on the source's stream, and makes the two GPUs' streams wait for each other before and after."""
    sender = stream_of(source.device.index), source.device.index
    receiver = stream_of(target.device.index), target.device.index
    counting.add("peer_bytes", target.device.index, target.nbytes)
    native().sim_order(*sender, *receiver)
    _move_values(target, source, source.device.index)
    native().sim_order(*receiver, *sender)


def _move_values(target, source, index):
    touch(source, False, index)
    touch(target, True, index)
    on_host(target).copy_(on_host(source))
