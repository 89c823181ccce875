"""Single-device programs in the idioms of Lightning's, torchmetrics' and Hugging Face's documentation.

Each takes a maker of Trainers and returns what it computed. Each must give one device's result without a word.
"""

from collections import Counter, defaultdict, deque, namedtuple
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytorch_lightning as pl
import torch
import torchmetrics as tm
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import lockstep

PROGRAMS = {}
DRAWING = {"noise_from_the_global_generator"}


def right(program):
    PROGRAMS[program.__name__] = program
    return program


def assert_alike(found, wanted, where="result"):
    if isinstance(wanted, dict | list | tuple):
        assert type(found) is type(wanted) and len(found) == len(wanted), where
        for key in wanted if isinstance(wanted, dict) else range(len(wanted)):
            assert_alike(found[key], wanted[key], f"{where}[{key!r}]")
    elif isinstance(wanted, torch.Tensor | np.ndarray | float):
        # Stock Lightning keeps metrics in float32, and what they compute is handed on in any precision.
        tolerance = 1e-6 if "[0][0]" in where or getattr(wanted, "dtype", None) == torch.float32 else 1e-9
        np.testing.assert_allclose(
            found, wanted, tolerance, tolerance, err_msg=where, strict=isinstance(wanted, np.ndarray)
        )
        assert np.shape(found) == np.shape(wanted), where
    else:
        assert found == wanted, where


def loader(count=29, batch_size=12, **options):
    """Four features, a real target, one of three classes, and the row's number."""
    generator = torch.Generator().manual_seed(count)
    x = torch.randn(count, 4, generator=generator, dtype=torch.float64)
    rows = TensorDataset(x, x.sum(1).sin(), torch.randint(3, (count,), generator=generator), torch.arange(count))
    return DataLoader(rows, batch_size, **options)


def sentences(side="right", late=False):
    """Tokens of different lengths, padded to the longest of the batch. With `late`, only from the third batch on."""
    generator = torch.Generator().manual_seed(0)
    rows = [torch.randint(1, 9, (5 if late and at < 24 else 2 + at * 7 % 6,), generator=generator) for at in range(41)]
    return DataLoader(rows, 12, collate_fn=partial(pad_sequence, batch_first=True, padding_side=side))


class Base(pl.LightningModule):
    def __init__(self, **attributes):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.words = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3)), nn.Embedding(9, 9)
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.net(x)

    def loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[2])

    def errors(self, batch):
        return (self(batch[0])[:, 0] - batch[1]).square()

    def next_token(self, tokens, **options):
        return F.cross_entropy(self.words(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:], ignore_index=0, **options)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)


def model(hooks, attributes):
    return type("Model", (Base,), hooks)(**attributes)


def trained(make, step, data=None, hooks=None, options=None, **attributes):
    """The weights and the last logged values."""
    module = model({"training_step": lambda self, batch, batch_idx: step(self, batch)} | (hooks or {}), attributes)
    trainer = make(**options or {})
    trainer.fit(module, data or loader())
    return module.state_dict(), dict(trainer.callback_metrics)


def validated(make, step, read=lambda module: None, data=None, hooks=None, **attributes):
    module = model({"validation_step": lambda self, batch, batch_idx: step(self, batch)} | (hooks or {}), attributes)
    return make().validate(module, data or loader(), verbose=False), read(module)


def predicted(make, step, data=None, **attributes):
    return make().predict(
        model({"predict_step": lambda self, batch, _: step(self, batch)}, attributes),
        loader() if data is None else data,
    )


def appended(make, item, data=None):
    return validated(
        make, lambda self, batch: self.seen.append(item(self, batch)), lambda self: self.seen, data, seen=[]
    )


# Outputs and predictions


@right
def top_k_as_torch_returns_it(make):
    return [(each.values, each.indices) for each in predicted(make, lambda self, batch: self(batch[0]).topk(2))]


@right
def numpy_rows_and_names(make):
    def step(self, batch):
        return {"scores": self(batch[0]).numpy(), "files": np.array([f"{at}.png" for at in batch[3].tolist()])}

    return [(each["scores"], each["files"].tolist()) for each in predicted(make, step)]


