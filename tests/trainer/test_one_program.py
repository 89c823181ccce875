"""A program that asks about ranks, or whose ranks start or end up different, gives one device's result or stops."""

import os
import random
import re

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
import torch.distributed.nn
from harness import on, stock_trainer
from programs import Base, assert_alike, loader, model, trained
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, DistributedSampler, Subset

import lockstep
from lockstep.distributed import group

RIGHT, REFUSED = {}, {}


def right(program):
    RIGHT[program.__name__] = program
    return program


def refused(*words):
    def mark(program):
        REFUSED[program.__name__] = program, words
        return program

    return mark


def rank():
    """The true one. It stands for the entropy that each process gets, and is 0 on one device."""
    return group.current.rank


def with_hooks(make, callbacks=(), step=Base.loss, **hooks):
    module = model({"training_step": lambda self, batch: step(self, batch)} | hooks, {})
    trainer = make(callbacks=list(callbacks), max_epochs=3)
    trainer.fit(module, None if "train_dataloader" in hooks else loader())
    return module.state_dict()


# What the code sees


def through_every_collective(x):
    """What each makes of `x`. On one device, that is `x`."""
    if not dist.is_initialized():
        return [float(x.sum())] * 7
    size = dist.get_world_size()
    summed, sent, in_group = x.clone(), x.clone(), x.clone()
    gathered, joined, objects = [torch.empty_like(x)] * size, x.new_empty(size * len(x), *x.shape[1:]), [None] * size
    dist.all_reduce(summed, async_op=True).wait()
    dist.all_gather(gathered, x)
    dist.all_gather_into_tensor(joined, x)
    dist.broadcast(sent, 0)
    dist.all_reduce(in_group, group=dist.new_group(backend="gloo"))
    dist.all_gather_object(objects, float(x.sum()))
    dist.broadcast_object_list(listed := [float(x.sum())])
    dist.barrier()
    return [float(each.sum()) for each in (summed, torch.cat(gathered), joined, sent, in_group)] + objects + listed


@right
def every_hook_finds_one_rank(make):
    found = []

    def ask(self, x):
        trainer = self.trainer
        found.append((trainer.world_size, int(os.environ.get("WORLD_SIZE", 1)), through_every_collective(x)))
        found.append((self.all_gather(x).shape, float(trainer.strategy.reduce(x.sum(), reduce_op="sum"))))

    def hook(name):
        return lambda self, *args: ask(self, torch.ones(3)) or getattr(Base, name)(self, *args)

    names = "setup configure_optimizers on_fit_start on_train_epoch_start on_after_backward on_fit_end".split()
    with_hooks(
        make,
        step=lambda self, batch: ask(self, batch[0]) or self.loss(batch),
        train_dataloader=lambda self: ask(self, torch.ones(2)) or loader(),
        on_train_batch_end=lambda self, outputs, batch, _: ask(self, batch[0] * 2),
        prepare_data=lambda self: None,
        teardown=lambda self, stage: ask(self, torch.ones(1)),
        **{name: hook(name) for name in names if name != "setup"},
        setup=lambda self, stage: ask(self, torch.ones(1)),
    )
    return found


@right
def a_rate_scaled_before_the_run(make):
    return 0.1 * make().world_size


@right
def features_gathered_with_their_gradient(make):
    def step(self, batch):
        logits = self(batch[0])
        if dist.is_initialized():
            logits = torch.cat(torch.distributed.nn.all_gather(logits))[dist.get_rank() * len(logits) :]
        return F.cross_entropy(logits, batch[2])

    return trained(make, step)


@right
def a_broadcast_carries_the_first_ranks_value(make):
    def start(self):
        self.word, self.number = self.trainer.strategy.broadcast(f"rank {rank()}"), torch.tensor(rank() + 1)
        if dist.is_initialized():
            dist.broadcast(self.number, 0)
        found.append((self.word, int(self.number)))

    found = []
    with_hooks(make, on_train_start=start)
    return found


@right
def the_first_rank_reads_the_batch_before_a_barrier(make):
    def end(self, outputs, batch, _):
        if self.trainer.is_global_zero:
            seen.append(float(batch[1].sum()))
        if dist.is_initialized():
            dist.barrier()

    seen = []
    with_hooks(make, on_train_batch_end=end)
    return group.current.broadcast("what it saw", seen)


