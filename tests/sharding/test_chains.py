"""Random chains of functions, views and writes, against plain torch."""

import random

import pytest
import torch
from engine import one_batch
from harness import CPU, on
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from lockstep.distributed import group
from lockstep.sharding import splitting
from lockstep.sharding.communication import collectives
from lockstep.sharding.mesh import Mesh


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2 + gradient.mean()


def dim(x, pick):
    return pick.randrange(x.ndim)


def hooked(x):
    y = x * 1
    if y.requires_grad:
        y.register_hook(lambda gradient: gradient + gradient.sum() / 9)
    return y


def stretch(x, pick):
    at = dim(x, pick)
    start = pick.randrange(x.shape[at])
    return x[(slice(None),) * at + (slice(start, pick.randint(start + 1, x.shape[at]), pick.choice([1, 1, 2])),)]


def select(x, pick):
    if x.ndim <= 1:
        return x
    at = dim(x, pick)
    return x.select(at, pick.randrange(x.shape[at]))


def assign(x, pick):
    x[..., pick.randrange(x.shape[-1])] = 0.5


def assign_by_mask(x, pick):
    x[x > 0.3] = -1


def checkpointed(x, pick):
    """Its input may be replicated by a later step, and so before it is run again. Some read a row themselves."""
    function = pick.choice([lambda y: y * y.sin(), lambda y: (y * y).flatten().sin() * y[0].sum(), torch.tanh])
    return checkpoint(function, x, use_reentrant=pick.random() < 0.3 and x.requires_grad)


STEPS = [
    checkpointed,
    checkpointed,
    lambda x, pick: x.tanh(),
    lambda x, pick: x + x.mean(dim(x, pick), True),
    lambda x, pick: x * torch.rand(x.shape[dim(x, pick) :], dtype=x.dtype),
    lambda x, pick: x.softmax(dim(x, pick)),
    lambda x, pick: x.cumsum(dim(x, pick)),
    lambda x, pick: x.flip(dim(x, pick)),
    lambda x, pick: F.dropout(x, 0.3),
    lambda x, pick: x + torch.randn_like(x),
    lambda x, pick: torch.cat([x, x.sin()], dim(x, pick)),
    lambda x, pick: x[x > 0.1] if (x > 0.1).any() else x,
    lambda x, pick: Twice.apply(x),
    lambda x, pick: hooked(x),
    lambda x, pick: x.clone(),
    # Views, or copies where torch makes those
    lambda x, pick: x.transpose(dim(x, pick), dim(x, pick)),
    lambda x, pick: x.transpose(dim(x, pick), dim(x, pick)),
    lambda x, pick: x.unsqueeze(dim(x, pick)) if x.ndim < 4 else x.squeeze(dim(x, pick)),
    select,
    lambda x, pick: x.flatten(dim(x, pick)),
    lambda x, pick: x.reshape(-1, x.shape[-1]),
    lambda x, pick: x.contiguous(),
    lambda x, pick: x.detach(),
    stretch,
    stretch,
    # Writes
    lambda x, pick: x.add_(1),
    lambda x, pick: x.mul_(0.5),
    lambda x, pick: x.sub_(x.sum(dim(x, pick), True) / 9),
    lambda x, pick: x.index_fill_(0, torch.tensor([0]), 2.0),
    lambda x, pick: x.data.mul_(0.5),
    lambda x, pick: x.data.index_fill_(0, torch.tensor([0]), 2.0),
    lambda x, pick: (x * 1).unsqueeze_(dim(x, pick)) if x.ndim < 4 else x,
    lambda x, pick: x.transpose_(dim(x, pick), dim(x, pick)),
    lambda x, pick: (x * 1).detach_(),
    lambda x, pick: x.detach().requires_grad_(),
    assign,
    assign_by_mask,
]


def chain(seed, mesh=None):
    """Every tensor of the chain as it is at the end, and the gradients of the input and of a weight."""
    pick = random.Random(seed)
    torch.default_generator.manual_seed(seed)
    x = torch.randn(pick.randint(2, 7), 3, 2, dtype=torch.float64, requires_grad=True)
    weight = torch.randn(2, dtype=torch.float64, requires_grad=True)
    tensors = [(x if mesh is None else splitting.split(mesh, x)) * weight]
    for _ in range(8):
        result = pick.choice(STEPS)(pick.choice(tensors[-3:]), pick)
        tensors += [] if result is None else [result]
    loss = sum((each * (at + 1)).sin().sum() for at, each in enumerate(tensors))
    loss.backward()
    return [collectives.full_tensor(each).detach() for each in tensors], x.grad, weight.grad


def check(seeds, make_mesh):
    compared = 0
    for seed in seeds:
        try:
            wanted = chain(seed)
        except RuntimeError:  # it wrote to a tensor that the backward pass needs
            continue
        mesh = make_mesh(seed)
        with one_batch(mesh):
            found = chain(seed, mesh)
        torch.testing.assert_close(found, wanted, rtol=1e-9, atol=1e-9, msg=lambda text, s=seed: f"seed {s}: {text}")
        compared += 1
    return compared


@pytest.mark.parametrize("first", [0, 300])
def test_a_chain_in_one_process_equals_plain_torch(first):
    assert check(range(first, first + 300), lambda seed: Mesh(2 + seed % 3, [CPU])) > 200


def test_a_chain_on_ranks_equals_plain_torch():
    counts = on("ddp2", lambda _: check(range(600, 750), lambda seed: Mesh(2 + seed % 3, [CPU], group.current)))
    assert counts[0] == counts[1] > 100
