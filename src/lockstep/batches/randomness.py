"""Random numbers that depend on what is computed, not on where."""

import hashlib
import math
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

_COLUMN_STEP = 0x1E3779B97F4A7C15  # SplitMix64's increment without its top bit, so that it fits an int64


def derive(*parts: object) -> int:
    """Return a 63-bit seed from any numbers and names. It hashes their `repr`, so a list and a tuple differ."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> 1


def seed_host(seed: int) -> None:
    """Seed the global generators of torch, Python and NumPy. `torch.manual_seed` would reseed every GPU too."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def seed_device(device: torch.device, seed: int) -> None:
    """Seed one GPU's default generator. Do nothing for the CPU."""
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


class HostStates(NamedTuple):
    """The states of the global generators."""

    of_torch: Tensor
    of_python: tuple[object, ...]
    of_numpy: dict[str, Any]


def get_host_states() -> HostStates:
    return HostStates(torch.get_rng_state(), random.getstate(), np.random.get_state())


def set_host_states(states: HostStates) -> None:
    torch.set_rng_state(states.of_torch)
    random.setstate(states.of_python)
    np.random.set_state(states.of_numpy)


@contextmanager
def host_generators_kept() -> Iterator[None]:
    """Restore the global generators when this context ends."""
    states = get_host_states()
    try:
        yield
    finally:
        set_host_states(states)


def host_state() -> tuple[object, ...]:
    """Return a value for `==`, which changes whenever anything draws from the global generators."""
    _, words, position, *_ = np.random.get_state()
    return torch.get_rng_state().numpy().tobytes(), random.getstate(), np.asarray(words).tobytes(), position


def keyed_normal(seed: int, keys: list[int], width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return normal noise of shape (len(keys), width), whose rows depend only on `seed` and their own key.

    It is a hash of (seed, key, column), which needs no generator and is the same on any kind of device.
    """
    hashes_per_row = (width + 1) // 2  # each 64-bit hash gives two numbers
    row_seeds = _mix(torch.tensor(keys, dtype=torch.int64, device="cpu") + seed).to(device, non_blocking=True)
    bits = _mix(row_seeds[:, None] + torch.arange(hashes_per_row, device=device) * _COLUMN_STEP)
    # Odd integers below 2**24 in size are exact in float32, and once scaled are never at the ends of (-1, 1).
    integers = (bits.view(torch.int32)[:, :width] >> 7).bitwise_or_(1)
    uniform = integers.to(torch.promote_types(dtype, torch.float32)).mul_(2.0**-24)
    return uniform.erfinv_().mul_(math.sqrt(2)).to(dtype)


def _mix(bits: Tensor) -> Tensor:
    """SplitMix64's finaliser, for int64."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = _xor_shift(bits, shift).mul_(factor - 2**64)  # the same factor as a signed integer
    return _xor_shift(bits, 31)


def _xor_shift(bits: Tensor, shift: int) -> Tensor:
    """Return `bits ^ (bits >> shift)` as for unsigned integers. The mask undoes the sign extension of torch's shift."""
    return (bits >> shift).bitwise_and_(2 ** (64 - shift) - 1).bitwise_xor_(bits)
