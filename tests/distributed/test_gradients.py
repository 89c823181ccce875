"""The reducer on three real ranks, driven as the engine drives it, against one device with the whole batch."""

import copy
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial, reduce
from operator import or_

import pytest
import torch
from harness import CPU, assert_same, on
from oracle import Net as Regressor
from oracle import fit, plain_loop
from torch import nn
from torch.utils.checkpoint import checkpoint

from lockstep.distributed import gradients, group


@dataclass
class Batch:
    shards: tuple = ((3,), (2, 2), (1,))  # the rows of each rank's shards
    last: bool = True
    factor: float = 1.0
    extra: tuple = ()  # the ranks whose rows go through a layer that is otherwise unused
    dense: tuple = ()  # the ranks that read the sparse embedding's whole weight
    finite: bool = True
    redone: bool = False  # rank 1 fails in the middle of its backward pass, and all try again
    event: str = ""  # something awkward that happens in the step


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))
        self.extra, self.frozen = nn.Linear(8, 8), nn.Linear(8, 8).requires_grad_(False)
        self.words = nn.Embedding(11, 8, sparse=True)
        self.first = nn.Linear(8, 8)  # used first and registered last, so the default order is the worst

    def forward(self, rows, rank, batch):
        x = self.frozen(self.first(rows)) + self.words((rows[:, 0].abs() * 5).long() % 11)
        if rank in batch.dense:
            x = x + self.words.weight.mean()
        for layer in self.layers:
            x = layer(x).tanh()
        if batch.event == "two accumulations" and rank == 1:
            x = checkpoint(self.layers[2], checkpoint(self.layers[3], x, use_reentrant=True), use_reentrant=True)
            x = checkpoint(self.layers[3], x, use_reentrant=True)
        return (self.extra(x) if rank in batch.extra else x).square().sum()


WARM = [Batch(), Batch()]
CASES = {
    "uneven shards": [*WARM, Batch()],
    "ranks with no rows": [*WARM, Batch(((2,), (), ())), Batch(((), (), (3,)))],
    "a layer that some ranks use in some steps": [*WARM, Batch(extra=(2,)), Batch(extra=(0,)), Batch(), Batch()],
    "accumulation": [*WARM, Batch(last=False, extra=(1,)), Batch(((1,), (), (2,)), last=False), Batch()],
    "a late factor": [*WARM, Batch(factor=0.3), Batch(factor=2.5)],
    "late factors with accumulation": [
        *WARM,
        *(Batch(last=False), Batch(factor=0.3)),
        *(Batch(last=False, factor=1.7), Batch(factor=0.4)),
        *(Batch(last=False, factor=1.7), Batch()),
    ],
    "a batch that is not finite": [*WARM, Batch(finite=False), Batch(last=False), Batch(finite=False), Batch()],
    "a batch that is redone": [*WARM, Batch(last=False), Batch(redone=True), Batch()],
    "sparse on one rank and dense on another": [*WARM, Batch(dense=(1,)), Batch(dense=(0, 1, 2)), Batch()],
    **{
        event: [*WARM, Batch(event=event), Batch()]
        for event in ("two accumulations", "a change in place", "a collective in the step", "no loss in a last shard")
    },
}


def network():
    torch.manual_seed(0)
    return Net().double()


def shards_of(number, batch, rank):
    generator = torch.Generator().manual_seed(10 * number + rank)
    shards = [torch.randn(rows, 8, generator=generator, dtype=torch.float64) for rows in batch.shards[rank]]
    if not batch.finite and rank == 2:
        shards[0][0, 1] = torch.nan
    return shards[:1] if batch.event == "no loss in a last shard" else shards


def backward(net, rows, rank, batch):
    net(rows, rank, batch).backward()
    if batch.event == "a change in place" and rank == 0:
        net.layers[3].weight.grad.mul_(0.5)


def total(first, second):
    if first is None or second is None:
        return second if first is None else first
    return first + second if first.is_sparse == second.is_sparse else first.to_dense() + second.to_dense()


def one_device(batches):
    net, steps, sums = network(), [], {}
    for number, batch in enumerate(batches):
        for rank in range(3 if batch.finite else 0):
            for rows in shards_of(number, batch, rank):
                net.zero_grad()
                backward(net, rows, rank, batch)
                for at, parameter in enumerate(net.parameters()):
                    sums[at] = total(sums.get(at), None if parameter.grad is None else parameter.grad * batch.factor)
        if batch.last:
            steps.append([sums.get(at) for at in range(len(list(net.parameters())))])
            sums = {}
    return steps


