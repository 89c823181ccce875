"""`torch.compile` on batches that are cut: the backend gets the work on the parts, and the result is one device's."""

from functools import partial

import pytest
import pytorch_lightning as pl
import torch
import transformers as hf
from harness import CPU, QUIET, assert_same, on
from programs import Base, loader, model, trained
from torch import nn
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.variables.builder import VariableBuilder
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import lockstep

STEPS = {}


def step(function):
    STEPS[function.__name__] = function


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


@step
def layers_and_a_loss(self, batch):
    return self.loss(batch)


@step
def across_rows(self, batch):
    z = F.normalize(self.norm(self(batch[0])))
    return F.cross_entropy(z @ z.T, torch.arange(len(z))) + (z - z.mean(0)).square().max()


@step
def dropout_and_noise(self, batch):
    hidden = F.dropout(self(batch[0] + torch.randn_like(batch[0])).T, 0.3).T
    return F.cross_entropy(hidden + self(torch.randn(len(hidden), 4)), batch[2])


@step
def graph_breaks(self, batch):
    hidden = self(batch[0])
    if hidden.sum().item() > 0:
        hidden = hidden * 2
    self.log("kept", lockstep.gather_rows(hidden).mean())
    return hidden[batch[2] != 1].square().mean()


@step
def writes_through_views(self, batch):
    hidden = self(batch[0])
    first, scale = hidden[:, 0], self.words.weight[0, :3] * 2
    part = scale[:2]
    torch._dynamo.graph_break()
    first.mul_(3)
    part.add_(1)
    later = hidden.t()
    mean = hidden.mean()
    later[1] += mean
    return F.cross_entropy(hidden * scale, batch[2])


@step
def a_weight_on_rows_and_in_a_penalty(self, batch):
    scale = self.words.weight[0, :3].exp()
    return (self(batch[0]) * scale).square().mean() + scale.sum()


@step
def modes_a_custom_function_and_a_checkpoint(self, batch):
    with torch.no_grad():
        target = self(batch[0].flip(1)).softmax(1)
    return F.cross_entropy(Reversed.apply(checkpoint(self.net, batch[0], use_reentrant=False)) * 2, target)


def fitted(function, backend, make, data=None, **options):
    """The weights, and the shapes of the first layer's inputs that the backend was given."""
    shapes = set()

    def noting(graph, inputs):
        shapes.update(tuple(x.shape) for x in inputs if type(x) is torch.Tensor and x.shape[1:] == (4,))
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    torch.compiler.reset()
    function = torch.compile(function, backend=noting) if backend else function
    module = model({"training_step": lambda self, batch, _: function(self, batch)}, {"norm": nn.BatchNorm1d(3)})
    make(**options).fit(module, data or loader(38, 14))
    return module.state_dict(), shapes


@pytest.fixture(scope="module")
def on_ranks():
    return on("ddp2", lambda make: {name: fitted(function, "aot_eager", make) for name, function in STEPS.items()})


@pytest.mark.slow
@pytest.mark.parametrize("name", STEPS)
def test_a_compiled_step_gives_one_devices_weights(name, on_ranks):
    [(wanted, _)] = on("dp1", partial(fitted, STEPS[name], None))
    for weights, shapes in (*on("dp2", partial(fitted, STEPS[name], "aot_eager")), *(rank[name] for rank in on_ranks)):
        assert_same(weights, wanted)
        assert {(7, 4), (5, 4)} <= shapes  # a device's rows of the full batches, and of the last


def test_one_row_or_none_on_a_device():
    run = partial(fitted, STEPS["across_rows"], data=loader(5, 3))
    [(weights, shapes)], [(wanted, _)] = on("dp3", partial(run, "eager")), on("dp1", partial(run, None))
    assert_same(weights, wanted)
    assert (1, 4) in shapes


@pytest.mark.slow
def test_inductor_draws_what_eager_code_draws_on_any_layout():
    def run(make, backend="inductor"):
        return fitted(STEPS["dropout_and_noise"], backend, make, loader(24, 12))

    [(wanted, _)] = on("dp1", partial(run, backend=None))
    for weights, shapes in (*on("ddp2", run), *on("dp1", run)):
        assert_same(weights, wanted)
        assert shapes


