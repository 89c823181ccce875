"""The rehearsal finds the rules, cries no wolf, and leaves no trace."""

import random

import pytest
import pytorch_lightning as pl
import torch
from harness import CPU, assert_same, on, start_ranks, stock_trainer
from programs import RIGHT, TOLD, Base, assert_alike, loader, sentences, with_findings
from subjects import Lines, Toy
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import lockstep
from lockstep.batches.shards import Batch, Shard, cut
from lockstep.distributed.group import Group
from lockstep.distributed.watchdog import Watchdog
from lockstep.engine.executor import Executor, Options
from lockstep.engine.findings import Findings
from lockstep.engine.steps import Step

JOINABLE = [
    *(lambda x: x, lambda x: x.T, lambda x: x.flatten(), lambda x: x[x > 0.5], lambda x: x.argmax(1).tolist()),
    *(lambda x: x.sum(), lambda x: x.sum(0).numpy(), lambda x: int((x > 1).sum()), lambda x: x.T @ x, len),
    *(
        lambda x: x.mean().item(),
        lambda x: x.mean(0),
        lambda x: x.max(),
        lambda x: x.amin(0),
        lambda x: 3,
        lambda x: "val",
    ),
    *(
        lambda x: [row for row in x if row[0] > 0],
        lambda x: bool((x > 2).any()),
        lambda x: x.argmax(1).bincount(minlength=3),
    ),
]
NOT_JOINABLE = [
    *(lambda x: x.square().mean().sqrt(), lambda x: x[x > -1].mean(), lambda x: x.median(), lambda x: x - x.mean(0)),
    *(
        lambda x: x @ x.T,
        lambda x: x[:, 0].argmax(),
        lambda x: x.cumsum(0),
        lambda x: x.sum() + x.mean(),
        lambda x: x.std(),
    ),
]


def random_step(choose, leaves, depth=2):
    if depth == 0 or choose.random() < 0.3:
        return choose.choice(leaves)
    parts, kind = (
        [random_step(choose, leaves, depth - 1) for _ in range(choose.randint(1, 3))],
        choose.choice([list, tuple, dict]),
    )
    if kind is dict:
        return lambda x: {f"key {at}": part(x) for at, part in enumerate(parts)}
    return lambda x: kind(part(x) for part in parts)


class Plain(nn.Module):
    """The engine needs no Lightning."""

    def __init__(self, function):
        super().__init__()
        self.function, self.seen, self.weight = function, [], nn.Parameter(torch.ones(1, dtype=torch.float64))

    def step(self, x):
        self.seen.append(self.function(x))
        return self.function(x)


def batch_of(x, count):
    indices = cut(list(range(len(x))), count)
    shards = [Shard(at, own, x[own]) for at, own in enumerate(indices) if own]
    return Batch(
        indices, shards, None, lambda ranges: [Shard(at, list(own), x[list(own)]) for at, own in enumerate(ranges)]
    )


@pytest.mark.parametrize("joinable", [True, False])
def test_no_random_step_is_both_wrong_and_unreported(joinable):
    wrong = 0
    for seed in range(100):
        choose, generator, warnings = random.Random(seed), torch.Generator().manual_seed(seed), []
        module = Plain(random_step(choose, JOINABLE if joinable else JOINABLE + NOT_JOINABLE))
        engine = Executor(module, [CPU], Group(), Watchdog(Group(), None), Findings(warnings), Options())
        rows, count = choose.randint(4, 40), choose.randint(2, 5)
        batches = torch.randn(4 * rows + choose.randrange(rows), 3, generator=generator, dtype=torch.float64).split(
            rows
        )
        outputs = [engine.run(Step("step"), batch_of(x, count)).output for x in batches]
        try:
            assert_alike([outputs, module.seen], [[module.function(x) for x in batches]] * 2)
        except AssertionError as error:
            wrong += 1
            assert warnings, f"seed {seed}: {error}"
        assert not (joinable and warnings), f"seed {seed}: {warnings}"
    assert (wrong == 0) == joinable


