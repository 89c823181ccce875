"""Sliced weights on three real ranks, with plain modules, against one device with the whole batch."""

import copy
from contextlib import ExitStack
from functools import partial

import pytest
import torch
import torch.distributed._functional_collectives as functional_collectives
from harness import CPU, assert_same, on
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from lockstep import UsageError
from lockstep.distributed import group
from lockstep.distributed.fsdp import dtensor_patches, wrapping
from lockstep.distributed.fsdp.gradients import AveragedWeights
from lockstep.distributed.fsdp.model import ShardedModel
from lockstep.sharding import splitting, steps
from lockstep.sharding.mesh import Mesh


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 7)
        self.second = nn.Linear(7, 4)
        self.gain = nn.Parameter(torch.tensor(0.5))
        self.spare = nn.Parameter(torch.ones(2))

    def forward(self, x, recompute=False):
        def inner(x):
            return self.second(self.first(x).tanh()) * self.gain * getattr(self, "frozen", 1)

        return (x + (checkpoint(inner, x, use_reentrant=False) if recompute else inner(x))).view(x.shape)


class Net(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = nn.ModuleList(Layer() for _ in range(4))
        self.layers[1].first.requires_grad_(False)
        self.rnn = nn.GRU(4, 4, batch_first=True)
        self.start = nn.Linear(4, 4)
        self.end = nn.Linear(4, 4)
        self.end.weight = self.start.weight
        self.double()
        self.narrow = nn.Parameter(torch.ones(4))
        self.narrow.requires_grad = False
        self.layers[2].frozen = nn.Parameter(torch.tensor([0.5, 1, 1.5, 2], dtype=torch.bfloat16), False)

    def forward(self, x, path=(0, 1, 2, 3), style=""):
        x = self.rnn(self.start(x)[:, None])[0][:, 0] * self.narrow.to(next(self.layers.parameters()).dtype)
        for at in path:
            if style == "recompute blocks":
                x = checkpoint(self.layers[at], x, use_reentrant=bool(at % 2))
            else:
                x = self.layers[at](x, style == "recompute inside")
                x = x.relu_() if style == "in place" else x
        return self.end(x).square().sum()


ALL = (0, 1, 2, 3)
# The rows of a batch, the shards, and the path through the layers.
CASES = {
    "alike": (7, 3, ALL),
    "several shards on a rank, and one without rows": (4, 5, ALL),
    "a layer twice and one never": (7, 3, (2, 0, 0, 1)),
    **dict.fromkeys(("recompute blocks", "recompute inside", "in place"), (7, 3, ALL)),
}


def rows(step, count=4):
    return torch.randn(count, 4, generator=torch.Generator().manual_seed(step), dtype=torch.float64)


def optimizer_for(net):
    return torch.optim.AdamW([each for each in net.parameters() if each.requires_grad], 0.05, weight_decay=0.5)


def one_device(case):
    net = Net()
    optimizer = optimizer_for(net)
    for step in range(3):
        optimizer.zero_grad()
        net(rows(step, CASES[case][0]), CASES[case][2], case).backward()
        nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.step()
    return net.state_dict(), net(rows(0)).detach()


def sliced(ranks):
    net = Net(seed=ranks.rank)
    torch.manual_seed(0)
    return net, ShardedModel(net, wrapping.choose(net, ["Layer"]), ranks, CPU)


def trained(case, ranks):
    (net, model) = sliced(ranks)
    (count, shards, path) = CASES[case]
    optimizer = optimizer_for(net)
    mesh = Mesh(shards, [CPU], ranks)
    mesh.batch.model.weights = AveragedWeights(model, mesh)
    for step in range(3):
        optimizer.zero_grad()
        with steps.stepping(mesh):
            model.backward(model.run(partial(net, splitting.split(mesh, rows(step, count)), path, case)).backward)
        nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.step()
    with torch.inference_mode():  # as Lightning evaluates on GPUs
        in_step = model.run(lambda: net(rows(0)))
    outside = net(rows(0)) if ranks.rank == 1 else in_step
    held = sum(parameter.to_local().numel() for parameter in net.parameters())
    model.close(gather=True)
    return copy.deepcopy(net).state_dict(), in_step.clone(), outside.clone(), held


def penalty(net):
    x = rows(0).requires_grad_()
    torch.autograd.grad(net(x), x, create_graph=True)[0].sum().backward()


MISUSES = {
    "uses layers.0.gain outside": lambda net: sum(each.square().sum() for each in net.parameters()),
    "uses layers.2.first.weight outside": lambda net: net.layers[2].first(rows(0)),
    "uses layers.0.spare outside": lambda net: net.layers[0].spare.requires_grad_(False),
    "changes the parameter start.bias": lambda net: net.start.bias.data.add_(1),
    "changes the parameter end.bias": lambda net: net.end.bias.detach().mul_(1),
    "changes the parameter narrow": lambda net: setattr(net.narrow, "data", torch.zeros(4)),
    "changes the parameter start.weight": lambda net: net.start.weight.requires_grad_(False),
    "create_graph=True through the block of layers.3": penalty,
}
BETWEEN_STEPS = {
    "assigned to start.bias.data": lambda net: setattr(net.start.bias, "data", net.start.bias.data * 2),
    "gradient hook of end.bias": lambda net: net.end.bias.register_hook(abs),
}


def refusal(name, ranks):
    net, model = sliced(ranks)
    try:
        BETWEEN_STEPS.get(name, id)(net)
        model.run(partial(MISUSES.get(name, id), net))
        model.refuse_changes()
    except UsageError as error:
        return str(error)
    finally:
        model.close(gather=True)
    return ""


def dtensor_attributes():
    handlers = DTensor._op_dispatcher._custom_op_handlers
    return dict(vars(DTensor)), dict(handlers), dict(vars(functional_collectives))


def test_the_patches_of_dtensor_are_undone():
    before = dtensor_attributes()
    with ExitStack() as undo:
        dtensor_patches.install(group.Group(), undo)
        assert all(now != earlier for now, earlier in zip(dtensor_attributes(), before, strict=True))
    assert dtensor_attributes() == before


@pytest.fixture(scope="module")
def results():
    def run(_make_trainer):
        found = {case: trained(case, group.current) for case in CASES}
        return found | {name: refusal(name, group.current) for name in MISUSES | BETWEEN_STEPS}

    return on("ddp3", run)


@pytest.mark.parametrize("case", CASES)
def test_every_rank_ends_with_the_ordinary_model_that_one_device_trains(results, case):
    weights, loss = one_device(case)
    for rank in results:
        assert_same(rank[case][:3], (weights, loss, loss), 1e-10)


def test_each_value_is_held_once_but_for_scalars(results):
    whole = sum(parameter.numel() for parameter in Net().parameters())
    assert sum(rank["alike"][3] for rank in results) == whole + 2 * 4


@pytest.mark.parametrize("words", MISUSES | BETWEEN_STEPS)
def test_what_would_go_wrong_with_slices_is_refused_by_name(results, words):
    assert words in results[0][words]


def big(width=512):
    return nn.Linear(width, width, device="meta")


def test_the_default_blocks_are_the_repeated_layers():
    layers = [nn.Sequential(big(), nn.GELU(), big()) for _ in range(6)]
    head = big()
    model = nn.Sequential(nn.Linear(3, 512), nn.Sequential(*layers), head)
    model.other = big()
    model.other.weight = head.weight
    assert wrapping.choose(model, None) == layers


def test_blocks_are_named_by_class_or_by_name_and_a_wrong_name_is_refused():
    net = Net()
    assert wrapping.choose(net, [Layer]) == wrapping.choose(net, ["Layer"]) == list(net.layers)
    assert wrapping.choose(net, None) == wrapping.choose(net, []) == []
    with pytest.raises(UsageError, match=r"name Block, but .* GRU, Layer, Linear"):
        wrapping.choose(net, ["Block"])
