"""The notices of work on the whole batch and of steps that are mostly Python, and that their advice works."""

import io
from contextlib import redirect_stderr
from dataclasses import dataclass
from functools import partial

import pytest
import torch
import transformers as hf
from harness import assert_same, on, stock_trainer
from programs import loader, trained
from scipy.optimize import linear_sum_assignment
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader
from transformers.loss.loss_for_object_detection import HungarianMatcher

import lockstep
from lockstep.sharding.costs import monitor

WHOLE = "is on the whole batch"


def said_by(make, step, data=None, **attributes):
    torch.manual_seed(0)
    attributes = {name: build() for name, build in attributes.items()}
    lockstep.messages._said.clear()
    with redirect_stderr(io.StringIO()) as said:
        weights, _ = trained(make, step, data or loader(48), options={"max_epochs": 1}, **attributes)
    return weights, said.getvalue()


def line_of(function, offset):
    return f":{function.__code__.co_firstlineno + offset}"


def matched(boxes):
    """As DETR's matcher, which compares all samples' boxes with all targets, and then keeps each sample's block."""
    distances = torch.cdist(boxes.flatten(0, 1), boxes.detach().flip(1).flatten(0, 1).cos(), p=1)
    blocks = distances.view(*boxes.shape[:2], -1).split(boxes.shape[1], -1)
    own = [block[at] for at, block in enumerate(blocks)]
    return torch.stack([each[linear_sum_assignment(each.detach().numpy())].mean() for each in own]).mean()


@pytest.fixture(scope="module")
def wide():
    return lambda: nn.Linear(4, 240)


def test_a_matcher_gets_its_line_and_per_shard_ends_the_notice(wide):
    def run(make, match):
        return said_by(make, lambda self, batch: match(self.wide(batch[0]).view(-1, 60, 4)), wide=wide)

    wanted, _ = run(stock_trainer, matched)
    [(weights, said)] = on("dp3", lambda make: run(make, matched))
    assert_same(weights, wanted)
    assert said.count(WHOLE) == 1 and line_of(matched, 2) in said and "through lockstep.per_shard" in said
    [(weights, said)] = on("dp3", lambda make: run(make, lockstep.per_shard(matched)))
    assert_same(weights, wanted)
    assert WHOLE not in said and "cannot run" not in said


def test_targets_in_a_list_get_the_advice_of_per_shard(monkeypatch):
    """DETR's own matcher, with a dict of labels for each picture."""
    backbone = hf.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], out_features=["stage1"])
    widths = {"d_model": 8, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "encoder_layers": 1, "decoder_layers": 1}
    heads = {"encoder_attention_heads": 1, "decoder_attention_heads": 1}
    config = hf.DetrConfig(backbone_config=backbone, num_labels=3, num_queries=100, **widths, **heads)

    def collate(indices):
        labels = [{"class_labels": torch.arange(40) % 3, "boxes": torch.rand(40, 4) / 2 + 0.2} for _ in indices]
        return hf.BatchFeature({"pixel_values": torch.rand(len(indices), 3, 16, 16), "labels": labels})

    def run(make):
        data = DataLoader(range(48), 12, collate_fn=collate)
        detr = partial(hf.DetrForObjectDetection, config)
        return said_by(partial(make, precision="32-true"), lambda self, batch: self.detr(**batch).loss, data, detr=detr)

    [(_, said)] = on("dp3", run)
    assert "loss_for_object_detection.py" in said and "through lockstep.per_shard" in said, said
    monkeypatch.setattr(HungarianMatcher, "forward", lockstep.per_shard(HungarianMatcher.forward))
    [(_, said)] = on("dp3", run)
    assert WHOLE not in said and "cannot run" not in said, said


def test_a_small_gather_is_blamed_for_the_work_that_follows_it():
    def step(self, batch):
        rows = torch.linalg.qr(self(batch[0]))[0]
        return (rows[:, :1, None] * torch.arange(50_000)).sin().mean()

    [(_, said)] = on("dp2", lambda make: said_by(make, step))
    assert line_of(step, 1) in said


