"""Without a GPU: fake tensors have devices but no values, and refuse to mix cuda:0 with cuda:1."""

from functools import partial

import pytest
import torch
from harness import on, start_ranks, stock_trainer
from torch._subclasses import FakeTensorMode
from torchmetrics import Metric

import lockstep
from lockstep.batches.shards import Shard
from lockstep.engine.plan import Knowledge
from lockstep.engine.recording import Recorder, installed
from lockstep.engine.replicas import Replica
from lockstep.engine.steps import Attempt, Step, run_shard
from lockstep.merging.joiner import Evidence, Joiner
from lockstep.merging.rules import Parts
from lockstep.trainer.internals import Transfer
from lockstep.trainer.results import step_log
from lockstep_examples.models.classifier import Classifier
from lockstep_examples.models.denoiser import Denoiser
from lockstep_examples.models.vae import VAE

FIRST, SECOND = torch.device("cuda", 0), torch.device("cuda", 1)


class Awkward(lockstep.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(28, 28)
        self.plain_tensor, self.listed = torch.ones(28), [self.layer]
        self.in_list, self.in_dict = [torch.ones(28)], {"mask": torch.ones(28)}
        self.closure = lambda x: self.layer(x)
        self.register_buffer("buffer", torch.ones(28))

    def evaluation_step(self, batch, stage):
        constants = self.plain_tensor * self.buffer * self.in_list[0] * self.in_dict["mask"]
        return {"prediction": self.listed[0](self.closure(batch[0])) * constants}


def outputs_of(make, second_batch_on):
    """Patches torch, so it runs in a process of its own."""
    # A copy of a fake tensor would copy the mode too, whose weak references are then freed twice.
    FakeTensorMode.__deepcopy__ = lambda self, memo: self
    torch.nn.Sequential.to = lambda self, memory_format: self  # fake parameters cannot change theirs
    transfer = Transfer(stock_trainer(precision="32-true"))
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        with FIRST:
            main = Replica(make(), FIRST)

        def move(module, device, data):
            return transfer(module, FIRST if device == FIRST else second_batch_on, data, 0)

        step = Step("validation_step", (0,), transfer=move, make_log=partial(step_log, "validation_step"))
        attempt, data = Attempt(step, 4, Knowledge()), [torch.rand(2, 1, 28, 28), torch.zeros(2, dtype=torch.long)]
        named = {name: metric for name, metric in main.module.named_modules() if isinstance(metric, Metric)}
        with installed(Recorder(named, step.make_log, {}).overrides(main.module)):
            replicas = [main, main.copy(SECOND)]
            outputs = [run_shard(attempt, each, Shard(at, [0, 1], data)).output for at, each in enumerate(replicas)]
        outputs.append(Joiner(Evidence(), FIRST, 1e-5).join((), Parts(outputs, [2, 2])))
        return [(output["prediction"].device, len(output["prediction"])) for output in outputs]


@pytest.mark.parametrize("make", [Awkward, Classifier, Denoiser, VAE])
def test_each_shard_runs_wholly_on_its_device_and_the_outputs_meet_on_the_first(make):
    assert on("ddp1", lambda _: outputs_of(make, SECOND)) == [[(FIRST, 2), (SECOND, 2), (FIRST, 4)]]


def test_a_mix_of_devices_would_be_caught(tmp_path):
    job = start_ranks(1, lambda _: outputs_of(Awkward, FIRST), tmp_path).wait()
    assert job.status == 1
    assert "cuda:0" in job.output.splitlines()[-1]
    assert "cuda:1" in job.output.splitlines()[-1]