@right
def a_dict_for_each_sample(make):
    def step(self, batch):
        return [{"id": at.item(), "kept": row[row > 0]} for at, row in zip(batch[3], self(batch[0]), strict=True)]

    return predicted(make, step)


@right
def an_rnns_output_and_hidden_state(make):
    torch.manual_seed(1)
    return predicted(make, lambda self, batch: self.rnn(batch[0].T[:, :, None]), rnn=nn.LSTM(1, 3, 2))


@right
def two_views_one_after_the_other(make):
    return predicted(make, lambda self, batch: self(torch.cat([batch[0], batch[0].flip(1)])))


@right
def squeezed_predictions(make):
    return predicted(make, lambda self, batch: self(batch[0])[:, :1].squeeze(), loader(27))


@right
def tokens_padded_on_the_right(make):
    return predicted(make, lambda self, tokens: tokens.masked_fill(tokens == 0, -100), sentences())


@right
def tokens_padded_on_the_left_and_only_in_later_batches(make):
    return predicted(make, lambda self, tokens: tokens, sentences("left", late=True))


Scores = namedtuple("Scores", "hits rows worst")


@dataclass(frozen=True)
class Summary:
    mean: torch.Tensor
    scores: Scores
    name: str


@right
def a_dataclass_of_reductions(make):
    def item(self, batch):
        hits = int((self(batch[0]).argmax(1) == batch[2]).sum())
        return Summary(self(batch[0]).mean(0), Scores(hits, len(batch[0]), self.errors(batch).max().item()), "val")

    return [(each.mean, each.scores.hits, each.scores.worst, each.name) for each in appended(make, item)[1]]


@right
def the_first_rows_of_each_batch(make):
    return appended(make, lambda self, batch: batch[0][:3], loader(28))


@right
def a_count_that_is_zero_at_first(make):
    return appended(make, lambda self, batch: (batch[3] > 25).sum(), loader(41))


@right
def counts_by_class_in_a_counter(make):
    return [dict(each) for each in appended(make, lambda self, batch: Counter(batch[2].tolist()))[1]]


@right
def flags_and_sets(make):
    def item(self, batch):
        return bool((batch[3] % 17 == 16).any()), (batch[3] != 20).all(), set(batch[2].tolist())

    return appended(make, item)


# Logged values and metrics


@right
def logged_counts_and_sums(make):
    def step(self, batch):
        self.log_dict({"rows": float(len(batch[0])), "total": self.errors(batch).sum(), "rate": 0.1})

    return validated(make, step)


@right
def accuracy_logged_with_its_own_batch_size(make):
    def step(self, tokens):
        kept = tokens != 0
        self.log("accuracy", (tokens[kept] > 4).double().mean(), batch_size=int(kept.sum()))

    return validated(make, step, data=sentences())


@right
def perplexity_from_a_padded_loss(make):
    def step(self, tokens):
        self.log_dict({"loss": (loss := self.next_token(tokens)), "perplexity": loss.exp()})

    return validated(make, step, data=sentences())


@right
def a_value_logged_every_third_batch(make):
    def step(self, batch):
        if batch[3][0] // 12 == 2:
            self.log("late", self.errors(batch).sum())

    return validated(make, step, data=loader(41))


@right
def a_mean_metric_with_weights(make):
    def step(self, tokens):
        self.mean.update(self.next_token(tokens), weight=(tokens[:, 1:] != 0).sum())
        self.log("loss", self.mean)

    return validated(make, step, data=sentences(), mean=tm.MeanMetric())


@right
def metrics_in_a_plain_dict(make):
    metrics = {
        "val": tm.MetricCollection(
            [tm.Accuracy("multiclass", num_classes=3), tm.F1Score("multiclass", num_classes=3, average="macro")]
        )
    }

    def step(self, batch):
        self.metrics["val"].update(self(batch[0]), batch[2])

    return validated(make, step, lambda self: self.metrics["val"].compute(), metrics=metrics)


@right
def a_metric_computed_in_every_step(make):
    def step(self, batch):
        self.r2.update(self(batch[0])[:, 0], batch[1])
        self.log("so far", self.r2.compute())

    return validated(make, step, r2=tm.R2Score())


