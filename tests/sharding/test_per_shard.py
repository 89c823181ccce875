"""`per_shard` changes where a function runs, and never its result."""

import io
from collections import UserDict
from contextlib import redirect_stderr
from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch
from harness import assert_same, on, stock_trainer
from programs import loader, predicted, trained
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, default_collate

import lockstep


def in_step(function, **options):
    def step(self, batch):
        return lockstep.per_shard(function)(self, self.net[0](batch[0]), batch[2], batch[3].tolist())

    return lambda make: trained(make, step, loader(26), **options)


def masked(self, hidden, labels, numbers):
    odd = torch.tensor(numbers) % 12 < 3
    errors = self.net[2](hidden)[odd].square()
    total = lockstep.summed(hidden.square().sum()) / lockstep.summed(len(labels))
    return lockstep.mean_over(errors.mean(), errors.numel()).sqrt() + 0.1 * total


def branching(self, hidden, labels, numbers):
    rows = [
        self.words(label)[:3] if number == 5 else self.net[2](row)
        for row, label, number in zip(hidden, labels, numbers, strict=True)
    ]
    return F.cross_entropy(torch.stack(rows), labels)


def ragged(make):
    def kept(self, logits):
        return [{"values": row[row > 0].repeat(200), "count": int((row > 0).sum()), "top": row.max()} for row in logits]

    def step(self, batch):
        found = lockstep.per_shard(kept)(self, self(batch[0]))
        return found, lockstep.per_shard(lambda items: [each["values"].sum() for each in items])(found)

    return predicted(make, step, loader(26))


def collated(function, samples=None):
    def run(make):
        data = DataLoader(samples or loader(26).dataset, 12, collate_fn=lockstep.per_shard(function))
        return predicted(make, lambda self, batch: batch, data)

    return run


def lengths(late):
    return [torch.ones(3 if late and at < 12 else 1 + at % 7) for at in range(26)]


@dataclass
class Scores:
    logits: torch.Tensor
    more: UserDict


def in_containers(make):
    def scores(self, x):
        return Scores(self(x), UserDict(double=2 * x))

    def step(self, batch):
        found = lockstep.per_shard(scores)(self, batch[0])
        return found.logits, found.more["double"]

    return predicted(make, step, loader(26))


class Named(NamedTuple):
    name: str
    logits: torch.Tensor


@dataclass(frozen=True)
class Frozen:
    named: Named


def in_immutable_containers(make):
    def step(self, batch):
        found = lockstep.per_shard(lambda x: Frozen(Named("scores", self(x))))(batch[0])
        assert found.named.name == "scores"
        return found.named.logits

    return predicted(make, step, loader(26))


COMPILED = []


def counted(graph, inputs):
    COMPILED.append(len(graph.graph.nodes))
    return graph


ON_SHARDS = {
    "a mean over rows": in_step(lambda self, hidden, labels, _: F.cross_entropy(self.net[2](hidden), labels)),
    "a dataclass and a mapping": in_containers,
    "a frozen dataclass and a named tuple that starts with text": in_immutable_containers,
    "declared means and sums": in_step(masked),
    "a weight that one sample uses": in_step(branching),
    "a checkpoint": in_step(lambda self, x, y, _: F.cross_entropy(checkpoint(self.net[2], x, use_reentrant=False), y)),
    "a compiled function": in_step(lambda self, hidden, *_: torch.compile(self.net[2], backend=counted)(hidden).mean()),
    "an item for each sample": ragged,
    "a collate function": collated(lambda samples: default_collate(samples)),
    "a collate function that keeps lists": collated(lambda samples: (samples, len(samples[0].shape)), lengths(False)),
}
WHOLE = {
    "depends on the others": in_step(lambda self, hidden, *_: hidden.std()),
    "gather_rows": in_step(lambda self, hidden, *_: lockstep.gather_rows(hidden).std()),
    "needs the value": in_step(
        lambda self, hidden, *_: (hidden - lockstep.summed(hidden.sum(0))).square().mean() / 999
    ),
    "changes an argument": in_step(lambda self, hidden, *_: hidden.relu_().mean()),
    "or a buffer": lambda make: in_step(lambda self, x, *_: self.norm(x).exp().mean(), norm=nn.BatchNorm1d(6))(make),
    "draws random numbers": in_step(lambda self, hidden, *_: hidden.mean() + 0 * torch.rand(())),
    "use_reentrant": in_step(lambda self, hidden, *_: checkpoint(self.net[2], hidden, use_reentrant=True).mean()),
    "logs a value": in_step(lambda self, hidden, *_: self.log("mean", mean := hidden.mean()) or mean),
    "collate function": collated(lambda samples: pad_sequence(samples, True), lengths(False)),
    "rows differ": collated(lambda samples: pad_sequence(samples, True), lengths(True)),
}