def test_weights_that_are_repeated_for_each_sample_get_their_line(wide):
    """As DeBERTa's relative positions. Nothing is gathered until the backward pass."""

    def step(self, batch):
        keys = self.wide.weight.repeat(len(batch[0]), 100, 1)
        return torch.bmm(keys, batch[0][:, :, None]).mean()

    [(_, said)] = on("dp2", lambda make: said_by(make, step, wide=wide))
    assert line_of(step, 2) in said


def test_a_contrastive_loss_on_small_embeddings_is_not_worth_a_notice():
    def step(self, batch):
        z = self.wide(batch[0]).view(len(batch[0]), 3, -1).sin().mean(2)
        return F.cross_entropy(z @ z.T, torch.arange(len(z)))

    [(_, said)] = on("dp2", lambda make: said_by(make, step, wide=lambda: nn.Linear(4, 90_000)))
    assert WHOLE not in said


@dataclass
class Graph:
    nodes: torch.Tensor
    edges: torch.Tensor
    owners: torch.Tensor


def graphs(collate):
    generator = torch.Generator().manual_seed(0)
    sizes = [200 + at for at in range(48)]
    samples = [
        (torch.randn(size, 4, generator=generator).double(), torch.randint(size, (2, 900), generator=generator))
        for size in sizes
    ]
    return DataLoader(samples, 12, collate_fn=collate)


def joined(samples):
    nodes, edges = zip(*samples, strict=True)
    sizes = torch.tensor([len(each) for each in nodes])
    edges = [each + start for each, start in zip(edges, sizes.cumsum(0) - sizes, strict=True)]
    return Graph(torch.cat(nodes), torch.cat(edges, 1), torch.arange(len(nodes)).repeat_interleave(sizes))


def scores(self, graph):
    hidden = self.wide(graph.nodes)
    hidden = hidden.index_add(0, graph.edges[0], hidden[graph.edges[1]]).tanh()
    return hidden.new_zeros(int(graph.owners[-1]) + 1, hidden.shape[1]).index_add(0, graph.owners, hidden).mean(1)


def test_a_batch_of_graphs_gets_advice_that_works(wide):
    def as_it_comes(make):
        return said_by(make, lambda self, graph: scores(self, graph).square().mean() / 999, graphs(joined), wide=wide)

    def as_advised(make):
        score = lockstep.per_shard(lambda self, samples: scores(self, joined(samples)))
        return said_by(make, lambda self, samples: score(self, samples).square().mean() / 999, graphs(list), wide=wide)

    wanted, _ = as_it_comes(stock_trainer)
    (weights, said), (advised, said_then) = on("ddp2", lambda make: (as_it_comes(make), as_advised(make)))[0]
    assert_same((weights, advised), (wanted, wanted))
    assert line_of(scores, 1) in said and "return the list of samples" in said, said
    assert WHOLE not in said_then and "cannot run" not in said_then


@pytest.mark.parametrize(
    ("seconds", "backend", "notices"), [(60.0, None, 1), (0.0, None, 0), (60.0, "eager", 0)], ids=str
)
def test_a_step_of_many_small_calls_is_told_of_compile_once(seconds, backend, notices, monkeypatch):
    """The limit on a call's time is set so that the machine's speed has no say."""

    def step(self, batch):
        x = self(batch[0])
        for _ in range(monitor.LEAST_CALLS):
            x = x.sin()
        return (torch.compile(torch.cos, backend=backend) if backend else torch.cos)(x).mean()

    monkeypatch.setattr(monitor, "PYTHON_SECONDS", seconds)
    [(_, said)] = on("dp2", lambda make: said_by(make, step, loader(30 * 4, 4)))
    assert said.count("compile=true would help") == notices
