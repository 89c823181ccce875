import pytest
import torch
from harness import CPU
from torch.overrides import TorchFunctionMode

from lockstep.distributed import gpus
from lockstep.messages import UsageError

OTHER = torch.device("cpu", 1)  # torch really copies to it


class Link(TorchFunctionMode):
    """Can lose the copies to the other device, as a misconfigured IOMMU does."""

    def __init__(self, broken=False):
        super().__init__()
        self.broken = broken

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function is torch.Tensor.to and arguments[1] == OTHER:
            return torch.zeros_like(arguments[0]) if self.broken else arguments[0].clone()
        return function(*arguments, **options or {})


def test_a_link_that_loses_values_is_refused():
    with Link():
        gpus.check_round_trip([CPU, OTHER, CPU])
    with Link(broken=True), pytest.raises(UsageError, match="IOMMU"):
        gpus.check_round_trip([CPU, OTHER])
