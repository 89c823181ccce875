"""FSDPStrategy on three ranks against one device. One set of processes runs every case."""

from functools import partial

import pytest
import pytorch_lightning as pl
import torch
from harness import CPU, QUIET, assert_same, on, start_ranks
from oracle import fit, plain_loop
from pytorch_lightning.plugins.environments import LightningEnvironment
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lockstep
from lockstep.trainer.fsdp import FSDPStrategy

pytestmark = pytest.mark.slow


def fsdp(shards=None, strategy_options=None, blocks=("Linear",), **options):
    placement = {"parallel_devices": [CPU] * 3, "cluster_environment": LightningEnvironment()}
    strategy = FSDPStrategy(shards, seed=0, blocks=blocks, **placement | (strategy_options or {}))
    return pl.Trainer(strategy=strategy, **QUIET | {"precision": "64-true", "max_epochs": 2} | options)


def loader(bad=False):
    """The last batch has two rows, which leaves a rank without any."""
    x = torch.randn(23, 4, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
    x[12, 0] = 0 if bad else x[12, 0]
    return DataLoader(TensorDataset(x, torch.arange(23) * 7 % 3), 7)


class Model(lockstep.Module):
    def __init__(self, case=""):
        super().__init__()
        torch.manual_seed(0)
        norm = nn.BatchNorm1d(8) if case == "whole-batch BatchNorm" else nn.LayerNorm(8)
        self.body = nn.Sequential(nn.Linear(4, 8, bias=False), norm, nn.Tanh())
        self.rare, self.unused, self.head = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 3)
        self.case, self.scale = case, nn.Parameter(torch.tensor(1.5))

    def forward(self, x):
        hidden, chosen = self.body(x), x[:, 1] > 1.2
        if chosen.any():
            hidden = hidden + chosen[:, None] * self.rare(hidden)
        return self.head(hidden) * self.scale

    def training_step(self, batch, batch_idx):
        x, y = batch
        if self.case == "a skipped batch":
            return self(x).square().mean() + (self.scale * x[:, 0].abs()).sqrt().mean()  # finite, unlike its gradient
        if self.case == "in-batch negatives":
            z = nn.functional.dropout(self(x), 0.2)
            return nn.functional.cross_entropy(z @ z.T, torch.arange(len(z)))
        if self.case == "a sum":
            return self(x).square().sum() / 10
        return nn.functional.cross_entropy(self(x), y, ignore_index=0 if self.case == "ignored labels" else -100)

    def evaluation_step(self, batch, stage):
        self.log(f"{stage}/loss", nn.functional.cross_entropy(self(batch[0]), batch[1]))

    def predict_step(self, batch, batch_idx):
        return self(batch[0])

    def on_before_optimizer_step(self, optimizer):
        if self.case != "a skipped batch" and self.current_epoch < 4:  # SWA adds an epoch without gradients
            weight, epoch = self.head.weight, {"on_step": False, "on_epoch": True, "batch_size": 1}
            self.log("norm", weight.grad.norm(), **epoch)
            self.log("reads", weight.norm().item() + float(weight.grad.abs().sum()) + bool(weight.max() > 0.3), **epoch)

    def on_train_epoch_end(self):
        if self.trainer.is_global_zero and self.case != "whole-batch BatchNorm":
            self.drawn = self(torch.ones(1, 4, dtype=torch.float64)).detach()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.02, weight_decay=0.3, fused=self.case != "a sum")


CASES = {
    "uneven shards, and layers that few ranks or none use": {},
    "more shards than ranks": {"shards": 5, "accumulate_grad_batches": 3},
    "ignored labels": {"accumulate_grad_batches": 2},
    "a sum": {"gradient_clip_algorithm": "value"},
    "a skipped batch": {"strategy_options": {"nonfinite": "skip"}, "accumulate_grad_batches": 2},
    "in-batch negatives": {},
    "whole-batch BatchNorm": {},
}


def lifetime(case, make_trainer, **changes):
    model, trainer = Model(case), make_trainer(gradient_clip_val=0.5, **CASES[case] | changes)
    kept = model.head.weight
    trainer.fit(model, loader(case == "a skipped batch"), loader())
    logged = {key: float(value) for key, value in trainer.callback_metrics.items()}
    scores, predictions = trainer.test(model, loader(), verbose=False), trainer.predict(model, loader())
    assert model.head.weight is kept and "forward" not in vars(model.head)
    return model.state_dict(), logged, scores, predictions, getattr(model, "drawn", None)


def relay(folder, name, make_trainer, start=None, epochs=1):
    trainer = make_trainer(max_epochs=epochs)
    trainer.fit(Model(), loader(), ckpt_path=start and folder / start)
    trainer.save_checkpoint(folder / name)


class Manual(Model):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        """Two optimizers in turn. The second sees the first one's new weights, and none of its gradients."""
        for optimizer in self.optimizers():
            with self.toggled_optimizer(optimizer):
                self.manual_backward(super().training_step(batch, batch_idx))
                self.manual_backward(self(batch[0]).square().mean())
                self.log("norm", nn.utils.clip_grad_norm_(self.parameters(), 0.5), on_epoch=True)
                optimizer.step()
            optimizer.zero_grad() if batch_idx % 3 else self.zero_grad()

    def on_before_optimizer_step(self, optimizer):
        pass

    def configure_optimizers(self):
        others = [*self.rare.parameters(), *self.head.parameters()]
        return torch.optim.SGD([*self.body.parameters(), self.scale], 0.1, 0.9), torch.optim.Adam(others, 0.02)


class Raw(Manual):
    def training_step(self, batch, batch_idx):
        self(batch[0]).sum().backward()


