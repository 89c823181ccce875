"""Moves the activations that would not fit on a GPU to host memory, until the backward pass needs them."""

from typing import Any

import torch
from torch import Tensor, nn

SHARE = 0.7  # of a GPU's memory. The rest is for the layer that runs, and for the backward pass.


def is_full(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    return torch.cuda.memory_allocated(device) > SHARE * torch.cuda.get_device_properties(device).total_memory


def offloading(module: nn.Module) -> Any:
    weights = {each.data_ptr() for each in module.parameters() if type(each) is nn.Parameter}

    def pack(tensor: Tensor) -> tuple:
        stays = type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.data_ptr() in weights
        if stays or not is_full(tensor.device):
            return tensor.detach() if type(tensor) is Tensor else tensor, None
        return tensor.to("cpu", copy=True), tensor.device

    def unpack(packed: tuple) -> Tensor:
        tensor, device = packed
        return tensor if device is None else tensor.to(device)

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
