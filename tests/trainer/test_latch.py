"""A step that reads no tensor's value, since on a GPU each read is a wait."""

from contextlib import ExitStack
from unittest import mock

import pytest
import pytorch_lightning as pl
import torch
from harness import assert_same, on, stock_trainer
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, TensorDataset

import lockstep

LAYOUTS = [("dp1", None), ("dp1", 3), ("dp2", None), ("ddp2", None), ("ddp3", 5)]
QUIET_STEPS = slice(4, 7)  # before the epoch's end


class Logging(pl.LightningModule):
    """A target of 77 makes the loss or only its gradient not finite."""

    def __init__(self, poison=None):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.poison = nn.Linear(4, 2), poison

    def step(self, batch):
        errors = (self.net(batch[0]) - batch[1]).square()
        loss, clean = errors.mean(), (batch[1] != 77).all().double()
        if self.poison:
            loss = loss / clean if self.poison == "loss" else loss + (loss - loss.detach() + clean).sqrt()
        self.log("loss", loss, on_step=True, on_epoch=True, prog_bar=True)
        self.log("sized", errors.sqrt().mean(), on_epoch=True, batch_size=len(errors))
        self.log("total", errors.sum(), on_epoch=True, reduce_fx="sum")
        self.log("setting", 0.1)
        return loss

    def training_step(self, batch, batch_idx):
        return self.step(batch)

    def validation_step(self, batch, batch_idx):
        self.step(batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01, fused=True)


class Remembering(Logging):
    def __init__(self, earlier=0):
        super().__init__()
        self.shown = [{"loss": torch.zeros(())} for _ in range(earlier)]

    def on_train_batch_end(self, outputs, *_):
        self.shown.append({**self.trainer.callback_metrics, "returned": outputs["loss"]})


class Classifying(Logging):
    def step(self, batch):
        loss = F.cross_entropy(self.net(batch[0]), batch[1].argmax(1))
        self.log("loss", loss)
        return loss


def loader(batches=8, poisoned=None):
    x = torch.randn(88, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)[: 11 * batches]
    y = x[:, :2].sin()
    y[poisoned or []] = 77
    return DataLoader(TensorDataset(x, y), 11)


class Reads(TorchDispatchMode, pl.Callback):
    """Counts from one batch's start to the next's. The mode sees one thread, and the patches see all."""

    def __init__(self):
        super().__init__()
        self.counts, self._inside = [0], False

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        reads = ("aten::_local_scalar_dense", "aten::equal")
        self.counts[-1] += function.name() in reads and not self._inside
        return function(*args, **kwargs or {})

    def counting(self, method):
        def counted(tensor):
            self.counts[-1] += 1
            self._inside = True
            value = method(tensor)
            self._inside = False
            return value

        return counted

    def during(self, action):
        with self, ExitStack() as stack:
            for name in ("item", "tolist", "__float__", "__int__", "__bool__"):
                stack.enter_context(mock.patch.object(torch.Tensor, name, self.counting(getattr(torch.Tensor, name))))
            action()
        return self.counts[1:]

    def on_train_batch_start(self, *_):
        self.counts.append(0)

    on_validation_batch_start = on_train_batch_start


def reads(layout, shards, model, command="fit", **strategy_options):
    """Each rank's, in each step."""

    def run(make_trainer):
        counter = Reads()
        trainer = make_trainer(shards, strategy_options, callbacks=[counter], gradient_clip_val=1, max_epochs=1)
        return counter.during(lambda: getattr(trainer, command)(model, loader()))

    return on(layout, run)


@pytest.mark.parametrize("command", ["fit", "validate"])
@pytest.mark.parametrize(("layout", "shards"), LAYOUTS)
def test_a_step_reads_nothing(layout, shards, command):
    for counts in reads(layout, shards, Logging(), command):
        assert counts[QUIET_STEPS] == [0] * 3
        assert counts[-1] > 0  # the epoch's end


@pytest.mark.parametrize(("layout", "shards"), LAYOUTS)
def test_a_step_that_may_be_skipped_reads_once(layout, shards):
    for counts in reads(layout, shards, Logging(), nonfinite="skip"):
        assert counts[QUIET_STEPS] == [1] * 3


def test_cross_entropy_reads_nothing_for_its_count_of_labels():
    assert [counts[QUIET_STEPS] for counts in reads("ddp2", None, Classifying())] == [[0] * 3] * 2


def test_the_tensors_in_a_long_history_are_not_copied_and_compared_in_every_step():
    assert reads("dp2", None, Remembering(earlier=40))[0][QUIET_STEPS] == [0] * 3


def fitted(make_trainer, *arguments, **options):
    model, trainer = Remembering(), make_trainer(*arguments, limit_val_batches=0, **options)
    trainer.fit(model, loader())
    return model.state_dict(), [each["returned"] for each in model.shown], model.shown, dict(trainer.callback_metrics)


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize(("layout", "shards"), LAYOUTS[1:])
def test_what_stays_unread_is_one_devices_result(layout, shards, accumulate):
    wanted = fitted(stock_trainer, accumulate_grad_batches=accumulate)
    for found in on(layout, lambda make: fitted(make, shards, accumulate_grad_batches=accumulate)):
        assert_same(found[:2], wanted[:2])
        torch.testing.assert_close(found[2:], wanted[2:], rtol=1e-6, atol=0, check_dtype=False)  # stock's are float32


def test_reading_changes_no_bit():
    unread, read = (on("dp3", lambda make, how=how: fitted(make, 3, {"nonfinite": how})) for how in ("stop", "skip"))
    assert_same(unread, read, 0)


@pytest.mark.parametrize("poison", ["loss", "gradient"])
@pytest.mark.parametrize("layout", ["dp2", "ddp3"])
def test_all_stop_with_the_weights_from_before_the_bad_batch_and_no_checkpoint(layout, poison, tmp_path):
    def run(make_trainer):
        model, saver = Logging(poison), pl.callbacks.ModelCheckpoint(tmp_path, every_n_train_steps=7)
        trainer = make_trainer(callbacks=[saver], enable_checkpointing=True, limit_val_batches=0)
        with pytest.raises(lockstep.UsageError, match=rf"{poison} is not finite at step 4 .* samples 44, .* 54\."):
            trainer.fit(model, loader(poisoned=[53]))
        return model.state_dict(), trainer.global_step

    stock_trainer(max_epochs=1, limit_val_batches=0).fit(good := Logging(poison), loader(4))
    for found in on(layout, run):
        assert_same(found, (good.state_dict(), 7))
    assert not list(tmp_path.iterdir())