def with_notices(program, make):
    lockstep.messages._said.clear()
    with redirect_stderr(io.StringIO()) as said:
        return program(make), said.getvalue()


@pytest.fixture(scope="module")
def on_ranks():
    return on("ddp3", lambda make: {name: with_notices(each, make) for name, each in (ON_SHARDS | WHOLE).items()})


@pytest.mark.parametrize("name", ON_SHARDS | WHOLE)
def test_the_result_is_one_devices_and_running_whole_is_told(name, on_ranks):
    program = (ON_SHARDS | WHOLE)[name]
    wanted = program(stock_trainer)
    for found, said in (*on("dp2", lambda make: with_notices(program, make)), on_ranks[0][name]):
        torch.testing.assert_close(found, wanted, rtol=0, atol=1e-6, check_dtype=False)
        assert name in said if name in WHOLE else said == "", said
    assert_same(on_ranks[2][name][0], on_ranks[0][name][0], 0)


def test_a_compiled_function_is_compiled_inside_it():
    torch.compiler.reset()
    COMPILED.clear()
    on("dp2", ON_SHARDS["a compiled function"])
    assert COMPILED


def test_strict_stops_instead():
    with pytest.raises(lockstep.UsageError, match=r"test_per_shard.py:\d+ on one shard at a time"):
        on("dp2", lambda make: WHOLE["depends on the others"](lambda: make(strategy_options={"strict": True})))


@pytest.mark.parametrize(("rehearse", "first"), [(True, [6, 3, 3]), (False, [])])
def test_it_gets_plain_tensors_of_one_shard_and_is_rehearsed_once(rehearse, first):
    seen = []

    def note(self, hidden, *_):
        seen.append(len(hidden) if type(hidden) is torch.Tensor else None)
        return hidden.mean()

    on("dp2", lambda make: in_step(note)(lambda: make(strategy_options={"rehearse": rehearse}, max_epochs=1)))
    assert seen == [*first, 6, 6, 6, 6, 1, 1]


@pytest.mark.parametrize("reentrant", [True, False])
def test_keyed_noise_is_the_samples_own_on_shards_and_under_activation_checkpointing(reentrant):
    def noisy(x):
        return (x * lockstep.randn_like(x) + lockstep.randn_like(x)).tanh()

    def fit(first, second):
        def step(self, batch):
            hidden = second(noisy, first(noisy)(self.net[0](batch[0])))
            return F.cross_entropy(self.net[2](noisy(hidden)), batch[2])

        return lambda make: trained(make, step)

    wanted = on("dp1", fit(lambda function: function, lambda function, x: function(x)))
    run = fit(lockstep.per_shard, lambda *call: checkpoint(*call, use_reentrant=reentrant))
    assert_same(on("dp1", run) + on("dp3", run), wanted * 2)


def test_a_joined_mapping_does_not_pass_off_one_shards_attributes_as_the_batchs():
    def collate(samples):
        batch = UserDict(values=torch.stack(samples))
        batch.lengths = [len(sample) for sample in samples]
        return batch

    def run(make):
        data = DataLoader(list(torch.ones(12, 3)), 6, collate_fn=lockstep.per_shard(collate))
        return predicted(make, lambda self, batch: len(getattr(batch, "lengths", batch["values"])), data)

    assert on("ddp2", run)[0] == run(stock_trainer)