def manually(make_trainer):
    (trainer := make_trainer()).fit(model := Manual(), loader())
    return model.state_dict(), float(trainer.callback_metrics["norm"])


AVERAGES = {
    "EMA": lambda: lockstep.callbacks.EMA(0.9),
    "WeightAveraging": pl.callbacks.WeightAveraging,
    "SWA": lambda: pl.callbacks.StochasticWeightAveraging(0.05, 2, 1, device=None),
}


def averaged(name, folder, make_trainer):
    """With a stop and a resume in the middle."""
    saver = pl.callbacks.ModelCheckpoint(folder, f"{name}-{{epoch}}", save_top_k=-1, enable_version_counter=False)
    for start, callbacks in ((None, [saver]), (folder / f"{name}-epoch=2.ckpt", [])):
        trainer = make_trainer(max_epochs=4, callbacks=[AVERAGES[name](), *callbacks], enable_checkpointing=not start)
        trainer.fit(model := Model("whole-batch BatchNorm"), loader(), loader(), ckpt_path=start, weights_only=False)
    return model.state_dict(), float(trainer.callback_metrics["val/loss"])


class Early(Model):
    def __init__(self):
        super().__init__()
        self.optimizer = torch.optim.SGD(self.parameters(), 0.1)

    def configure_optimizers(self):
        return self.optimizer


class Regularised(Model):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) + self.head.weight.abs().sum()


class Curious(Model):
    def on_train_start(self):
        if self.trainer.is_global_zero:
            self.head.weight.norm().item()


class Restarting(Model):
    def on_train_start(self):
        if self.trainer.is_global_zero:
            torch.nn.init.ones_(self.head.weight)


REFUSED = {
    "changed head.weight on some ranks only": (Restarting, {}),
    "under fsdp takes every rank": (Curious, {}),
    "Call self.manual_backward": (Raw, {}),
    "equal bits across layouts": (Model, {"deterministic": True, "shards": 3}),
    "the callback ModelPruning": (Model, {"callbacks": [pl.callbacks.ModelPruning("l1_unstructured")]}),
    "inside configure_optimizers": (Early, {}),
    "uses head.weight outside": (Regularised, {}),
}


def refusal(make_model, options):
    trainer = fsdp(**options)
    try:
        trainer.fit(make_model(), loader())
    except lockstep.UsageError as error:
        return str(error), trainer.global_step
    finally:
        torch.use_deterministic_algorithms(False)
    return "", trainer.global_step


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("checkpoints")


@pytest.fixture(scope="module")
def results(folder):
    on("dp1", partial(relay, folder, "single"))

    def run(ddp):
        found = {case: lifetime(case, fsdp) for case in CASES}
        found |= {precision: fit(precision, 2)(fsdp) for precision in ("64-true", "bf16-mixed", "16-mixed")}
        found |= {name: averaged(name, folder, fsdp) for name in AVERAGES}
        found |= {blocks: manually(partial(fsdp, blocks=blocks)) for blocks in ((), ("Linear",), ("Sequential",))}
        relay(folder, "fsdp", fsdp, "single", 2)
        relay(folder, "ddp", ddp, "fsdp", 3)
        return found | {words: refusal(*case) for words, case in REFUSED.items()}

    return on("ddp3", run)


@pytest.mark.parametrize("case", CASES)
def test_training_evaluation_and_hooks_give_what_one_device_gives(results, case):
    expected = on("dp1", partial(lifetime, case, shards=None))[0]
    assert_same(results[0][case], expected)
    assert_same([rank[case][:4] for rank in results[1:]], [results[0][case][:4]] * 2, 0)


@pytest.mark.parametrize(("precision", "tolerance"), [("64-true", 1e-12), ("bf16-mixed", 1e-6), ("16-mixed", 1e-6)])
def test_clipping_and_accumulation_match_a_plain_loop_with_the_same_shards(results, precision, tolerance):
    assert_same(results[2][precision], plain_loop(precision, 2, shards=3), tolerance)


@pytest.mark.parametrize("blocks", [(), ("Linear",), ("Sequential",)])
def test_manual_optimisation_gives_what_one_device_gives(results, blocks):
    assert_same([rank[blocks] for rank in results], on("dp1", manually) * 3)


@pytest.mark.parametrize("name", AVERAGES)
def test_weight_averaging_gives_what_one_device_gives(results, name, tmp_path):
    assert_same([rank[name] for rank in results], on("dp1", partial(averaged, name, tmp_path)) * 3)


def test_a_run_moves_from_one_device_to_fsdp_to_ddp_through_ordinary_checkpoints(results, folder):
    for name, epochs in (("fsdp", 2), ("ddp", 3)):
        on("dp1", partial(relay, folder, "unbroken", epochs=epochs))
        found, expected = (torch.load(folder / each, weights_only=True) for each in (name, "unbroken"))
        assert_same(found["state_dict"], expected["state_dict"])
        assert_same(found["optimizer_states"][0]["state"], expected["optimizer_states"][0]["state"])
        assert {type(value) for value in found["state_dict"].values()} == {torch.Tensor}


@pytest.mark.parametrize("words", REFUSED)
def test_what_fsdp_cannot_do_is_refused_by_name_before_the_first_optimizer_step(results, words):
    message, steps = results[0][words]
    assert words in message and steps == 0


def test_a_write_to_a_weight_in_an_unchecked_step_is_refused_by_name(tmp_path):
    class Writer(Model):
        def training_step(self, batch, batch_idx):
            if self.global_step == 5:
                self.scale.data.add_(1)
            return super().training_step(batch, batch_idx)

    job = start_ranks(3, lambda _: fsdp().fit(Writer(), loader()), tmp_path).wait()
    assert job.status and "changes the parameter scale" in job.output and "not finite" not in job.output, job.output
