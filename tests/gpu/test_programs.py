"""Programs that are right on CPUs whatever the engine does, and can go wrong on GPUs."""

import io
from contextlib import redirect_stderr

import pytest
import simulated_gpu
import torch
from harness import CPU, GPUS, on, start_ranks
from programs import Base, loader, model, trained, validated
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import lockstep
from lockstep.distributed import group
from lockstep.trainer.step import offload

pytestmark = pytest.mark.gpu(count=2)
PROGRAMS = {}


def right(program):
    PROGRAMS[program.__name__] = program
    return program


def wide(rows, width):
    return DataLoader(TensorDataset(torch.linspace(1, 2, rows * width).view(rows, width)), rows)


# The host


@right
def a_batch_that_one_rank_makes_in_pinned_memory(make):
    def collate(samples):
        rows = torch.stack([row for (row,) in samples])
        return rows.roll(1, 0), [row.repeat(3, 1) for row in rows]

    def step(self, batch):
        return self(batch[0][:, :4]).square().mean() * sum(each.mean() for each in batch[1]) / 99

    data = DataLoader(wide(12, 2048).dataset, 5, collate_fn=collate, pin_memory=True)
    return trained(make, step, data)


@right
def a_hook_that_changes_weights_on_the_first_rank(make):
    def end(self, *_):
        if self.trainer.is_global_zero and self.global_step == 5:
            self.net[0].weight.data.neg_()

    return trained(make, Base.loss, hooks={"on_train_batch_end": end})


@right
def copies_to_the_host_that_do_not_block(make):
    def step(self, batch):
        logits = self(batch[0])
        staged = torch.empty_like(logits, device="cpu", pin_memory=True).copy_(logits, non_blocking=True)
        self.seen += [logits.to("cpu", non_blocking=True), logits.to(CPU, torch.float32, True), staged]

    def read(self):
        torch.cuda.synchronize()
        return [each.clone() for each in self.seen]

    return validated(make, step, read, seen=[])[1]


@right
def a_loss_on_the_host_with_a_fused_optimizer(make):
    def step(self, batch):
        loss = F.cross_entropy(self(batch[0]).cpu(), batch[2].cpu())
        self.log_dict({"on the host": loss, "on the GPU": batch[1].mean()}, on_epoch=True)
        return loss

    return trained(
        make, step, hooks={"configure_optimizers": lambda self: torch.optim.Adam(self.parameters(), fused=True)}
    )


# Writes that raise no version


def between_two_calls(write):
    def step(self, batch):
        with torch.no_grad():
            before = self(batch[0])
        write(self)
        return self.loss(batch) + (self(batch[0]) * before).mean()

    return step


def before_the_backward_pass(write):
    def step(self, batch):
        loss = F.cross_entropy(self.conv(self(batch[0])[..., None])[..., 0] @ self.bank.t(), batch[2])
        write(self)
        return loss

    return step


WRITES = {
    "data": lambda self: self.conv.weight.data.mul_(0.9) is self.net[0].weight.data.clamp_(-0.3, 0.3),
    "new data": lambda self: [setattr(each, "data", each.data.tanh()) for each in self.parameters()],
    "an old alias": lambda self: [each.mul_(0.9) for each in self.aliases],
    "a buffer's data": lambda self: self.bank.data.add_(0.1),
}


def with_write(where, write):
    def start(self):
        self.register_buffer("bank", torch.eye(3, dtype=self.dtype, device=self.device))
        self.aliases = [each.data for each in self.parameters()]

    def program(make):
        torch.manual_seed(0)
        return trained(make, where(write), hooks={"on_train_start": start}, conv=nn.Conv1d(3, 3, 1))

    return program


for where in (between_two_calls, before_the_backward_pass):
    PROGRAMS |= {f"a write to {name} {where.__name__}": with_write(where, write) for name, write in WRITES.items()}


@right
def a_generator_step_after_the_critics_fused_one(make):
    def step(self, batch):
        for optimizer in self.optimizers():
            optimizer.zero_grad()
            self.manual_backward(self.loss(batch))
            optimizer.step()

    def optimizers(self):
        return [torch.optim.SGD(self.net[at].parameters(), 0.3, fused=True) for at in (2, 0)]

    return trained(make, step, hooks={"configure_optimizers": optimizers}, automatic_optimization=False)


@right
def a_layer_on_a_stream_of_its_own(make):
    def step(self, batch):
        side = torch.cuda.Stream()
        main = torch.cuda.current_stream()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            hidden = self.net[0](batch[0])
        main.wait_stream(side)
        return F.cross_entropy(self.net[1:](hidden), batch[2])

    return trained(make, step)


# Draws


@right
def dropout_in_halves_and_at_any_address(make):
    def step(self, batch):
        for dtype in (torch.bfloat16, torch.float16, torch.float32):
            x = batch[0].to(dtype).requires_grad_()
            for part in (x, x[1:], x[2:], x.flatten()[3:-1], x[:, 1:]):
                dropped = F.dropout(part, 0.1) + torch.native_dropout(part, 0.3, True)[0]
                self.seen += [dropped.detach(), *torch.autograd.grad(dropped, x, part.detach())]

    return [each.double() for each in trained_for_what_it_saw(make, step, wide(10, 6))]


def trained_for_what_it_saw(make, step, data):
    seen = []
    trained(make, step, data, seen=seen, options={"max_epochs": 1})
    return seen


# per_shard


