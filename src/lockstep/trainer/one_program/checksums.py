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
    """Return a checksum of each tensor's bits.

    A tensor's words are multiplied by fixed factors and added up on its own device, since whole numbers add up alike in
    any order. Only the sums of its chunks go to the host, to be hashed.
    """
    sums = []
    factors_on: dict[torch.device, Tensor] = {}
    for x in tensors:
        if x.device not in factors_on:
            factors_on[x.device] = _factors().to(x.device)
        factors = factors_on[x.device]
        chunks = _as_words(x).split(CHUNK)
        sums.append(torch.stack([(chunk * factors[: len(chunk)]).sum() for chunk in chunks]))
    # In a pass of its own, since the first read waits for the GPU.
    return [_hash(of_chunks) for of_chunks in sums]


def _as_words(x: Tensor) -> Tensor:
    """Return the tensor's bits as a flat tensor of whole numbers."""
    flat = x.detach().reshape(-1)
    if x.numel() == 0:
        return flat.long()
    if x.numel() == 1:
        flat = flat.repeat(1)  # it counts as contiguous with any stride, and `view` needs a stride of 1
    word = torch.int32 if x.itemsize >= 4 else torch.uint8
    return flat.contiguous().view(word)


def _hash(sums: Tensor) -> int:
    digest = hashlib.sha256(sums.cpu().numpy().tobytes()).digest()
    return int.from_bytes(digest[:8])


@cache
def _factors() -> Tensor:
    """Odd numbers without a pattern, which are the same in every release of torch."""
    with torch.inference_mode(False):
        return torch.frombuffer(bytearray(hashlib.shake_128().digest(8 * CHUNK)), dtype=torch.int64).bitwise_or_(1)
