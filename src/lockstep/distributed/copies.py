"""Copies between the devices of one process, for dp."""

from collections.abc import Sequence
from itertools import permutations
from typing import Any

import torch

from lockstep.distributed import buckets
from lockstep.messages import UsageError

COPY_BYTES = 64 * 2**20  # large enough to fill the link, and all the spare memory that a move needs
TRIAL_LENGTH = 2**18


def move(tensors: Sequence[Any], device: torch.device) -> list[Any]:
    """The tensors on `device`, in a few large copies. None, and a tensor that is there already, stay as they are.

    The copies have no autograd history, and are views of a few flat tensors.
    """
    moved, small = list(tensors), []
    for at, tensor in enumerate(tensors):
        if tensor is None or tensor.device == device:
            continue
        if tensor.layout == torch.strided and tensor.nbytes < COPY_BYTES:
            small.append(at)
        else:
            moved[at] = tensor.detach().to(device)
    for bucket in buckets.plan(tensors, small, COPY_BYTES):
        flat, _ = bucket.pack(tensors, tensors[bucket.members[0]].device)
        for at, view in bucket.views(flat.to(device)).items():
            moved[at] = view
    return moved


def check_round_trip(devices: Sequence[torch.device]) -> None:
    """With a misconfigured IOMMU, copies between GPUs give wrong values and no error."""
    for number, (source, target) in enumerate(permutations(dict.fromkeys(devices), 2)):
        # Other values for each pair, or memory that is used again would hold the right ones without a copy.
        sent = torch.arange(TRIAL_LENGTH, device="cpu") + number * TRIAL_LENGTH + 1
        if not torch.equal(sent.to(source).to(target).cpu(), sent):
            raise UsageError(
                f"A copy from {source} to {target} arrived with other values, so dp would compute nonsense. Turn off "
                "the machine's IOMMU or PCIe ACS, or use strategy=ddp with NCCL_P2P_DISABLE=1."
            )
