"""Checks the copies between the devices of one process, for dp."""

from collections.abc import Sequence
from itertools import permutations

import torch

from lockstep.messages import UsageError

TRIAL_LENGTH = 2**18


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
