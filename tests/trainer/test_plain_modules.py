"""Plain LightningModules and DataLoaders under our strategies, against stock Lightning on one device."""

from collections import defaultdict
from dataclasses import dataclass

import pytest
import pytorch_lightning as pl
import torch
import torchmetrics as tm
from harness import assert_same, on, stock_trainer
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from pytorch_lightning.loggers import Logger
from subjects import Points
from torch import nn
from torch.utils.data import DataLoader, WeightedRandomSampler

import lockstep

pytestmark = pytest.mark.parametrize("layout", ["dp3", "ddp3"])


def loader(size=23, **options):
    return DataLoader(Points(size, size), **{"batch_size": 7} | options)


class Plain(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1), nn.Flatten(0))

    def errors(self, batch):
        return (self.net(batch[0]) - batch[1]).square()

    def training_step(self, batch, batch_idx):
        loss = self.errors(batch).mean()
        self.log("loss", loss, on_epoch=True, batch_size=len(self.errors(batch)))
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val", self.errors(batch).mean(), batch_size=len(self.errors(batch)))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.5)


class Memory(Logger):
    name = version = ""

    def __init__(self):
        self.rows = []

    def log_hyperparams(self, params): ...

    def log_metrics(self, metrics, step):
        self.rows.append({"step": step, **metrics})


def matches_stock(layout, make, train=loader, val=loader, tolerance=1e-9, **options):
    """Weights, everything that was logged, and whatever the module put in `self.kept`."""

    def run(make_trainer):
        model, logger = make(), Memory()
        trainer = make_trainer(logger=logger, log_every_n_steps=1, num_sanity_val_steps=0, **options)
        trainer.fit(model, train(), val())
        final = {key: value.double() for key, value in trainer.callback_metrics.items()}
        return model.state_dict(), final, logger.rows, getattr(model, "kept", [])

    weights, final, rows, kept = run(stock_trainer)
    for own_weights, own_final, own_rows, own_kept in on(layout, run):
        assert_same(own_weights, weights)
        assert_same(own_final, final, tolerance)
        assert own_rows == [pytest.approx(row, abs=tolerance) for row in rows]
        assert_same(own_kept, kept)


def test_logs_in_steps_and_hooks_match(layout):
    class Logging(Plain):
        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            errors = self.errors(batch)
            self.log_dict({"mean": errors.mean(), "rate": 0.5}, on_step=True, on_epoch=True, sync_dist=True)
            self.log("constant size", errors.mean(), batch_size=64)
            self.log("count", float(len(errors)), reduce_fx="sum")
            self.log("least", errors.min(), reduce_fx=torch.min)
            return errors

        def on_validation_batch_end(self, outputs, batch, batch_idx, dataloader_idx=0):
            self.log("from a hook", outputs.mean())

        def on_train_epoch_end(self):
            self.log("norm", self.net[0].weight.norm())

    matches_stock(layout, Logging, val=lambda: [loader(16), loader(9, batch_size=4)])


def test_torchmetrics_objects_and_collections_match(layout):
    class Measuring(Plain):
        def __init__(self):
            super().__init__()
            self.f1, self.mean, self.r2 = tm.F1Score("binary"), tm.MeanMetric(), tm.R2Score()
            self.scores = tm.MetricCollection([tm.PearsonCorrCoef(), tm.SpearmanCorrCoef(), tm.MeanAbsoluteError()])
            self.classes = tm.MetricCollection([tm.Precision("binary"), tm.Recall("binary"), tm.AUROC("binary")])
            self.ssim = tm.image.StructuralSimilarityIndexMeasure(kernel_size=3, gaussian_kernel=False)
            self.total, self.tracked = tm.SumMetric(), tm.wrappers.MinMaxMetric(tm.MeanSquaredError())

        def training_step(self, batch, batch_idx):
            prediction = self.net(batch[0])
            self.log("batch f1", self.f1(prediction > 0, batch[1] > 0))
            self.log("f1", self.f1, on_epoch=True)
            self.log("batch r2", self.r2(prediction, batch[1]))
            return super().training_step(batch, batch_idx)

        def validation_step(self, batch, batch_idx):
            prediction, errors = self.net(batch[0]), self.errors(batch)
            self.scores.update(prediction, batch[1])
            self.classes.update(prediction.sigmoid(), (batch[1] > 0).long())
            self.mean.update(errors.mean())
            self.total.update(errors.sum())
            self.tracked.update(prediction, batch[1])
            picture = (batch[0][:, :, None] * batch[0][:, None]).repeat(1, 3, 3)[:, None]
            self.ssim.update(picture, picture.sin())
            self.log_dict(self.scores)
            self.log_dict({"mean": self.mean, "total": self.total, "ssim": self.ssim})

        def on_validation_epoch_end(self):
            self.log_dict(self.classes.compute() | self.tracked.compute())
            self.classes.reset()

    matches_stock(layout, Measuring, tolerance=5e-6)  # stock keeps the metrics' states in float32