@right
def one_of_lightnings_callbacks_reads_the_batch_on_the_first_rank(make):
    seen = []
    monitor = pl.callbacks.ThroughputMonitor(lambda batch: seen.append(int(batch[3].sum())) or len(batch[3]))
    with_hooks(make, [monitor])
    return group.current.broadcast("what it saw", seen)


@right
def data_split_by_rank_in_a_loader_hook(make):
    def rows(self):
        return DataLoader(Subset(loader().dataset, range(self.global_rank, 29, self.trainer.world_size)), 12)

    return with_hooks(make, train_dataloader=rows)


@right
def data_split_by_the_environment_in_setup(make):
    def setup(self, stage):
        own = range(int(os.environ.get("RANK", 0)), 25, int(os.environ.get("WORLD_SIZE", 1)))
        self.rows = Subset(loader().dataset, own)  # on rank 1 that is a batch less

    def optimizers(self):
        optimizer = Base.configure_optimizers(self)
        steps = 3 * len(self.train_dataloader())
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    rows = lambda self: DataLoader(self.rows, 12)  # noqa: E731
    return with_hooks(make, setup=setup, train_dataloader=rows, configure_optimizers=optimizers)


@right
def a_distributed_sampler_made_in_setup(make):
    def setup(self, stage):
        self.sampler = DistributedSampler(loader().dataset, self.trainer.world_size, self.global_rank, seed=3)

    return with_hooks(make, setup=setup, train_dataloader=lambda self: loader(sampler=self.sampler))


# State after hooks


def on_first_rank(hook, step, change):
    def call(trainer, module, *_):
        if trainer.is_global_zero and trainer.global_step == step:
            change(module)

    callback = pl.callbacks.LambdaCallback(**{hook: call})

    def loss(self, batch):
        return self.loss(batch) * self.scale.sum() + self.rng.random() * self.errors(batch).mean() / 9

    attributes = lambda: {"scale": torch.ones(1), "rng": np.random.default_rng(rank())}  # noqa: E731
    return lambda make: trained(make, loss, options={"callbacks": [callback], "max_epochs": 3}, **attributes())


def forget_momentum(module):
    for state in module.trainer.optimizers[0].state.values():
        state["momentum_buffer"].zero_()


# Steps 5 to 7 are not among those that compare all weights anyway.
RIGHT |= {
    "a write through .data": on_first_rank("on_train_batch_end", 5, lambda module: module.net[0].weight.data.neg_()),
    "new data": on_first_rank("on_train_batch_start", 5, lambda m: setattr(m.net[0].bias, "data", m.net[0].bias * 2)),
    "an attribute": on_first_rank("on_train_epoch_end", 6, lambda module: setattr(module, "scale", torch.ones(2) / 3)),
    "a draw": on_first_rank("on_train_batch_end", 5, lambda module: module.rng.random()),
    "a frozen layer": on_first_rank("on_train_batch_start", 6, lambda module: module.net[2].requires_grad_(False)),
    "a rate": on_first_rank("on_train_epoch_start", 6, lambda m: m.trainer.optimizers[0].param_groups[0].update(lr=1)),
    "the momentum": on_first_rank("on_train_epoch_start", 6, forget_momentum),
    "weights at the end": on_first_rank("on_train_end", 9, lambda module: nn.init.ones_(module.net[0].weight)),
}


@right
def a_new_attribute_whose_old_tensor_is_still_in_use(make):
    def end(self, *_):
        if self.trainer.is_global_zero and self.global_step == 5:
            self.scale = self.scale * 2

    def step(self, batch):
        return self.loss(batch) * self.scale / self.first[0]

    scale = torch.ones((), dtype=torch.float64)
    return trained(make, step, hooks={"on_train_batch_end": end}, scale=scale, first=(scale,))


@right
def scripted_layers(make):
    def start(self):
        if self.trainer.is_global_zero:
            self.scripted.bias.data.fill_(1)

    def step(self, batch):
        return self.loss(batch) + self.scripted(batch[0]).square().mean()

    torch.manual_seed(0)
    return trained(make, step, hooks={"on_train_start": start}, scripted=torch.jit.script(nn.Linear(4, 1)))


@right
def gradients_changed_on_the_first_rank(make):
    def double(self, optimizer):
        if self.trainer.is_global_zero:
            self.net[0].weight.grad.mul_(2)

    return with_hooks(make, on_before_optimizer_step=double)