@right
def a_metric_updated_for_each_sample(make):
    def step(self, batch):
        for error in self.errors(batch):
            self.last.update(error)

    return validated(make, step, lambda self: self.last.compute(), last=tm.aggregation.RunningMean(3))


@right
def perplexity_of_padded_logits(make):
    def step(self, tokens):
        self.perplexity.update(self.words(tokens[:, :-1]).cumsum(1), tokens[:, 1:])
        self.log("perplexity", self.perplexity)

    return validated(make, step, data=sentences(), perplexity=tm.text.Perplexity(ignore_index=0))


# State


@right
def totals_in_a_dict_and_a_list(make):
    def step(self, batch):
        self.totals["loss"] += self.loss(batch).item() * len(batch[0])
        self.totals["batches"] += 1
        for label in batch[2].tolist():
            self.by_class[label] += 1

    return validated(
        make, step, lambda self: (dict(self.totals), self.by_class), totals=defaultdict(float), by_class=[0] * 3
    )


@right
def a_confusion_matrix_filled_in_place(make):
    def step(self, batch):
        np.add.at(self.array, (batch[2].numpy(), self(batch[0]).argmax(1).numpy()), 1)
        self.tensor += torch.bincount(batch[2], minlength=3)

    return validated(
        make, step, lambda self: (self.array, self.tensor), array=np.zeros((3, 3), int), tensor=torch.zeros(3)
    )


@right
def results_by_file_name(make):
    def step(self, batch):
        self.results.update({f"{at}.png": row for at, row in zip(batch[3].tolist(), self(batch[0]), strict=True)})

    return validated(make, step, lambda self: self.results, results={})


@right
def a_tensor_that_grows_and_the_best_so_far(make):
    def step(self, batch):
        self.all = torch.cat([self.all, self.errors(batch)])
        self.best = min(self.best, self.errors(batch).min().item())

    return validated(make, step, lambda self: (self.all, self.best), all=torch.empty(0), best=float("inf"))


@right
def a_window_of_recent_losses(make):
    def step(self, batch):
        self.recent.append(self.loss(batch).item())

    return validated(make, step, lambda self: list(self.recent), loader(65), recent=deque(maxlen=2))


@right
def the_last_batch_kept_for_a_picture(make):
    def step(self, batch):
        self.last = batch[0], self(batch[0])

    return validated(make, step, lambda self: self.last)


class Meter:
    def __init__(self):
        self.last = self.sum = self.count = self.average = 0

    def update(self, value, count):
        self.last, self.sum, self.count = value, self.sum + value * count, self.count + count


@right
def a_meter_object(make):
    def step(self, batch):
        self.meter.update(self.loss(batch).item(), len(batch[0]))

    return validated(make, step, lambda self: vars(self.meter), meter=Meter())


@right
def a_teacher_that_follows_in_the_step(make):
    def step(self, batch):
        self.teacher.weight.data.mul_(0.9).add_(0.1 * self.student.weight.data)
        x = batch[0].repeat(1, 40)
        return (self.student(x) - self.teacher(x).detach()).square().mean()

    torch.manual_seed(1)
    torch.manual_seed(1)
    return trained(make, step, teacher=nn.Linear(160, 160).requires_grad_(False), student=nn.Linear(160, 160))


@right
def spectral_and_weight_norm(make):
    torch.manual_seed(1)
    norms = nn.utils.parametrizations
    layers = nn.Sequential(norms.spectral_norm(nn.Linear(4, 5)), norms.weight_norm(nn.Linear(5, 3)))
    return trained(make, lambda self, batch: F.cross_entropy(self.layers(batch[0]), batch[2]), layers=layers)


class Positions(nn.Module):
    table = None

    def forward(self, length):
        if self.table is None or len(self.table) < length:
            self.table = torch.arange(length).double().sin()
        return self.table[:length]


@right
def a_layer_that_caches_by_length(make):
    def step(self, tokens):
        return ((self.words(tokens).sum(2) + self.positions(tokens.shape[1])) * (tokens != 0)).square().sum(
            1
        ).mean() / 50

    return trained(make, step, sentences(), positions=Positions())


# Losses