def test_lists_on_self_hold_what_one_device_would_append(layout):
    class Collecting(Plain):
        def __init__(self):
            super().__init__()
            self.outputs, self.rows, self.wrong, self.by_loader, self.kept = [], [], [], defaultdict(list), []

        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            errors = self.errors(batch)
            self.outputs.append(
                {
                    "loss": errors.mean(),
                    "errors": errors,
                    "hits": (errors < 0.3).sum(),
                    "at": (batch_idx, dataloader_idx),
                }
            )
            for error in errors:
                self.rows.append(error)
            self.wrong.extend(errors[errors > 0.5].tolist())
            self.by_loader[dataloader_idx].append(errors)

        def on_validation_epoch_end(self):
            self.kept.append([list(self.outputs), list(self.rows), list(self.wrong), dict(self.by_loader)])
            for each in (self.outputs, self.rows, self.wrong, self.by_loader):
                each.clear()

    matches_stock(layout, Collecting, val=lambda: [loader(), loader(8)])


@dataclass
class Pair:
    x: torch.Tensor
    y: torch.Tensor


class Custom:
    def __init__(self, samples):
        self.x, self.y = torch.utils.data.default_collate(samples)
        self.moved = False


COLLATES = {
    "dict": lambda samples: vars(Pair(*torch.utils.data.default_collate(samples))),
    "dataclass": lambda samples: Pair(*torch.utils.data.default_collate(samples)),
    "ragged": lambda samples: ([x.repeat(1 + int(y > 0), 1) for x, y in samples], [y for _, y in samples]),
    "custom": Custom,
}


@pytest.mark.parametrize("kind", COLLATES)
def test_any_type_of_batch_works(layout, kind):
    class Unpacking(Plain):
        def errors(self, batch):
            if kind == "ragged":
                return super().errors((torch.stack([x.mean(0) for x in batch[0]]), torch.stack(batch[1])))
            assert kind != "custom" or batch.moved
            return super().errors((batch["x"], batch["y"]) if kind == "dict" else (batch.x, batch.y))

        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            if kind != "custom":
                return super().transfer_batch_to_device(batch, device, dataloader_idx)
            batch.x, batch.y, batch.moved = batch.x.to(device, torch.float64), batch.y.to(device), True
            return batch

    def data():
        return loader(collate_fn=COLLATES[kind])

    matches_stock(layout, Unpacking, data, data)


@pytest.mark.parametrize("kind", ["drop_last", "generator", "sampler", "batch_sampler", "workers"])
@pytest.mark.slow
def test_loader_options_keep_their_meaning(layout, kind):
    def data():
        generator = torch.Generator().manual_seed(3)
        options = {
            "drop_last": {"drop_last": True},
            "generator": {"shuffle": True, "generator": generator},
            "sampler": {"sampler": WeightedRandomSampler(range(1, 24), 17, generator=generator)},
            "batch_sampler": {"batch_size": 1, "batch_sampler": [[3], [1, 1, 8, 2], [22, 0]]},
            "workers": {"num_workers": 1},
        }
        return loader(**options[kind])

    matches_stock(layout, Plain, data)


def test_a_declared_sum_matches(layout):
    class Summing(Plain):
        def training_step(self, batch, batch_idx):
            loss = lockstep.summed(self.errors(batch).sum()) / 10 + self.net[0].weight.square().mean()
            self.log("loss", loss.item())
            return {"loss": loss}

    matches_stock(layout, Summing, accumulate_grad_batches=2)


def test_a_declared_mean_over_a_mask_matches_even_where_a_shard_has_none(layout):
    class Masked(Plain):
        def loss(self, batch):
            mask = batch[0] > 0.3
            return lockstep.mean_over((self.errors(batch)[:, None] * mask).sum() / mask.sum(), mask.sum())

        def training_step(self, batch, batch_idx):
            self.log("loss", loss := self.loss(batch), on_epoch=True)
            return loss

        def validation_step(self, batch, batch_idx):
            self.log("val", self.loss(batch).item())

    assert not (Points(23, 23).x > 0.3).any(1).all()
    matches_stock(layout, Masked, accumulate_grad_batches=3)


def test_a_step_may_return_nothing(layout):
    class Skipping(Plain):
        def training_step(self, batch, batch_idx):
            return None if batch_idx == 1 else super().training_step(batch, batch_idx)

    matches_stock(layout, Skipping, accumulate_grad_batches=2)


def test_lambdas_hooks_and_attributes_set_by_hooks_reach_every_replica(layout):
    class Indirect(Plain):
        def __init__(self):
            super().__init__()
            self.apply_net = lambda x: self.net(x)
            self.features = {}
            self.net[1].register_forward_hook(lambda _layer, _inputs, output: self.features.update(hidden=output))
            self.net[2].weight.register_hook(lambda grad: grad * 2)

        def on_train_epoch_start(self):
            self.factor = self.current_epoch + 1
            self.net[0].requires_grad_(self.current_epoch == 1)

        def errors(self, batch):
            return (self.apply_net(batch[0]) - batch[1]).square() + self.factor * self.features["hidden"].mean(1)

    matches_stock(layout, Indirect)


