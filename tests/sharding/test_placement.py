"""Without a GPU: fake tensors have devices but no values, and refuse to mix cuda:0 with cuda:1."""

import pytest
import torch
from harness import on, start_ranks
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn import functional as F

import lockstep
from lockstep.sharding import collectives, steps
from lockstep.sharding.mesh import Mesh
from lockstep.sharding.tensor import from_local
from lockstep_examples.models.classifier import Classifier
from lockstep_examples.models.denoiser import Denoiser

FIRST, SECOND = torch.device("cuda", 0), torch.device("cuda", 1)


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Linear(28, 28), nn.BatchNorm2d(1)
        self.plain_tensor, self.in_dict = torch.ones(28), {"mask": torch.ones(28)}
        self.register_buffer("buffer", torch.ones(28))

    def forward(self, x):
        x = F.dropout(self.norm(self.layer(x)), 0.1) * self.plain_tensor * self.in_dict["mask"]
        x = lockstep.per_shard(lambda own: self.layer(own) * self.buffer)(x) + x.mean(0)
        x = x + torch.ones_like(x, device=x.device) + torch.randn(x.shape, device=x.device)
        return x.to(x.device, torch.float64) * F.cross_entropy(x.flatten(1), x.flatten(1).argmax(1))


def placement(make, mix=False):
    """Fake tensors leave traces in torch, so this runs in a process of its own."""
    nn.Sequential.to = lambda self, memory_format: self  # fake parameters cannot change theirs
    torch.cuda.get_rng_state = lambda device: torch.get_rng_state()[:0]
    torch.batch_norm_update_stats = lambda x, *_: torch.var_mean(x, (0, 2, 3))  # it has no fake kernel
    FakeTensorMode.__deepcopy__ = lambda self, memo: self  # or its weak references are freed twice
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    with mode, FIRST:
        model = make()
    with mode:
        x = torch.rand(5, 1, 28, 28)
    mesh = Mesh(2, [FIRST, SECOND], rehearse=False)
    mesh.batch.model.module, mesh.batch.rows = model, 5
    with torch.no_grad(), steps.stepping(mesh), mode:
        x = from_local(list(x.split([3, 2])), 0, mesh.even(5)).to(FIRST)
        if mix:
            x.local_shards[1] + x.local_shards[0][0]
        y = model(x)
        return [(each.device, len(each)) for each in (*y.local_shards, collectives.full_tensor(y))]


@pytest.mark.parametrize("make", [Awkward, Classifier, Denoiser])
def test_each_part_stays_on_its_device_and_the_whole_is_on_the_first(make):
    assert on("ddp1", lambda _: placement(make)) == [[(FIRST, 3), (SECOND, 2), (FIRST, 5)]]


def test_a_mix_of_devices_would_be_caught(tmp_path):
    job = start_ranks(1, lambda _: placement(Awkward, mix=True), tmp_path).wait()
    assert job.status == 1
    assert "cuda:0" in job.output.splitlines()[-1]
    assert "cuda:1" in job.output.splitlines()[-1]