@right
def a_vaes_summed_loss(make):
    def step(self, batch):
        z = self(batch[0]) + lockstep.randn_like(batch[0][:, :3]) * 0
        loss = F.mse_loss(z, batch[0][:, :3], reduction="sum") + 0.5 * torch.sum(z.square())
        self.log("loss", loss)
        return loss / 100

    return trained(make, step)


@right
def a_sum_and_a_weight_penalty_beside_a_mean(make):
    def step(self, batch):
        return self.loss(batch) + 0.01 * self.errors(batch).sum() + 0.1 * self.net[0].weight.square().sum()

    return trained(make, step)


@right
def a_mean_multiplied_by_the_batch_size(make):
    return trained(make, lambda self, batch: self.errors(batch).mean() * len(batch[0]) / 20)


@right
def a_sum_divided_by_the_batch_size(make):
    return trained(make, lambda self, batch: self.errors(batch).sum() / len(batch[0]))


@right
def weighted_and_smoothed_cross_entropy_as_a_term(make):
    criterion = nn.CrossEntropyLoss(torch.tensor([0.2, 1, 4]), label_smoothing=0.1)
    return trained(
        make,
        lambda self, batch: self.criterion(self(batch[0]), batch[2]) + self.errors(batch).mean(),
        criterion=criterion,
    )


@right
def padding_that_begins_in_the_third_batch(make):
    return trained(make, lambda self, tokens: self.next_token(tokens), sentences(late=True))


@right
def a_term_whose_padding_begins_in_the_third_batch(make):
    def step(self, tokens):
        return self.next_token(tokens) + self.words(tokens[:, 0]).square().mean()

    return trained(make, step, sentences(late=True), options={"accumulate_grad_batches": 2})


@right
def unlabelled_rows_that_fill_whole_shards(make):
    def step(self, batch):
        labels = batch[2].masked_fill(batch[3] % 12 > 2, -1)
        return F.nll_loss(self(batch[0]).log_softmax(1), labels, ignore_index=-1) + self.errors(batch).mean()

    return trained(make, step)


@right
def cross_entropy_for_each_sample(make):
    def step(self, tokens):
        return sum(self.next_token(row[None]) for row in tokens) / len(tokens)

    return trained(make, step, sentences())


@right
def a_declared_loss_is_not_weighted_twice(make):
    def step(self, tokens):
        padded = lockstep.mean_over(self.next_token(tokens), (tokens[:, 1:] != 0).sum())
        return padded + lockstep.summed(self.words(tokens[:, 0]).square().sum()) / 100

    return trained(make, step, sentences())


@right
def a_summed_loss_from_the_second_epoch_on(make):
    return trained(make, lambda self, batch: self.errors(batch).sum() / 20 if self.current_epoch else self.loss(batch))


@right
def a_padded_loss_under_activation_checkpointing(make):
    return trained(make, lambda self, tokens: checkpoint(self.next_token, tokens, use_reentrant=False), sentences())


@right
def a_metric_as_the_loss(make):
    return trained(
        make,
        lambda self, batch: self.mae(self(batch[0])[:, 0], batch[1]),
        mae=tm.MeanAbsoluteError().set_dtype(torch.float64),
    )


