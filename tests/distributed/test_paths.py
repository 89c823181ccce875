"""Steady steps go without an exchange for each collective, and ranks that part ways there are still found out."""

import time

import pytest
import pytorch_lightning as pl
import torch
from harness import assert_same, on, start_ranks, stock_trainer
from programs import Base, loader, trained
from torch import nn

import lockstep
from lockstep.distributed import group

STEADY = 10  # the index of a batch that is not a checked one, and does not follow one


def norms():
    return nn.Sequential(*[nn.BatchNorm1d(3) for _ in range(12)])


def normed_loss(self, batch):
    loss = self.norms(self(batch[0])).exp().mean()
    self.log("loss", loss, prog_bar=True)
    return loss


class Watcher(pl.Callback):
    def on_train_batch_start(self, *_):
        pass

    def on_train_batch_end(self, *_):
        pass


def masked_loss(self, batch):
    """The sizes of its collectives differ from batch to batch."""
    kept = self(batch[0])[batch[2] != 1]
    return lockstep.gather_rows(kept).std() + normed_loss(self, batch)


SETTINGS = {
    "plain": (normed_loss, {}, {}),
    "a callback's hooks": (normed_loss, {}, {"callbacks": [Watcher()]}),
    "the module's hook": (normed_loss, {"on_train_batch_start": lambda *_: None}, {"callbacks": [Watcher()]}),
    "accumulation": (normed_loss, {}, {"accumulate_grad_batches": 2}),
    "sizes that vary": (masked_loss, {}, {}),
}


def with_exchanges(make, name):
    step, hooks, options = SETTINGS[name]
    marks = []

    def marked(self, batch):
        marks.append(group.current.traffic["exchanges"])
        return step(self, batch)

    weights, _ = trained(make, marked, loader(15 * 12), hooks, options | {"max_epochs": 1}, norms=norms())
    return weights, torch.tensor(marks).diff().tolist()


@pytest.fixture(scope="module")
def on_ranks():
    return on("ddp2", lambda make: {name: with_exchanges(make, name) for name in SETTINGS})


@pytest.mark.parametrize("name", SETTINGS)
def test_a_steady_step_has_three_exchanges_and_a_checked_one_has_them_all(name, on_ranks):
    wanted, _ = with_exchanges(stock_trainer, name)
    for weights, exchanges in (rank[name] for rank in on_ranks):
        assert_same(weights, wanted)
        assert exchanges[7] > 24
        outgrown = 1 if name == "sizes that vary" else 0  # a message that is larger than any before is announced
        assert sum(max(count - 3, 0) for count in exchanges[8:]) <= outgrown


def one_more_sum(self, hidden):
    if self.global_rank == 1:
        hidden.sum(0).tolist()  # the first line
    return self.norms(hidden).exp().mean()  # the second line


def one_sum_less(self, hidden):
    if self.global_rank == 0:
        hidden = self.norms(hidden)  # the first line
    return hidden.exp().mean()  # the second line


def the_same_collectives_of_other_tensors(self, hidden):
    if self.global_rank == 1:
        return self.norms(hidden * 2).exp().mean()  # the first line
    return self.norms(hidden).exp().mean()  # the second line


@pytest.mark.parametrize("parted", [one_more_sum, one_sum_less, the_same_collectives_of_other_tensors])
def test_ranks_that_part_in_a_steady_step_get_both_lines_before_the_optimizer(parted, tmp_path):
    class Model(Base):
        def training_step(self, batch, batch_idx):
            if batch_idx < STEADY:
                return self.norms(self(batch[0])).exp().mean()
            print("parting", flush=True)
            return parted(self, self(batch[0]))

        def on_before_optimizer_step(self, optimizer):
            assert self.global_step < STEADY

    def run(make):
        make(strategy_options={"timeout": 600}).fit(Model(norms=norms()), loader(15 * 12))

    job = start_ranks(2, run, tmp_path).wait(120)
    first = parted.__code__.co_firstlineno + 2
    assert job.status and "The ranks took different paths" in job.output, job.output
    assert f":{first}" in job.output and f":{first + 1}" in job.output, job.output
    assert "AssertionError" not in job.output
    job.leaves_nothing()


def test_all_ranks_may_take_a_new_path_together_and_one_may_be_late():
    def step(self, batch):
        if self.global_step == STEADY:
            time.sleep(2 * (self.global_rank == 1))
            return self.norms(self(batch[0]) - self(batch[0]).max()).exp().mean()
        time.sleep(2 * (self.global_step == STEADY + 2 and self.global_rank == 1))
        return normed_loss(self, batch)

    def run(make):
        return trained(make, step, loader(15 * 12), options={"max_epochs": 1}, norms=norms())[0]

    for weights in on("ddp2", run):
        assert_same(weights, run(stock_trainer))


@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_before_backward", "on_train_batch_end"])
def test_a_hook_of_a_steady_step_reads_the_batch_on_one_rank(hook):
    def run(make):
        seen = []

        def keep(self, batch, _):
            self.rows = batch[0]
            return batch

        def read(self, *_):
            if self.global_step >= STEADY and group.current.rank == group.current.size - 1:
                seen.append(self.rows.clone())
            self.rows = None

        hooks = {"on_after_batch_transfer": keep, hook: read}
        trained(make, normed_loss, loader(15 * 12), hooks, {"max_epochs": 1}, norms=norms())
        return seen

    wanted = run(stock_trainer)
    assert wanted
    assert_same(on("ddp2", run)[1], wanted)
