"""Checks of a run's GPUs, at its start."""

from collections.abc import Sequence
from itertools import permutations

import torch

from lockstep.distributed.group import Group
from lockstep.messages import UsageError

PROBE_LENGTH = 2**18


def check_round_trip(devices: Sequence[torch.device]) -> None:
    """Copy a tensor between each pair of devices, and raise if it changes.

    With a misconfigured IOMMU, copies between GPUs give wrong values and no error.
    """
    distinct_devices = dict.fromkeys(devices)
    for number, (source, target) in enumerate(permutations(distinct_devices, 2)):
        # Other values for each pair, or memory that is used again would hold the right ones without a copy.
        sent = torch.arange(PROBE_LENGTH, device="cpu") + number * PROBE_LENGTH + 1
        received = sent.to(source).to(target).cpu()
        if not torch.equal(received, sent):
            raise UsageError(
                f"A copy from {source} to {target} arrived with other values, so dp would compute nonsense. Turn off "
                "the machine's IOMMU or PCIe ACS, or use strategy=ddp with NCCL_P2P_DISABLE=1."
            )


def unlike_gpus(group: Group, device: torch.device) -> str:
    """Name the ranks' GPUs if they draw different numbers from the same state, or return "". All ranks call this.

    A large draw gives each of the GPU's threads a sequence of its own, so it depends on how many there are.
    """
    if device.type != "cuda" or group.size == 1:
        return ""
    gpu = torch.cuda.get_device_properties(device)
    threads = gpu.multi_processor_count * gpu.max_threads_per_multi_processor
    name = f"{gpu.name} with {gpu.multi_processor_count} SMs"
    names_by_threads = dict(group.all_gather_object("the kinds of GPU", (threads, name)))
    if len(names_by_threads) == 1:
        return ""
    return " and ".join(names_by_threads.values())