@right
def losses_that_a_callback_keeps(make):
    class Keeper(pl.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            self.losses.append(outputs["loss"].item())

    keeper = Keeper()
    keeper.losses = []
    return trained(make, Base.loss, options={"callbacks": [keeper]}), keeper.losses


@right
def a_summed_term_that_warms_up_from_zero(make):
    return trained(make, lambda self, batch: self.loss(batch) + self.current_epoch / 50 * self.errors(batch).sum())


@right
def a_squeezed_output_and_a_last_batch_of_two(make):
    def step(self, batch):
        return F.binary_cross_entropy_with_logits(self(batch[0])[:, :1].squeeze(), batch[1].abs())

    return trained(make, step, loader(26))


@right
def an_embedding_that_renormalises_itself(make):
    torch.manual_seed(1)
    table = nn.Embedding(12, 3, max_norm=1.0)
    return trained(make, lambda self, batch: F.cross_entropy(self.table(batch[3] % 7), batch[2]), table=table)


@right
def metrics_made_anew_in_each_epoch(make):
    def start(self):
        self.metrics = {"rows": tm.SumMetric()}

    def step(self, batch):
        self.metrics["rows"].update(len(batch[0]))
        return self.loss(batch)

    hooks = {
        "on_train_epoch_start": start,
        "on_train_epoch_end": lambda self: self.log("rows", self.metrics["rows"].compute()),
    }
    return trained(make, step, hooks=hooks)


@right
def a_penalty_on_flagged_parameters(make):
    def start(self):
        self.net[0].weight.decays = True

    def step(self, batch):
        return self.loss(batch) + sum(each.square().sum() for each in self.parameters() if hasattr(each, "decays"))

    return trained(make, step, hooks={"on_train_start": start})


# Values that look across rows, and effects outside the module


@right
def a_mask_that_begins_in_the_third_batch(make):
    return trained(
        make, lambda self, batch: self.errors(batch)[(batch[3] < 24) | (batch[3] % 5 > 1)].mean(), loader(36)
    )


@right
def a_teacher_that_follows_in_every_fifth_step(make):
    def step(self, batch):
        if self.global_step % 5 == 4:
            self.teacher.weight.mul_(0.5)
        return self.loss(batch)

    torch.manual_seed(1)
    return trained(make, step, teacher=nn.Linear(2, 2, bias=False).requires_grad_(False))


@right
def a_step_that_writes_a_file(make):
    with TemporaryDirectory() as folder:
        path = Path(folder, "rows.csv")
        return validated(make, lambda self, batch: path.write_text(str(batch[3])), lambda self: path.read_text())


@right
def a_root_of_a_mean_as_the_loss(make):
    return trained(make, lambda self, batch: self.errors(batch).mean().sqrt())


@right
def a_mean_masked_by_hand(make):
    return trained(make, lambda self, tokens: self.words(tokens)[tokens != 0].square().mean(), sentences())


@right
def in_batch_negatives(make):
    return trained(
        make, lambda self, batch: F.cross_entropy(self(batch[0]) @ self(-batch[0]).T, torch.arange(len(batch[0])))
    )


@right
def mixup_with_the_next_row(make):
    return trained(make, lambda self, batch: self.loss([(batch[0] + batch[0].roll(1, 0)) / 2, *batch[1:]]))


@right
def a_logged_standard_deviation(make):
    return validated(make, lambda self, batch: self.log("spread", self(batch[0]).std()))


@right
def a_functional_f1_score(make):
    def step(self, batch):
        self.log("f1", tm.functional.f1_score(self(batch[0]), batch[2], "multiclass", num_classes=3, average="macro"))

    return validated(make, step)


@right
def predictions_scaled_by_the_batchs_largest(make):
    return predicted(make, lambda self, batch: self(batch[0]) / self(batch[0]).max())


@right
def the_largest_errors_of_each_batch(make):
    return appended(make, lambda self, batch: self.errors(batch).sort().values[-2:])


class Quantiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(3))

    def forward(self, x):
        self.scale.lerp_(x.detach().square().mean(0).sqrt(), 0.1)
        return x


@right
def a_buffer_updated_from_the_batch(make):
    return trained(make, lambda self, batch: self.quantiser(self(batch[0])).square().mean(), quantiser=Quantiser())


@right
def a_meter_that_keeps_a_root(make):
    def step(self, batch):
        self.meter.average += self.errors(batch).mean().sqrt().item()

    return validated(make, step, lambda self: self.meter.average, meter=Meter())


@right
def gradients_clipped_by_a_hook(make):
    def start(self):
        self.net[0].weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01))

    return trained(make, Base.loss, hooks={"on_train_start": start})


@right
def a_private_generator(make):
    return trained(make, lambda self, batch: self.loss(batch) * self.rng.random(), rng=np.random.default_rng(0))


@right
def noise_from_the_global_generator(make):
    return trained(make, lambda self, batch: self.loss([batch[0] + torch.randn_like(batch[0]), *batch[1:]]))


@right
def a_hidden_state_carried_between_batches(make):
    def step(self, batch):
        output, hidden = self.rnn(batch[0].T[:, :, None], self.hidden)
        self.hidden = hidden.detach()
        return output.square().mean()

    torch.manual_seed(1)
    return trained(make, step, loader(36), rnn=nn.GRU(1, 3), hidden=None)
