"""Without a GPU: fake tensors have devices but no values, and refuse to mix cuda:0 with cuda:1."""

from contextlib import nullcontext

import pytest
import torch
from harness import on, start_ranks, stock_trainer
from torch._subclasses import FakeTensorMode

import lockstep
from lockstep.batches.shards import Shard
from lockstep.engine.replicas import Follower, Replica
from lockstep.engine.steps import Step
from lockstep.merging.metrics import Metrics
from lockstep.merging.rules import Merger
from lockstep.trainer.internals import Transfer
from lockstep_examples.models.classifier import Classifier
from lockstep_examples.models.denoiser import Denoiser
from lockstep_examples.models.vae import VAE

FIRST, SECOND = torch.device("cuda", 0), torch.device("cuda", 1)


class Awkward(lockstep.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(28, 28)
        self.plain_tensor, self.listed = torch.ones(28), [self.layer]
        self.closure = lambda x: self.layer(x)
        self.register_buffer("buffer", torch.ones(28))

    def evaluation_step(self, batch, stage):
        return {"prediction": self.listed[0](self.closure(batch[0])) * self.plain_tensor * self.buffer}


def outputs_of(make, second_batch_on):
    """Patches torch, so it runs in a process of its own."""
    # A copy of a fake tensor would copy the mode too, whose weak references are then freed twice.
    FakeTensorMode.__deepcopy__ = lambda self, memo: self
    torch.nn.Sequential.to = lambda self, memory_format: self  # fake parameters cannot change theirs
    transfer = Transfer(stock_trainer(precision="32-true"))
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        with FIRST:
            main = Replica(make(), FIRST)
        follower, metrics = Follower(main, SECOND), Metrics(main)
        for replica in (main, follower):
            metrics.equip(replica)

        def move(replica, data):
            return transfer(replica.module, FIRST if replica is main else second_batch_on, data, 0)

        step = Step("validation_step", (0,), 4, 0, nullcontext, move, None, main.buffers(), {}, metrics, is_cut=True)
        data = [torch.rand(2, 1, 28, 28), torch.zeros(2, dtype=torch.long)]
        outputs = [step.run(replica, Shard(at, [0, 1], data)).output for at, replica in enumerate((main, follower))]
        outputs.append(Merger(FIRST).merge(outputs, [2, 2]))
        return [(output["prediction"].device, len(output["prediction"])) for output in outputs]


@pytest.mark.parametrize("make", [Awkward, Classifier, Denoiser, VAE])
def test_each_shard_runs_wholly_on_its_device_and_the_outputs_meet_on_the_first(make):
    assert on("ddp1", lambda _: outputs_of(make, SECOND)) == [[(FIRST, 2), (SECOND, 2), (FIRST, 4)]]


def test_a_mix_of_devices_would_be_caught(tmp_path):
    job = start_ranks(1, lambda _: outputs_of(Awkward, FIRST), tmp_path).wait()
    assert job.status == 1
    assert "cuda:0" in job.output.splitlines()[-1]
    assert "cuda:1" in job.output.splitlines()[-1]