def in_per_shard(function):
    def step(self, batch):
        return F.cross_entropy(lockstep.per_shard(lambda x: function(self, x))(batch[0]), batch[2])

    return lambda make: trained(make, step)


PROGRAMS |= {
    "per_shard with the module's device": in_per_shard(lambda self, x: self(x.to(self.device)) * 2),
    "per_shard with the current GPU": in_per_shard(lambda self, x: self(x) + torch.ones(3).cuda()),
    "per_shard with a checkpoint": in_per_shard(lambda self, x: checkpoint(self.net, x, use_reentrant=False)),
}


@right
def per_shard_with_a_tensor_that_is_no_argument(make):
    def step(self, batch):
        shift = torch.arange(3, device=self.device)
        return F.cross_entropy(lockstep.per_shard(lambda x: self(x) + shift)(batch[0]), batch[2])

    return trained(make, step)


@right
def buffers_of_types_that_nccl_lacks(make):
    module = model({"training_step": lambda self, batch, _: self.loss(batch)}, {})
    module.register_buffer("signed", torch.tensor([-7 - group.current.rank], dtype=torch.int16))
    make().fit(module, loader())
    return module.state_dict()


def on_host(program, make):
    with redirect_stderr(io.StringIO()):
        return tree_map_only(torch.Tensor, lambda x: x.detach().cpu(), program(make))


@pytest.fixture(scope="module")
def on_ranks():
    return on("ddp2", lambda make: {name: on_host(program, make) for name, program in PROGRAMS.items()}, GPUS)


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_gives_one_gpus_result(name, on_ranks):
    [wanted] = on("dp1", lambda make: on_host(PROGRAMS[name], make), GPUS[:1])
    [in_one_process] = on("dp2", lambda make: on_host(PROGRAMS[name], make), GPUS)
    for found in (in_one_process, *(rank[name] for rank in on_ranks)):
        torch.testing.assert_close(found, wanted, rtol=0, atol=1e-9)


@pytest.mark.gpu(count=2, simulated=True)
def test_dp_sends_a_weight_once_a_batch_however_often_it_is_used():
    sent = []

    def step(self, batch):
        before = simulated_gpu.counts()
        x = batch[0]
        for _ in range(10):
            x = self.layer(x).tanh()
        sent.append((simulated_gpu.counts() - before)["peer_bytes"])
        return x.sum()

    layer = nn.Linear(64, 64, bias=False)
    on("dp2", lambda make: trained(make, step, wide(4, 64), layer=layer), GPUS)
    assert sent == [layer.weight.nbytes] * 2


def test_a_draw_on_one_ranks_gpu_ends_the_run_with_the_line(tmp_path):
    def step(self, batch):
        if self.global_rank == 0:
            torch.rand(2, device=self.device)
        return F.dropout(batch[0]).sum()

    start_ranks(2, lambda make: validated(make, step), tmp_path, devices=GPUS).refuses("random numbers", "rank 1 is at")


@pytest.mark.gpu(count=2, simulated=True)
@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_unlike_gpus_train_unless_a_step_draws_on_them(dropout, tmp_path):
    def run(make):
        return trained(make, lambda self, batch: F.dropout(self(batch[0]), dropout).sum())

    job = start_ranks(2, run, tmp_path, devices=GPUS, SIM_SMS="132,114")
    job.refuses("132 SMs", "114 SMs", "strategy=dp") if dropout else job.succeeds()


def test_a_deterministic_run_opens_no_communicator_for_each_pair_of_ranks(tmp_path):
    job = start_ranks(
        2, lambda make: trained(make, Base.loss, options={"deterministic": True}) and 0, tmp_path, devices=GPUS
    )
    assert "communicator" not in job.succeeds().output


# Activations in host memory


@pytest.fixture
def moved(monkeypatch):
    """The GPU is always full. Has the size of each storage that goes to the host."""
    sizes = []
    stock = offload._Memory.to
    monkeypatch.setattr(offload, "SHARE", 0)
    monkeypatch.setattr(
        offload._Memory, "to", lambda self, to: (to == CPU and sizes.append(self.storage.nbytes())) or stock(self, to)
    )
    return sizes


class Strided(torch.autograd.Function):
    """Its backward pass reads the saved tensor by its strides, as a kernel does."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward((x * 2)[:, ::2].t())
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        [saved] = ctx.saved_tensors
        return gradient * saved.stride(0) * saved.sum().cos()


def deep(self, batch):
    hidden = self.net[0](batch[0]).tanh()
    logits = self.net[2](Strided.apply(hidden.sin()).cos())
    hidden.data.mul_(0.5)
    return F.cross_entropy(logits, batch[2])


@pytest.mark.parametrize(("shards", "moves"), [("auto", True), (4, False)])
@pytest.mark.parametrize("count", [1, 2])
def test_activations_go_to_the_host_only_with_auto_and_the_gradients_stay(shards, moves, count, moved):
    wanted = on("dp1", lambda make: trained(make, deep), GPUS[:1])
    assert not moved
    found = on(f"dp{count}", lambda make: trained(make, deep, options={"shards": shards}), GPUS[:count])
    torch.testing.assert_close(found, wanted, rtol=0, atol=1e-12)
    assert bool(moved) == moves


@pytest.mark.parametrize("shards", ["auto", 4])
def test_a_saved_tensor_that_is_overwritten_is_an_error_as_on_one_gpu(shards, moved):
    def step(self, batch):
        return self(batch[0]).exp().mul_(2).sin().cos().sum()

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        on("dp2", lambda make: trained(make, step, options={"shards": shards}), GPUS)