@right
def an_order_drawn_without_a_seed(make):
    order = torch.randperm(4, generator=torch.Generator().manual_seed(rank()))
    return trained(make, lambda self, batch: self.loss([batch[0][:, self.order], *batch[1:]]), order=order)


@right
def a_generator_that_the_step_finds_outside_the_module(make):
    rng = np.random.default_rng(rank())
    return trained(make, lambda self, batch: self.loss(batch) * rng.random())


@right
def attention_with_uninitialised_memory(make):
    def step(self, batch):
        unread = torch.full((len(batch[0]), 1, 1), float(rank()), dtype=torch.float64)
        x = self(batch[0])[:, None]
        return torch.baddbmm(unread, x, x.mT, beta=0).mean()

    return trained(make, step)


# What cannot be taken from the first rank


def unseeded(loss):
    def program(make):
        return trained(make, lambda self, batch: loss(self, batch, np.random.default_rng(rank())))

    return program, ("differs between the ranks", "without a seed")


REFUSED |= {
    "noise": unseeded(lambda self, batch, rng: self(batch[0] + 1e-4 * torch.from_numpy(rng.random(4))).sum()),
    "an input": unseeded(lambda self, batch, rng: self(torch.from_numpy(rng.random((len(batch[0]), 4)))).sum()),
    "partners": unseeded(lambda self, batch, rng: self(batch[0] + batch[0][rng.permutation(len(batch[0]))]).sum()),
    "a factor of the loss": unseeded(lambda self, batch, rng: self.loss(batch) * rng.random()),
}


@refused("differs between the ranks")
def a_network_outside_the_module(make):
    teacher = nn.Linear(4, 3).double()
    nn.init.constant_(teacher.weight, rank())
    return trained(make, lambda self, batch: F.mse_loss(self(batch[0]), teacher(batch[0])))


@refused("differs between the ranks")
def noise_that_begins_later(make):
    def late(self, batch):
        return self.loss(batch) * (random.Random(rank()).random() if self.current_epoch > 1 else 1)

    return trained(make, late, options={"max_epochs": 3})


@pytest.fixture(scope="module")
def on_ranks():
    def error_of(program, make):
        with pytest.raises(lockstep.UsageError) as caught:
            program(make)
        return str(caught.value)

    def run(make):
        os.environ.update(RANK=str(rank()), WORLD_SIZE="2")  # as torchrun does
        results = {name: program(make) for name, program in RIGHT.items()}
        results["afterwards"] = dist.get_world_size(), os.environ["RANK"]
        return results | {name: error_of(program, make) for name, (program, _) in REFUSED.items()}

    return on("ddp2", run)


@pytest.mark.parametrize("name", RIGHT)
def test_every_rank_has_one_devices_result(name, on_ranks):
    wanted = RIGHT[name](stock_trainer)
    for results in on_ranks:
        assert_alike(results[name], wanted)


@pytest.mark.parametrize("name", REFUSED)
def test_a_tensor_that_differs_in_a_step_ends_the_run_with_its_line(name, on_ranks):
    message = on_ranks[0][name]
    assert re.search(r"(test_one_program.py|programs.py|<dynamic-code>):\d+", message), message
    assert all(word in message for word in REFUSED[name][1]), message


def test_torch_distributed_is_itself_again_after_a_run(on_ranks):
    assert [results["afterwards"] for results in on_ranks] == [(2, "0"), (2, "1")]


def test_the_rank_is_true_where_files_are_written_and_0_where_data_is_split():
    def run(make):
        found = {}

        def note(place, self):
            found[place] = self.global_rank, dist.get_rank(), self.trainer.is_global_zero

        with_hooks(
            make,
            step=lambda self, batch: note("step", self) or self.loss(batch),
            train_dataloader=lambda self: note("loader", self) or loader(),
            on_train_end=lambda self: note("hook", self) or found.update(size=self.trainer.strategy.world_size),
        )
        return found

    assert on("ddp2", run)[1] == {"hook": (1, 1, False), "step": (1, 0, False), "loader": (0, 0, False), "size": 2}


def test_models_of_different_shapes_are_refused_by_name():
    def run(make):
        with pytest.raises(lockstep.UsageError) as caught:
            trained(make, Base.loss, head=nn.Linear(2, 3 + rank()))
        return str(caught.value)

    assert "head.bias is of shape [3] on rank 0, and of shape [4] on rank 1" in on("ddp2", run)[0]
