"""The rules on two GPUs, where a tensor on the wrong one, or a kernel that refuses an empty shard, shows."""

import pytest
import torch
from operators import check_all

GROUPS = 2


@pytest.mark.gpu(count=2)
@pytest.mark.parametrize("group", range(GROUPS))
def test_every_operator_gives_one_gpus_values_and_gradients(group):
    torch.cuda.init()
    by_rule, faults = check_all(group, GROUPS, [torch.device("cuda", 0), torch.device("cuda", 1)], 6, every=4)
    assert not faults, "\n".join(faults)
    assert by_rule > 300
