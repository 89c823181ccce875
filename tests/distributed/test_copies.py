import pytest
import torch
from harness import CPU, assert_same
from torch.overrides import TorchFunctionMode

from lockstep.distributed import copies
from lockstep.messages import UsageError

OTHER = torch.device("cpu", 1)  # torch really copies to it


class Link(TorchFunctionMode):
    """Counts the copies to the other device, and can lose them as a misconfigured IOMMU does."""

    def __init__(self, broken=False):
        super().__init__()
        self.copies, self.broken = 0, broken

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function is torch.Tensor.to and arguments[1] == OTHER:
            self.copies += 1
            return torch.zeros_like(arguments[0]) if self.broken else arguments[0].clone()
        return function(*arguments, **options or {})


def test_many_tensors_move_in_one_copy_for_each_dtype():
    picture = torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last)
    tensors = [picture, torch.rand(6, 6)[::2], None, torch.tensor(3), torch.ones(0), *map(torch.rand, range(1, 99))]
    with Link() as link:
        moved = copies.move(tensors, OTHER)
    assert link.copies == 2
    assert_same(moved, tensors, 0)
    assert moved[0].stride() == picture.stride() and moved[0].data_ptr() != picture.data_ptr()


def test_a_move_needs_little_spare_memory(monkeypatch):
    monkeypatch.setattr(copies, "COPY_BYTES", 1024)
    tensors = [torch.rand(64) for _ in range(8)] + [torch.rand(5000), torch.eye(3).to_sparse()]
    with Link() as link:
        assert_same(copies.move(tensors, OTHER), tensors, 0)
    assert link.copies == 4


def test_tensors_that_are_there_already_are_not_copied():
    tensor = torch.ones(3)
    assert copies.move([tensor], CPU)[0] is tensor


def test_a_link_that_loses_values_is_refused():
    with Link():
        copies.check_round_trip([CPU, OTHER, CPU])
    with Link(broken=True), pytest.raises(UsageError, match="IOMMU"):
        copies.check_round_trip([CPU, OTHER])
