"""A GPU's draws, arithmetic, memory and waits do not grow with the ranks, and its own draws are one GPU's."""

import pytest
import pytorch_lightning as pl
import simulated_gpu
import torch
import torchvision
import transformers as hf
from engine import one_batch, sharded, weighted_sum
from harness import GPUS, QUIET, assert_same, on
from programs import Base, loader
from stand_ins import Program, under_lockstep, under_stock_ddp
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import sdpa_kernel

import lockstep
from lockstep.sharding.communication.collectives import full_tensor
from lockstep.sharding.draws import own_draws, rnn_dropout
from lockstep.sharding.mesh import Mesh
from lockstep.sharding.rules.layers import attention

pytestmark = pytest.mark.gpu(count=2)
counted = pytest.mark.gpu(count=2, simulated=True)
SMALL_GPU = {"SIM_SMS": "1"}  # so that small tensors take several rounds of a kernel


def in_new_process(function):
    return on("ddp1", lambda _: function(), GPUS[:1], **SMALL_GPU)[0]


def attended(backend, dtype):
    def attend(x):
        heads = x.view(len(x), 3, 25, 200)[..., :64].to(dtype)
        with sdpa_kernel(getattr(torch.nn.attention.SDPBackend, backend)):
            return F.scaled_dot_product_attention(heads, heads.sin(), heads.cos(), dropout_p=0.3)

    return attend


def recurrent(x):
    torch.manual_seed(1)
    layers = nn.GRU(5000, 400, 2, batch_first=True, dropout=0.5).to(x.device)
    return layers(x.view(len(x), 3, -1))[0]


DRAWS = {
    "dropout": lambda x: F.dropout(x, 0.3),
    "dropout in half precision": lambda x: F.dropout(x.half(), 0.3),
    "dropout in double precision": lambda x: F.dropout(x.double(), 0.3),
    "dropout in place": lambda x: F.dropout(x * 2, 0.3, inplace=True),
    "dropout with time first": lambda x: F.dropout(x.view(8, 25, -1).transpose(0, 1).contiguous(), 0.3),
    "noise with time first in memory": lambda x: torch.randn_like(x.T.contiguous().T) * x,
    "noise": lambda x: x * torch.randn_like(x) + torch.rand_like(x),
    "flash attention": attended("FLASH_ATTENTION", torch.half),
    "efficient attention": attended("EFFICIENT_ATTENTION", torch.float32),
    "an RNN": recurrent,
}


def drawn(function, mesh=None):
    """The value, the gradient and the generator's next number."""
    x = torch.arange(8 * 15_000, device=GPUS[0]).sin().view(8, -1).requires_grad_()
    torch.manual_seed(0)
    with rnn_dropout.in_layers(), one_batch(mesh or Mesh(1, GPUS[:1])):
        value = function(x if mesh is None else sharded(x, mesh))
        [gradient] = torch.autograd.grad(weighted_sum(value), x)
        return [each.detach().float().cpu() for each in (full_tensor(value), gradient, torch.rand(1, device=GPUS[0]))]


def all_draws(is_misread):
    if is_misread:  # as if a new torch moved through its counter in another way
        own_draws.WORDS = 8
        attention._offsets_per_row = lambda *_: 4
    results = {}
    for name, function in DRAWS.items():
        mesh = Mesh(3, GPUS)
        results[name] = drawn(function, mesh), drawn(function), list(mesh.batch.model.verdicts.values())
    return results


@pytest.mark.parametrize("is_misread", [False, True])
def test_own_draws_are_one_gpus_also_if_the_probe_fails(is_misread):
    for name, (found, wanted, verdicts) in in_new_process(lambda: all_draws(is_misread)).items():
        torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-4, msg=name)
        if simulated_gpu.is_active():  # on a real GPU these are too small to be split
            assert verdicts and all(verdict != is_misread for verdict in verdicts), name


def bert():
    sizes = dict(vocab_size=99, hidden_size=128, num_hidden_layers=1, num_attention_heads=2, intermediate_size=64)
    ids = torch.randint(99, (8, 96))
    return Program(hf.BertForMaskedLM(hf.BertConfig(**sizes)), (ids,), lambda net, ids: net(ids, labels=ids).loss)


def resnet():
    batch = (torch.rand(4, 3, 32, 32), torch.arange(4))
    return Program(torchvision.models.resnet18(num_classes=4), batch, lambda net, x, y: F.cross_entropy(net(x), y))


@counted
def test_one_rank_of_64_does_what_stock_ddps_does():
    def run():
        text = under_stock_ddp(bert(), 64), under_lockstep(bert(), 64)
        return text, (under_stock_ddp(resnet(), 64, sync_batchnorm=True), under_lockstep(resnet(), 64))

    (stock, ours), (stock_norms, our_norms) = in_new_process(run)
    for count, limit in {"flops": 1.15, "attention": 1.15, "drawn": 1.3, "memory": 1.3}.items():
        assert 0 < ours[count] <= limit * stock[count], count
    assert 0 < our_norms["kernels"] <= 1.2 * stock_norms["kernels"]


@counted
def test_dropout_with_time_first_takes_the_same_memory_on_more_ranks():
    def loss(net, x):
        return net(x.transpose(0, 1).contiguous()).sum()

    def memory(ranks):
        net = nn.Sequential(nn.Linear(128, 128), nn.Dropout())
        return under_lockstep(Program(net, (torch.rand(8, 256, 128),), loss), ranks)["memory"]

    of_few, of_many = in_new_process(lambda: (memory(2), memory(16)))
    assert of_many <= 1.1 * of_few


@counted
def test_fsdp_makes_the_host_wait_no_more_often_than_ddp():
    class Model(Base):
        def training_step(self, batch, batch_idx):
            self.marks.append(simulated_gpu.counts()["waits"])
            return self.loss(batch)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), fused=self.is_fused)

    def waits(strategy, is_fused, **options):
        model = Model(marks=[], is_fused=is_fused)
        strategy = strategy(seed=0, parallel_devices=list(GPUS), **options)
        pl.Trainer(strategy=strategy, precision="64-true", max_epochs=1, **QUIET).fit(model, loader(7 * 12))
        return model.marks[6] - model.marks[5], {name: each.cpu() for name, each in model.state_dict().items()}

    def run(_):
        return [
            (waits(lockstep.DDPStrategy, each), waits(lockstep.FSDPStrategy, each, blocks=["Linear"]))
            for each in (False, True)
        ]

    for (of_ddp, weights), (of_fsdp, sliced_weights) in on("ddp2", run, GPUS)[0]:
        assert of_fsdp <= of_ddp
        assert_same(sliced_weights, weights)