def test_hooks_around_the_backward_see_what_they_would_and_kept_gradients_stay(layout):
    class Watching(Plain):
        def __init__(self):
            super().__init__()
            self.kept = []

        def on_before_backward(self, loss):
            self.kept.append(loss.detach())

        def on_after_backward(self):
            self.kept.append(self.net[0].weight.grad.detach())  # not a copy

        def on_before_zero_grad(self, optimizer):
            self.kept.append(self.net[0].bias.grad is None)

    matches_stock(layout, Watching)


def test_lbfgs_matches(layout):
    class Searching(Plain):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), lr=0.1, max_iter=3)

    matches_stock(layout, Searching, max_epochs=1)


def test_stock_checkpointing_and_early_stopping_decide_as_on_one_device(layout, tmp_path):
    def run(make_trainer):
        best = ModelCheckpoint(tmp_path / make_trainer.__name__, monitor="val", mode="max")
        stop = EarlyStopping("val", patience=2, min_delta=0.02)
        trainer = make_trainer(callbacks=[best, stop], enable_checkpointing=True, max_epochs=30)
        trainer.fit(Plain(), loader(), loader(16))
        saved = torch.load(best.best_model_path, weights_only=True)
        return trainer.current_epoch, saved["epoch"], saved["state_dict"], best.best_model_score

    expected = run(stock_trainer)
    assert expected[0] < 30
    for result in on(layout, run):
        assert_same(result, expected)


@pytest.mark.parametrize("when", [{"every_n_train_steps": 3}, {"save_on_train_epoch_end": False}, {}])
@pytest.mark.slow
def test_a_stock_checkpoint_resumes_exactly(layout, when, tmp_path):
    class Plateau(Plain):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.9)
            return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "val"}

    def run(make_trainer):
        def fit(callbacks=(), **options):
            model = Plateau()
            trainer = make_trainer(max_epochs=3, callbacks=[*callbacks], enable_checkpointing=bool(callbacks))
            trainer.fit(model, loader(shuffle=True), loader(16), **options)
            return model.state_dict(), trainer.global_step, trainer.optimizers[0].param_groups[0]["lr"]

        unbroken = fit([ModelCheckpoint(tmp_path, save_top_k=-1, **when)])
        return unbroken, [fit(ckpt_path=path) for path in sorted(tmp_path.glob("*.ckpt"))]

    unbroken, resumed = on(layout, run)[0]
    assert len(resumed) >= 3
    assert unbroken[2] < 0.05
    assert_same(resumed, [unbroken] * len(resumed), 0)


def test_predict_returns_each_sample_once_and_in_order_on_every_rank(layout):
    class Predicting(Plain):
        def predict_step(self, batch, batch_idx, dataloader_idx=0):
            return {"value": self.net(batch[0]), "sign": batch[1] > 0}

    def run(make_trainer):
        return make_trainer().predict(Predicting(), [loader(), loader(8)])

    for predictions in on(layout, run):
        assert_same(predictions, run(stock_trainer))


def test_callbacks_get_outputs_that_line_up_with_their_batch(layout):
    class Echo(Plain):
        def training_step(self, batch, batch_idx):
            return {"loss": self.errors(batch).mean(), "y": batch[1]}

        def validation_step(self, batch, batch_idx):
            return batch[1] > 0

    class Watcher(pl.Callback):
        def __init__(self):
            self.sizes, self.rows = [], lockstep.Rows()

        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            self.sizes.append(len(batch[1]))
            assert torch.equal(outputs["y"], batch[1])

        def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
            assert torch.equal(outputs, batch[1] > 0)
            self.rows.add(trainer, {"x": batch[0], "positive": outputs})

        def on_validation_epoch_end(self, trainer, module):
            self.gathered = self.rows.gather(trainer)

    def run(make_trainer):
        watcher = Watcher()
        make_trainer(callbacks=[watcher], max_epochs=1).fit(Echo(), loader(), loader(shuffle=True))
        return watcher.sizes, watcher.gathered

    results, data = on(layout, run), Points(23, 23)
    assert [sizes for sizes, _ in results] == [[7, 7, 7, 2]] * len(results)
    assert_same(results[-1][1], {"x": data.x.double(), "positive": data.y > 0}, 0)


def test_the_sanity_check_leaves_no_trace(layout):
    class Forgetful(Plain):
        def __init__(self):
            super().__init__()
            self.count, self.seen = tm.SumMetric(), []

        def validation_step(self, batch, batch_idx):
            self.count.update(torch.ones(len(batch[1])))
            self.seen.append(batch[1])

    def run(make_trainer):
        model = Forgetful()
        make_trainer(max_epochs=1).fit(model, loader(), loader())
        return model.count.compute().item(), len(torch.cat(model.seen))

    assert on(layout, run)[0] == on("dp1", run)[0] == (23, 23)
