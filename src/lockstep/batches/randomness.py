"""Random numbers that depend on what is computed, not on where."""

import hashlib
import math
import random

import numpy as np
import torch
from torch import Tensor


def derive(*parts: object) -> int:
    """A 63-bit seed from any numbers and names."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "big") >> 1


def seed_host(seed: int) -> None:
    """Seed the generators that all threads of a process share. `torch.manual_seed` would reseed every GPU too."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def seed_device(device: torch.device, seed: int) -> None:
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


def host_generators() -> tuple:
    """The states of the shared generators, for `set_host_generators`."""
    return torch.get_rng_state(), random.getstate(), np.random.get_state()


def set_host_generators(states: tuple) -> None:
    torch.set_rng_state(states[0])
    random.setstate(states[1])
    np.random.set_state(states[2])


def host_state() -> tuple:
    """Changes whenever anything draws from the shared generators."""
    _, words, position, *_ = np.random.get_state()
    return torch.get_rng_state().numpy().tobytes(), random.getstate(), np.asarray(words).tobytes(), position


def keyed_normal(seed: int, keys: list[int], width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """One row of normal noise per key. A hash of (seed, key, column) needs no generator, on any kind of device."""
    pairs = (width + 1) // 2
    starts = _mix(torch.tensor(keys, dtype=torch.int64, device="cpu") + seed).to(device, non_blocking=True)
    bits = _mix(starts[:, None] + torch.arange(pairs, device=device) * 0x1E3779B97F4A7C15)
    # Each 64-bit hash gives two odd 24-bit integers: exact in float32, and never at the ends of (-1, 1).
    uniform = (bits.view(torch.int32)[:, :width] >> 7).bitwise_or_(1).to(torch.promote_types(dtype, torch.float32))
    return uniform.mul_(2.0**-24).erfinv_().mul_(math.sqrt(2)).to(dtype)


def _mix(bits: Tensor) -> Tensor:
    """SplitMix64's finaliser. The masks undo the sign extension of torch's shift."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits >> shift).bitwise_and_(2 ** (64 - shift) - 1).bitwise_xor_(bits).mul_(factor - 2**64)
    return (bits >> 31).bitwise_and_(2**33 - 1).bitwise_xor_(bits)
