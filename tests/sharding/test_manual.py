"""Manual optimisation on cut batches, against stock Lightning on one device."""

import pytest
import pytorch_lightning as pl
import torch
from harness import assert_same, on, stock_trainer
from programs import Base, loader, sentences
from pytorch_lightning.plugins import MixedPrecision
from torch import nn
from torch.nn import functional as F

import lockstep


class Manual(Base):
    def __init__(self):
        super().__init__()
        self.critic = nn.Sequential(
            nn.Linear(3, 5), nn.Unflatten(1, (1, 5)), nn.BatchNorm1d(1), nn.Tanh(), nn.Linear(5, 1)
        )
        self.automatic_optimization = False

    def configure_optimizers(self):
        first = torch.optim.SGD([*self.net.parameters(), *self.words.parameters()], 0.1, momentum=0.5)
        return [first, torch.optim.SGD(self.critic.parameters(), 0.05)], [
            torch.optim.lr_scheduler.StepLR(first, 2, 0.5)
        ]


class GradientPenalty(Manual):
    def training_step(self, batch, batch_idx):
        makes, judges = self.optimizers()
        real = batch[0][:, :3].sin()
        for _ in range(2):
            fake = self(batch[0]).detach()
            between = ((real + fake) / 2).requires_grad_()
            (slope,) = torch.autograd.grad(self.critic(between).sum(), between, create_graph=True)
            judges.zero_grad()
            self.manual_backward(
                (self.critic(fake) - self.critic(real).square()).mean() + (slope.norm(dim=1) - 1).square().mean()
            )
            self.log("norm", nn.utils.clip_grad_norm_(self.critic.parameters(), 0.3))
            judges.step()
            for parameter in self.critic.parameters():
                parameter.data.mul_(0.99)
        with self.toggled_optimizer(makes):
            self.manual_backward(self.critic(self(batch[0])).square().mean())
            self.clip_gradients(makes, 0.1, "value")
            makes.step()
            makes.zero_grad()
        self.lr_schedulers().step()

    def on_before_optimizer_step(self, optimizer):
        self.log("first gradient", optimizer.param_groups[0]["params"][0].grad.norm())


class ByHand(Manual):
    """Accumulates, calls `backward` itself, has a summed loss, and changes the rate through the Trainer."""

    def training_step(self, batch, batch_idx):
        output = self(batch[0])
        self.manual_backward(F.cross_entropy(output, batch[2]), retain_graph=True)
        (output.square().sum() / 50).backward()
        if batch_idx % 2:
            optimizer = self.trainer.optimizers[0]
            optimizer.param_groups[0]["lr"] *= 0.9
            optimizer.step()
            self.zero_grad()
        return {"output": output.detach()}


class Closure(Manual):
    def training_step(self, batch, batch_idx):
        def closure():
            self.optimizers().zero_grad()
            self.manual_backward(loss := self.errors(batch).mean())
            return loss

        self.optimizers().step(closure=closure)
        self.lr_schedulers().step(self.errors(batch).mean())

    def configure_optimizers(self):
        optimizer = torch.optim.LBFGS(self.net.parameters(), 0.2, max_iter=3)
        return [optimizer], [torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.8, patience=0)]


class Padded(Manual):
    def training_step(self, tokens, batch_idx):
        optimizer = self.optimizers()[0]
        optimizer.zero_grad()
        self.manual_backward(self.next_token(tokens) + self.words(tokens[:, 0]).square().mean())
        optimizer.step()


def fit(kind, data=None, **options):
    def run(make_trainer):
        model, trainer = kind(), make_trainer(**options)
        trainer.fit(model, data or (sentences(late=True) if kind is Padded else loader(25)))
        return model.state_dict(), trainer.global_step, dict(trainer.callback_metrics)

    return run


class Assigning(Manual):
    def training_step(self, batch, batch_idx):
        (self.net[0].weight.grad,) = torch.autograd.grad(self.loss(batch), self.net[0].weight)
        self.optimizers()[0].step()


KINDS = [GradientPenalty, ByHand, Closure, Padded, Assigning]


@pytest.mark.parametrize("layout", ["dp1", "dp3", "ddp2"])
def test_manual_optimisation_matches_one_device(layout):
    for rank in on(layout, lambda make: [fit(kind, shards=3)(make) for kind in KINDS]):
        assert_same(rank, [fit(kind)(stock_trainer) for kind in KINDS])


def test_it_is_equal_bit_for_bit_on_request():
    run = fit(GradientPenalty, shards=3, deterministic=True)
    assert_same(on("dp2", run) + on("ddp2", run), on("dp1", run) * 3, 0)


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_mixed_precision_stays_close_to_one_device(precision):
    data = torch.utils.data.DataLoader([[x.float(), *rest] for x, *rest in loader(24).dataset], 12)

    class Two(Manual):
        def training_step(self, batch, batch_idx):
            for optimizer in self.optimizers():
                optimizer.zero_grad()
                self.manual_backward(self.critic(self(batch[0])).float().square().mean())
                optimizer.step()

    def run(make_trainer):
        scaler = torch.amp.GradScaler("cpu", 128.0) if precision == "16-mixed" else None
        return fit(Two, data, precision=None, plugins=[MixedPrecision(precision, "cpu", scaler)])(make_trainer)[0]

    start, wanted, [found] = Two().state_dict(), run(stock_trainer), on("dp2", run)
    moved = max((wanted[name] - start[name]).abs().max() for name in ("net.0.weight", "critic.4.weight"))
    assert_same(found, wanted, moved / 10)


@pytest.mark.parametrize("layout", ["dp2", "ddp2"])
def test_a_bad_backward_pass_stops_or_is_skipped_as_on_one_device(layout):
    data = loader(25)
    data.dataset.tensors[0][20] = torch.nan
    skipping = fit(GradientPenalty, data, strategy_options={"nonfinite": "skip"})

    def run(make_trainer):
        model = GradientPenalty()
        with pytest.raises(lockstep.UsageError, match="not finite"):
            make_trainer().fit(model, data)
        assert all(parameter.isfinite().all() for parameter in model.parameters())
        return skipping(make_trainer)[:2]

    assert_same(on(layout, run)[-1], on("dp1", skipping)[0][:2])


def test_a_resume_is_exact(tmp_path):
    def run(make_trainer, path=None):
        saver = pl.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=3, save_top_k=-1)
        options = {} if path else {"callbacks": [saver], "enable_checkpointing": True}
        model = GradientPenalty()
        make_trainer(shards=3, deterministic=True, **options).fit(model, loader(), ckpt_path=path)
        return model.state_dict()

    unbroken = on("dp1", run)[0]
    assert_same(on("dp2", lambda make: run(make, tmp_path / "step=6.ckpt"))[0], unbroken, 0)
