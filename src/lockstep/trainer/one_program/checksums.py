"""Checksums that tell whether tensors have changed, without copying them to the host.

Checkpoints store them, so the formula must stay as it is.
"""

import hashlib
from collections.abc import Iterable
from functools import cache

import torch
from torch import Tensor

CHUNK = 2**18  # words of a tensor that a checksum takes at a time


@torch.no_grad()
def checksums(tensors: Iterable[Tensor]) -> list[int]:
    """Each is computed on its own device. Whole numbers add up alike in any order."""
    sums = []
    factors_on: dict[torch.device, Tensor] = {}
    for x in tensors:
        if x.device not in factors_on:
            factors_on[x.device] = _factors().to(x.device)
        flat = x.detach().reshape(-1).contiguous() if x.numel() > 1 else x.detach().reshape(-1).repeat(1)
        words = flat.view(torch.int32 if x.itemsize >= 4 else torch.uint8) if x.numel() else flat.long()
        factors = factors_on[x.device]
        sums.append(torch.stack([(each * factors[: len(each)]).sum() for each in words.split(CHUNK)]))
    return [int.from_bytes(hashlib.sha256(each.cpu().numpy().tobytes()).digest()[:8]) for each in sums]


@cache
def _factors() -> Tensor:
    """Odd numbers without a pattern, which are the same in every release of torch."""
    with torch.inference_mode(False):
        return torch.frombuffer(bytearray(hashlib.shake_128().digest(8 * CHUNK)), dtype=torch.int64).bitwise_or_(1)