class Counting(Base):
    calls = None  # a global, in effect

    def training_step(self, batch, batch_idx):
        Counting.calls.append(len(batch[0]))
        return self.loss(batch)


@pytest.mark.parametrize(
    ("layout", "rehearse", "extra"), [("dp1", True, []), ("dp2", False, []), ("dp2", True, [2, 2, 4, 4, 6, 6])]
)
def test_it_costs_three_small_steps_on_two_batches_and_only_when_cut(layout, rehearse, extra):
    Counting.calls = []
    on(layout, lambda make: make(strategy_options={"rehearse": rehearse}).fit(Counting(), loader(48)))
    assert sorted(Counting.calls) == sorted(extra + ([12] * 8 if layout == "dp1" else [6] * 16))


def test_it_changes_no_bit_of_a_run():
    def run(rehearse):
        torch.manual_seed(0)
        model = Toy()
        trainer = on("dp2", lambda make: make(shards=3, precision="32-true", strategy_options={"rehearse": rehearse}))[
            0
        ]
        trainer.fit(model, Lines(batch_size=10))
        return model.state_dict(), dict(trainer.callback_metrics), model.worst.compute()

    assert_same(run(True), run(False), 0)


def test_a_summed_loss_is_found_among_uniform_draws():
    class Diffusion(Base):
        def training_step(self, batch, batch_idx):
            steps = torch.randint(1, 9, (len(batch[0]), 1))
            return self.declare((self(batch[0] * steps / 9 + torch.rand_like(batch[0])).square()).sum()) / 100

    models = Diffusion(declare=lambda loss: loss), Diffusion(declare=lockstep.summed)
    for model in models:
        on("dp2", lambda make, model=model: make(shards=3, strategy_options={"strict": True}).fit(model, loader()))
    assert_same(*(model.state_dict() for model in models))


def test_without_it_a_changed_attribute_is_named():
    [(_, findings)] = on("dp2", lambda make: with_findings(RIGHT["a_window_of_recent_losses"], make, rehearse=False))
    assert "self.recent" in findings[0]


def test_with_pinned_shards_a_warning_becomes_a_notice_of_one_line(capsys):
    program = TOLD["in_batch_negatives"][0]
    [(_, findings)] = on(
        "dp2", lambda make: with_findings(program, lambda **options: make(shards=3, **options), strict=True)
    )
    (line,) = capsys.readouterr().err.splitlines()
    assert findings == []
    assert line.startswith("The loss of training_step depends on the number of shards")


def test_a_buffer_that_begins_to_change_late_inside_a_layer_is_named():
    class Late(Base):
        def training_step(self, batch, batch_idx):
            if self.global_step > 3:
                self.net.count += len(batch[0])
            return self.loss(batch)

    model, trainer = Late(), on("dp2", lambda make: make())[0]
    model.net.register_buffer("count", torch.zeros(()))
    trainer.fit(model, loader())
    (finding,) = trainer.strategy.findings
    assert finding.startswith("self.net.count was changed by training_step")


def test_what_ddp_cannot_make_right_is_told_on_every_rank(tmp_path):
    class Gathering(Base):
        def validation_step(self, batch, batch_idx):
            self.seen.append(batch[1])

        def on_validation_batch_end(self, outputs, batch, batch_idx):
            self.rows += len(batch[0])

        def on_validation_epoch_end(self):
            self.all_gather(torch.cat(self.seen))

    def run(make_trainer, **options):
        trainer = make_trainer(strategy_options=options)
        trainer.validate(Gathering(seen=[], rows=0), loader(), verbose=False)
        return [text.partition(",")[0] for text in trainer.strategy.findings]

    wanted = [
        "self.rows is changed by on_validation_batch_end",
        "all_gather outside a step got the same values from all 2 ranks",
    ]
    assert on("ddp2", run) == [wanted] * 2
    start_ranks(2, lambda make: run(make, strict=True), tmp_path).refuses("self.rows", "strict=true")


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("layout", ["dp1", "dp2"])
def test_keyed_noise_is_drawn_again_under_activation_checkpointing(layout, reentrant):
    class Noisy(Base):
        def training_step(self, batch, batch_idx):
            hidden = self.net[0](batch[0])
            for _ in range(2):
                hidden = self.through(lambda x: (x * lockstep.randn_like(x) + lockstep.randn_like(x)).tanh(), hidden)
            return F.cross_entropy(self.net[2](hidden + lockstep.randn_like(hidden)), batch[2])

    def fit(layout, through):
        model = Noisy(through=through)
        on(layout, lambda make: make(strategy_options={"strict": True}).fit(model, loader()))
        return model.state_dict()

    assert_same(
        fit(layout, lambda *call: checkpoint(*call, use_reentrant=reentrant)), fit("dp1", lambda step, x: step(x))
    )


