"""A backward pass for some tensors runs only what leads to them, so the rest of the graph can be used afterwards."""

import random

import pytest
import torch
from harness import assert_same, on, stock_trainer
from programs import loader, model
from torch import nn
from torch.nn import functional as F

import lockstep


def passes(make, seeds):
    """For each seed: the gradients of a first pass for a random subset, and then of a pass through all layers below."""
    found = []

    def step(self, batch, batch_idx):
        for seed in seeds:
            pick = random.Random(seed)
            hidden = [batch[0].clone().requires_grad_()]
            for layer in self.layers:
                run = pick.choice([lambda f: f, lockstep.per_shard])
                hidden.append(run(lambda x, layer=layer: layer(x).tanh())(hidden[-1]))
            cut = pick.randrange(1, len(self.layers))
            above = [*self.layers[cut:].parameters(), *hidden[cut:], *self.unused.parameters()]
            subset = pick.sample(above, pick.randint(1, 4))
            loss = F.cross_entropy(hidden[-1], batch[2])
            self.zero_grad()
            if seed % 2:
                first = torch.autograd.grad(loss, subset, allow_unused=True)
            else:
                loss.backward(inputs=subset)
                first = [each.grad for each in subset]
            first = [None if each is None else lockstep.gather_rows(each).clone() for each in first]
            reached = [each.grad is not None for each in self.parameters()]
            self.zero_grad()
            hidden[cut - 1].square().sum().backward()  # which fails if the first pass has freed these layers
            found.append([first, reached, [each.grad for each in self.parameters()], hidden[0].grad.sum()])

    torch.manual_seed(0)
    layers = {"layers": nn.Sequential(*[nn.Linear(4, 4) for _ in range(4)]), "unused": nn.Linear(1, 1)}
    make(max_epochs=1).fit(model({"training_step": step}, layers | {"automatic_optimization": False}), loader(7))
    return found


@pytest.mark.parametrize("layout", ["dp2", "ddp2"])
def test_gradients_for_random_subsets_are_one_devices(layout):
    wanted = passes(stock_trainer, range(40))
    for found in on(layout, lambda make: passes(make, range(40))):
        assert_same(found, wanted)
