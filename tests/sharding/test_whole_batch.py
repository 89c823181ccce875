"""Steps that look across the batch, against a plain PyTorch loop over whole batches."""

import random

import pytest
import pytorch_lightning as pl
import torch
from harness import assert_same, on, start_ranks, stock_trainer
from programs import Base, loader
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import lockstep


class Coupled(Base):
    """A contrastive term, a Dice term, two masked means and an ordinary mean, through BatchNorm."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm2d(2, momentum=None)

    def loss(self, batch):
        x, _, labels, numbers = batch
        z = self.net(self.norm(x.view(-1, 2, 2, 1).tanh()).flatten(1))
        one, other = lockstep.gather_rows(z), lockstep.gather_rows(self(x.flip(1)))
        odd = lockstep.gather_rows(z[numbers % 2 == 1])
        predicted, true = z.softmax(1), F.one_hot(labels, 3)
        dice = lockstep.summed((predicted * true).sum(0)) / lockstep.summed((predicted + true).sum(0))
        masks = [x[:, :3] > 0.5, x[:, 1:] < 0]
        masked = [lockstep.mean_over((z * mask).square().sum() / mask.sum().clamp(min=1), mask.sum()) for mask in masks]
        contrastive = F.cross_entropy(one @ other.T, torch.arange(len(one)))
        return contrastive + odd.sum().sin() - dice.mean() + masked[0] * masked[1] + F.cross_entropy(z, labels)

    def training_step(self, batch, batch_idx):
        self.log("loss", loss := self.loss(batch))
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01, momentum=0.5)


def plain_loop(data, accumulate=1):
    model = Coupled().double()
    optimizer = model.configure_optimizers()
    for _ in range(2):
        for at, batch in enumerate(data, 1):
            (model.loss(batch) / accumulate).backward()
            if at % accumulate == 0 or at == len(data):
                optimizer.step()
                optimizer.zero_grad()
    return model.state_dict()


def fitted(make_model, data, **options):
    def run(make_trainer):
        model, trainer = make_model(), make_trainer(**options)
        trainer.fit(model, data)
        return model.state_dict()

    return run


def random_runs(seed, devices):
    choose = random.Random(seed)
    return [
        (
            loader(choose.randint(1, 20), choose.randint(1, 9)),
            choose.randint(1, 3),
            choose.choice([None, devices + 1, 7]),
        )
        for _ in range(4)
    ]


@pytest.mark.parametrize("layout", ["dp1", "dp2", "dp3", "ddp2", "ddp3"])
def test_any_shards_devices_and_batch_sizes_match_a_plain_loop(layout):
    runs = random_runs(layout, int(layout[-1]))
    jobs = [fitted(Coupled, data, shards=shards, accumulate_grad_batches=steps) for data, steps, shards in runs]
    for rank in on(layout, lambda make: [job(make) for job in jobs]):
        assert_same(rank, [plain_loop(data, steps) for data, steps, _ in runs])


class Noisy(Coupled):
    def forward(self, x):
        return F.dropout(self.net(x), 0.3)


@pytest.mark.parametrize("layout", ["dp3", "ddp2"])
def test_pinned_shards_agree_bit_for_bit_also_with_dropout(layout):
    data = torch.utils.data.DataLoader([[x.float(), *rest] for x, *rest in loader(20).dataset], 9)
    run = fitted(Noisy, data, shards=4, precision="32-true", deterministic=True)
    assert_same(on(layout, run)[-1], on("dp1", run)[0], 0)


@pytest.mark.parametrize("layout", ["dp3", "ddp3"])
def test_evaluation_and_prediction_see_the_whole_batch(layout):
    class Ranking(Base):
        def predict_step(self, batch, batch_idx):
            return (batch[1][:, None] > lockstep.gather_rows(batch[1])).sum(1) / lockstep.summed(len(batch[1]))

        def validation_step(self, batch, batch_idx):
            everyone = self.all_gather(batch[1])
            self.log("median", (everyone.flatten(0, 1) if self.trainer.world_size > 1 else everyone).median())

    def run(make_trainer):
        return make_trainer().predict(Ranking(), loader(25)), make_trainer().validate(
            Ranking(), loader(25), verbose=False
        )

    assert_same(on(layout, run)[-1], run(stock_trainer))


class NormThenTanh(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x).tanh()


@pytest.mark.parametrize("layer", [NormThenTanh, nn.SyncBatchNorm])
def test_batch_norm_subclasses_match_also_under_activation_checkpointing(layer):
    class Normed(Base):
        def training_step(self, batch, batch_idx):
            return F.cross_entropy(checkpoint(self.norm, self(batch[0]), use_reentrant=False), batch[2])

    def run(make_trainer):
        model = Normed(norm=layer(3))
        make_trainer().fit(model, loader(26))
        return model.state_dict()

    assert_same(on("dp3", run) + on("ddp3", run), [run(stock_trainer)] * 4)


class Failing(Base):
    def training_step(self, batch, batch_idx):
        if batch_idx == 2 and self.global_rank == 1:
            raise ZeroDivisionError("a bug in the user's model")
        return self.loss(batch)


def test_a_rank_that_raises_while_the_others_wait_ends_the_run_with_its_traceback(tmp_path):
    job = start_ranks(2, lambda make: make().fit(Failing(), loader()), tmp_path).wait()
    assert job.status == 1
    assert "ZeroDivisionError: a bug in the user's model" in job.output


@pytest.mark.parametrize("layout", ["dp2", "ddp2"])
def test_a_batch_that_is_not_finite_is_skipped_by_all(layout):
    clean, poisoned = loader(18, 6), loader(18, 6)
    poisoned.dataset.tensors[0][7] = torch.nan
    without = torch.utils.data.DataLoader(torch.utils.data.Subset(clean.dataset, [*range(6), *range(12, 18)]), 6)
    assert_same(on(layout, fitted(Coupled, poisoned, strategy_options={"nonfinite": "skip"}))[-1], plain_loop(without))


def test_a_resume_is_exact_on_another_layout(tmp_path):
    def run(make_trainer, path=None):
        saver = pl.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
        options = {} if path else {"callbacks": [saver], "enable_checkpointing": True}
        model = Noisy()
        make_trainer(shards=3, deterministic=True, **options).fit(model, loader(), ckpt_path=path)
        return model.state_dict()

    unbroken = on("dp1", run)[0]
    assert_same(on("ddp2", lambda make: run(make, tmp_path / "step=2.ckpt"))[0], unbroken, 0)