@pytest.mark.slow
def test_under_fsdp():
    def sliced():
        strategy = lockstep.FSDPStrategy(blocks=[], seed=0, parallel_devices=[CPU] * 2)
        return pl.Trainer(strategy=strategy, precision="64-true", max_epochs=2, **QUIET)

    [(wanted, _)] = on("dp1", partial(fitted, STEPS["across_rows"], None))
    for weights, shapes in on("ddp2", lambda _: fitted(STEPS["across_rows"], "aot_eager", sliced)):
        assert_same(weights, wanted)
        assert (7, 4) in shapes


def test_pinned_shards_stay_bit_for_bit_by_running_eagerly():
    [(_, shapes)] = on("dp2", partial(fitted, Base.loss, "eager", shards=4, deterministic=True))
    assert not shapes


SIZES = {"vocab_size": 9, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "use_cache": False}
LANGUAGE_MODELS = {
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**SIZES)),
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, intermediate_size=16, num_key_value_heads=1)),
}


def language_model(make, name, backend, lengths):
    """The weights, and for each batch how many graphs the backend had got by then, and how often those had run."""
    compiled, runs, marks = [], [], []

    def noting(graph, inputs):
        compiled.append(function := torch._dynamo.lookup_backend(backend)(graph, inputs))
        return lambda *arguments: runs.append(None) or function(*arguments)

    def loss(self, batch):
        ids, mask = batch
        result = self.lm(ids, attention_mask=mask, labels=ids.masked_fill(~mask, -100)).loss
        marks.append((len(compiled), len(runs)))
        return result

    torch.compiler.reset()
    torch.manual_seed(0)
    lm = LANGUAGE_MODELS[name]()
    if backend:
        lm.compile(backend=noting)
    rows = [(torch.randint(9, (n,)), torch.arange(n) < n - row % 2) for n in lengths for row in range(6)]
    return trained(make, loss, DataLoader(rows, 6), options={"max_epochs": 1}, lm=lm)[0], marks


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "name"), [("dp2", "gpt2"), ("ddp2", "llama")])
def test_code_stays_compiled_while_the_length_varies(layout, name):
    lengths = [*range(7, 23), 3, 2, 30]
    [(wanted, _)] = on("dp1", lambda make: language_model(make, name, None, lengths))
    for weights, marks in on(layout, lambda make: language_model(make, name, "aot_eager", lengths)):
        assert_same(weights, wanted)
        graphs, runs = torch.tensor(marks)[5:16].diff(dim=0).T.tolist()
        assert not any(graphs)
        assert len(set(runs)) == 1 and runs[0] > 0


def test_a_branch_on_a_length_is_not_taken_for_other_lengths():
    def loss(self, ids):
        hidden = self.words(ids).flatten(0, 1)
        return hidden[: ids.shape[1] // 2].sum() / 99 + hidden.view(len(ids), -1)[:, 20:60].square().mean()

    rows = [torch.arange(length) % 9 for length in (5, 4, 3, 6, 7, 8, 9, 4) for _ in range(6)]
    [(weights, _)], [(wanted, _)] = (
        on(layout, partial(fitted, loss, backend, data=DataLoader(rows, 6), max_epochs=1))
        for layout, backend in (("dp2", "eager"), ("dp1", None))
    )
    assert_same(weights, wanted)


@pytest.mark.parametrize("backend", [None, "eager"])
def test_dynamo_is_patched_only_while_a_run_compiles(backend):
    def state():
        listeners = torch._dynamo.callback_handler.start_callbacks
        return OutputGraph.call_user_compiler, dict(VariableBuilder._type_dispatch()), len(listeners)

    torch.compiler.reset()
    before, during = state(), []
    loss = torch.compile(Base.loss, backend=backend) if backend else Base.loss
    on("dp2", lambda make: trained(make, lambda self, batch: (loss(self, batch), during.append(state()))[0]))
    assert (during[-1][:2] == before[:2]) == (backend is None)
    assert state() == before