class Greedy(Base):
    def training_step(self, batch, batch_idx):
        self.log("rows", float(len(batch[0])), on_epoch=True, reduce_fx="sum")
        loss = self.loss([lockstep.gather_rows(each) for each in batch] if self.meets else batch)
        if len(batch[0]) > self.most and self.global_step > 0:
            raise torch.OutOfMemoryError
        return loss


@pytest.mark.parametrize("layout", ["dp1", "ddp2"])
def test_shards_auto_cuts_finer_until_a_step_fits(layout):
    def run(make_trainer, most=2, **options):
        model, trainer = Greedy(most=most, meets=False), make_trainer(shards="auto", **options)
        trainer.fit(model, loader())
        return (
            model.state_dict(),
            trainer.callback_metrics["rows_epoch"].item(),
            getattr(trainer.strategy, "shard_count", 8),
        )

    assert_same(on(layout, run)[-1], run(stock_trainer, most=99))


def test_shards_auto_says_when_more_shards_cannot_help():
    with pytest.raises(lockstep.UsageError, match="more shards would not help"):
        on("dp2", lambda make: make(shards="auto").fit(Greedy(most=2, meets=True), loader()))


def test_a_rehearsal_that_does_not_fit_in_memory_is_left_out(capsys):
    class Tight(Base):
        def training_step(self, batch, batch_idx):
            if len(batch[0]) > 2:
                raise torch.OutOfMemoryError
            return self.loss(batch)

    model, wanted = Tight(), Counting()
    Counting.calls = []
    on("dp2", lambda make: make().fit(model, loader(12, 4)))
    stock_trainer().fit(wanted, loader(12, 4))
    assert_same(model.state_dict(), wanted.state_dict())
    assert capsys.readouterr().err.count("not enough memory to rehearse") == 1


class Library(pl.LightningModule):
    def __init__(self, name, dropout):
        import torchvision
        import transformers

        super().__init__()
        torch.manual_seed(0)
        if name == "resnet":
            self.net = torchvision.models.resnet18(num_classes=5)
        else:
            rates = {} if dropout else dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
            self.net = transformers.GPT2LMHeadModel(
                transformers.GPT2Config(vocab_size=9, n_embd=32, n_layer=2, n_head=2, **rates)
            )
        self.name, self.draws = name, dropout

    def training_step(self, batch, batch_idx):
        if self.name == "resnet":
            loss = F.cross_entropy(self.net(batch[0] * (torch.rand_like(batch[0]) if self.draws else 1)), batch[1])
        else:
            loss = self.net(batch, attention_mask=batch != 0, labels=batch.masked_fill(batch == 0, -100)).loss
        self.log("loss", loss)
        return loss

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("name", ["resnet", "gpt"])
def test_library_models_raise_no_false_alarm(name, pinned, precision, capsys):
    generator = torch.Generator().manual_seed(0)
    pictures = DataLoader([(torch.randn(3, 32, 32, generator=generator), at % 5) for at in range(24)], 8)
    data = pictures if name == "resnet" else sentences()
    options = {
        "precision": precision,
        "sync_batchnorm": not pinned,
        "max_epochs": 1,
        "strategy_options": {"strict": True},
    }
    on("dp2", lambda make: make(shards=2 if pinned else None, **options).fit(Library(name, pinned), data, data))
    assert "depends on" not in capsys.readouterr().err
