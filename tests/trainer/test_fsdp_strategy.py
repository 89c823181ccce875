"""FSDPStrategy on three ranks against one device. One set of processes runs every case."""

import io
import weakref
import zipfile
from functools import partial
from unittest import mock

import pytest
import pytorch_lightning as pl
import safetensors.torch
import torch
from harness import CPU, QUIET, assert_same, on, start_ranks
from oracle import fit, plain_loop
from pytorch_lightning.plugins.environments import LightningEnvironment
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lockstep
from lockstep.distributed.fsdp import tensors
from lockstep.trainer.fsdp.strategy import FSDPStrategy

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
        self.rare = nn.Linear(8, 8)
        self.unused = nn.Linear(8, 8)
        self.head = nn.Linear(8, 3)
        self.case = case
        self.scale = nn.Parameter(torch.tensor(1.5))

    def forward(self, x):
        hidden = self.body(x)
        chosen = x[:, 1] > 1.2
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
            weight = self.head.weight
            epoch = {"on_step": False, "on_epoch": True, "batch_size": 1}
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
    model = Model(case)
    trainer = make_trainer(gradient_clip_val=0.5, **CASES[case] | changes)
    kept = model.head.weight
    trainer.fit(model, loader(case == "a skipped batch"), loader())
    logged = {key: float(value) for key, value in trainer.callback_metrics.items()}
    scores = trainer.test(model, loader(), verbose=False)
    predictions = trainer.predict(model, loader())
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
    trainer = make_trainer()
    model = Manual()
    trainer.fit(model, loader())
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
        model = Model("whole-batch BatchNorm")
        trainer.fit(model, loader(), loader(), ckpt_path=start, weights_only=False)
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


class Halves(nn.Sequential):
    def forward(self, x):
        return self[1](self[0](x.bfloat16()).float())


class Mixed(Model):
    """A frozen layer in bfloat16 that thaws later, beside layers in float32 and one that trains in float64."""

    def __init__(self):
        super().__init__()
        self.body = Halves(nn.Linear(4, 64).bfloat16().requires_grad_(False), nn.Linear(64, 8))
        self.head.double()

    def forward(self, x):
        return self.head(self.body(x).double())

    def on_train_epoch_end(self):
        self.body[0].bias.requires_grad = True
        self.held = {name: len(getattr(x, "to_local", x.detach)()) for name, x in self.body.named_parameters()}
        self.held["head"] = len(getattr(self.head.weight, "to_local", self.head.weight.detach)())

    def on_before_optimizer_step(self, optimizer):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


def mixed(make_trainer):
    model = Mixed()
    make_trainer(precision="32-true").fit(model, loader())
    return model.state_dict(), model.held


def save_and_resume(folder, make_trainer):
    """Saves an epoch, and resumes from it."""
    for name, start, epochs in (("begun", None, 1), ("resumed", folder / "begun" / "last.ckpt", 2)):
        model = Model()
        model.unused.weight = model.rare.weight
        keeper = lockstep.callbacks.Checkpoints(folder / name, None)
        trainer = make_trainer(max_epochs=epochs, callbacks=[keeper], enable_checkpointing=True)
        trainer.fit(model, loader(), ckpt_path=start)


def hook_that(action):
    class Hooked(Model):
        def on_before_optimizer_step(self, optimizer):
            action(self.head.weight)

    return Hooked


MISUSES = {
    "mixes": lambda weight: weight.grad * torch.ones(3, 8),
    "has no rule": lambda weight: torch.unique(weight.detach()),
    "reads memory": lambda weight: safetensors.torch.save({"weight": weight.detach()}),
    "saves": lambda weight: torch.save(weight.grad, io.BytesIO()),
}


class Noisy(Model):
    def on_before_optimizer_step(self, optimizer):
        self.norm = float(pl.utilities.grad_norm(self, 2)["grad_2.0_norm_total"])
        self.head.weight.grad.add_(torch.randn_like(self.head.weight.grad))
        nn.init.uniform_(self.head.bias)


def noisy(make_trainer):
    model = Noisy()
    make_trainer().fit(model, loader())
    return model.state_dict(), model.norm


@pytest.fixture(scope="module")
def more_results(folder):
    def run(_):
        found = {"mixed": mixed(partial(fsdp, blocks=["Halves"])), "noisy": noisy(fsdp)}
        found |= {name: refusal(hook_that(action), {}) for name, action in MISUSES.items()}
        seen = []
        fsdp(max_steps=1).fit(hook_that(lambda weight: seen.append(weight.detach().numpy().copy()))(), loader())
        with pytest.raises(RuntimeError, match="size of tensor a"):
            fsdp().fit(hook_that(lambda _: torch.ones(2) + torch.ones(3))(), loader())

        alive = weakref.WeakSet()
        most = []
        whole = tensors.all_gather

        def counted(*arguments):
            values = whole(*arguments)
            alive.add(values.untyped_storage())
            most.append(len(alive))
            return values

        with (
            mock.patch("lockstep.trainer.fsdp.strategy.LARGE_CHECKPOINT_BYTES", 0),
            mock.patch("lockstep.trainer.fsdp.checkpoints.tensors", wraps=tensors, all_gather=counted),
        ):
            save_and_resume(folder / "in pieces", fsdp)
        return found | {"numpy": seen[0], "alive": most}

    return on("ddp3", run)


def test_weights_of_every_dtype_are_sliced_and_train_as_on_one_device(more_results):
    [(expected, whole)] = on("dp1", mixed)
    weights, _ = more_results[0]["mixed"]
    assert not torch.equal(weights["body.0.bias"], Mixed().body[0].bias)
    torch.testing.assert_close(weights.pop("body.0.bias"), expected.pop("body.0.bias"), rtol=2**-7, atol=1e-4)
    assert_same(weights, expected, 1e-4)
    assert {name: sum(rank["mixed"][1][name] for rank in more_results) for name in whole} == whole


@pytest.mark.parametrize("name", MISUSES)
def test_a_hook_that_cannot_use_a_dtensor_gets_a_short_error_with_its_line(more_results, name):
    message, _ = more_results[0][name]
    assert f":{MISUSES[name].__code__.co_firstlineno} cannot use a DTensor" in message.splitlines()[0]
    assert len(message.splitlines()) == 3


def test_a_hooks_draws_and_norms_are_one_devices(more_results):
    assert_same([rank["noisy"] for rank in more_results], on("dp1", noisy) * 3)


def test_a_hook_can_read_a_whole_weight_as_an_array(more_results):
    assert_same(torch.from_numpy(more_results[2]["numpy"]), Model().head.weight.detach().double())


def test_a_large_checkpoint_is_written_tensor_by_tensor_and_is_an_ordinary_one(more_results, folder):
    on("dp1", partial(save_and_resume, folder / "at once"))
    files = [folder / each / "resumed" / "last.ckpt" for each in ("in pieces", "at once")]
    found, expected = (torch.load(file, weights_only=True) for file in files)
    assert_same(found["state_dict"], expected["state_dict"])
    assert_same(found["optimizer_states"][0]["state"], expected["optimizer_states"][0]["state"])
    assert found["state_dict"]["rare.weight"].data_ptr() == found["state_dict"]["unused.weight"].data_ptr()
    assert zipfile.ZipFile(files[0]).testzip() is None
    assert max(more_results[0]["alive"]) == 1