def run_shards(net, reducer, number, batch, ranks, fails=False):
    parameters, parts = list(net.parameters()), []
    reducer.start(parameters, overlap=batch.last)
    if batch.event == "a collective in the step":
        reducer.group.share([torch.ones(3)])
    for rank in ranks:
        for at, rows in enumerate(shards_of(number, batch, rank), 1):
            hook = net.layers[1].weight.register_hook(lambda _: 1 / 0 if fails else None)
            try:
                with reducer.last_backward() if at == len(batch.shards[rank]) else nullcontext():
                    backward(net, rows, rank, batch)
            except ZeroDivisionError:
                assert fails
            hook.remove()
            if reducer.ordered:
                parts.append(gradients.take(parameters))
    return parts or [gradients.take(parameters)]


def reduced(batches, ranks, ordered):
    """Each optimizer step's gradients, and how many collectives started during each batch's shards."""
    net, reducer = network(), gradients.Reducer(ranks, CPU, ordered)
    parameters, own = list(net.parameters()), [ranks.rank] if ranks.size > 1 else range(3)
    steps, early, sums = [], [], [None] * len(parameters)
    for number, batch in enumerate(batches):
        if batch.redone:
            run_shards(net, reducer, number, batch, own, fails=ranks.rank == 1)
            ranks.exchange("the failure")
            reducer.abandon()
        before = ranks.traffic["collectives"]
        hook = net.first.weight.register_hook(lambda _: early.append(ranks.traffic["collectives"] - before))  # noqa: B023
        parts = run_shards(net, reducer, number, batch, own)
        hook.remove()
        used = reduce(or_, ranks.exchange("the reports", gradients.used(parts)))
        ranks.share([torch.ones(5)])  # as the engine does with buffers
        parts, used = (parts, used) if batch.finite else ([], 0)
        sums = list(map(total, sums, reducer.reduce(parameters, parts, used, batch.factor, batch.last)))
        if batch.last:
            steps.append(sums)  # not copied, so a reducer that used their memory again would be caught
            sums = [None] * len(parameters)
    return steps, early


def plain(steps):
    return [[None if grad is None else (grad.is_sparse, grad.to_dense()) for grad in step] for step in steps]


class Watched(Regressor):
    """Notes how many collectives start during a step's backward pass."""

    def __init__(self, started):
        super().__init__()
        self.note = started.append

    def loss(self, x, y):
        def count():
            return group.current.traffic["collectives"]

        x, before = x.detach().requires_grad_(), count()
        x.register_hook(lambda _: self.note(count() - before))
        return super().loss(x, y)


@pytest.fixture(scope="module")
def results():
    def run(make_trainer):
        gradients.BUCKET_BYTES["cpu"] = 1000  # a layer each
        found = {}
        for name, batches in CASES.items():
            for ordered in (False, True):
                steps, early = reduced(copy.deepcopy(batches), group.current, ordered)
                found[name, ordered] = plain(steps), early
        gradients.BUCKET_BYTES["cpu"], started = 1, []
        found["trainer"] = fit("64-true", 2, partial(Watched, started))(make_trainer), started
        return found

    return on("ddp3", run)


@pytest.mark.parametrize("ordered", [False, True], ids=["buckets", "ordered"])
@pytest.mark.parametrize("case", CASES)
def test_every_rank_gets_the_gradient_of_one_device(results, case, ordered):
    first, *others = (rank[case, ordered][0] for rank in results)
    assert_same(first, plain(one_device(CASES[case])), 1e-12)
    assert_same(others, [first, first], 0)


@pytest.mark.parametrize("case", CASES)
def test_ordered_sums_equal_those_of_one_process_bit_for_bit(results, case):
    assert_same(results[0][case, True][0], plain(reduced(CASES[case], group.Group(), ordered=True)[0]), 0)


def test_sums_start_during_the_backward_pass_in_the_order_that_it_showed(results):
    assert results[0]["uneven shards", False][1] == [0, 0, 4]
    assert results[0]["accumulation", False][1][-1] == 4


def test_a_trainer_overlaps_the_sums_and_matches_a_plain_loop(results):
    weights, started = results[0]["trainer"]
    assert_same(weights, plain_loop("64-true", 2), 1e-12)
    assert started[-1] >= 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
@pytest.mark.parametrize("value", [1.0, torch.nan, torch.inf, -torch.inf])
def test_the_checksum_is_finite_if_the_gradients_are(dtype, value):
    parameters = [torch.zeros(3, dtype=dtype), torch.zeros(2), torch.zeros(4)]
    parameters[0].grad, parameters[1].grad = torch.tensor([1, value, 2], dtype=dtype), torch.ones(2).to_sparse()
    assert gradients.checksum(parameters).isfinite() == (value == 1)
