"""Rows that are picked, looped over or put back stay with their shards, and give one device's values and gradients."""

import pytest
import torch
import transformers as hf
from engine import one_batch, sharded, weighted_sum
from harness import CPU, assert_same, on
from torch.nn import functional as F
from torchvision.models import detection

from lockstep.distributed import group
from lockstep.sharding.communication.collectives import full_tensor
from lockstep.sharding.mesh import Mesh
from lockstep.sharding.splitting import layers_of, splitting_at

ROWS = 7
SHAPE = (7, 64, 80)
ORDER = torch.tensor([4, 0, 6, 2, 2, 5, 1, 3])
SHUFFLE = torch.tensor([4, 0, 6, 2, 5, 1, 3])
USES = {}


def use(function):
    USES[function.__name__] = function


@use
def a_loop_that_is_stacked(x):
    return torch.stack([row.softmax(0) * at for at, row in enumerate(x)])


@use
def a_loop_of_sums(x):
    return sum(x[at].square().sum() / (at + 1) for at in range(len(x)))


@use
def ragged_results_end_to_end(x):
    return torch.cat([row[row[:, 0] > 0].tanh() for row in x])


@use
def part_of_a_row(x):
    return x[-2, 3:9].exp().mean() + x[0, :, 1].sum()


@use
def a_write_through_a_row(x):
    x = x * 2
    x[3].mul_(3)
    x[5, 1:] = 0
    return x.sin()


@use
def rows_by_position(x):
    return x[ORDER].sin() + x.index_select(0, ORDER.flip(0)).mean()


@use
def one_entry_of_each_row(x):
    return x[torch.arange(ROWS), SHUFFLE].exp()


@use
def sorted_and_put_back(x):
    result = torch.zeros(x.shape, dtype=x.dtype)
    result[SHUFFLE] = x[SHUFFLE].cumsum(1)
    return result * x


@use
def added_by_position(x):
    return torch.zeros_like(x).index_add_(0, ORDER, x[ORDER].sin())


@use
def ctc(x):
    lengths = torch.tensor([3, 1, 4, 1, 5, 2, 6])
    targets = torch.arange(int(lengths.sum())) % 79 + 1
    return F.ctc_loss(x.log_softmax(2).transpose(0, 1), targets, 64 - lengths, lengths)


def results(function, mesh=None):
    """The value and the gradient, and how many elements were gathered for the value."""
    x = torch.randn(SHAPE, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).requires_grad_()
    if mesh is None:
        value = function(x)
        return value.detach(), torch.autograd.grad(weighted_sum(value), x)[0]
    with one_batch(mesh):
        rows = sharded(x, mesh)
        before = mesh.batch.gathered
        value = function(rows)
        gathered = mesh.batch.gathered - before
        return (full_tensor(value).detach(), torch.autograd.grad(weighted_sum(value), x)[0]), gathered


@pytest.fixture(scope="module")
def on_ranks():
    return on("ddp3", lambda _: {name: results(each, Mesh(3, [CPU], group.current)) for name, each in USES.items()})


@pytest.mark.parametrize("name", USES)
def test_it_is_one_devices_and_gathers_less_than_a_row(name, on_ranks):
    wanted = results(USES[name])
    in_one_process = [results(USES[name], Mesh(count, [CPU])) for count in (2, 5)]
    for found, gathered in (*in_one_process, *(rank[name] for rank in on_ranks)):
        assert_same(found, wanted)
        assert gathered < torch.Size(SHAPE[1:]).numel()


def experts(implementation):
    sizes = dict(vocab_size=50, hidden_size=32, num_hidden_layers=2, num_attention_heads=2, intermediate_size=64)
    config = hf.MixtralConfig(**sizes, num_key_value_heads=2, experts_implementation=implementation)
    ids = torch.randint(50, (6, 96))
    return hf.MixtralForCausalLM(config), ids, lambda net, ids: net(ids, labels=ids).loss


def detector(make, **options):
    backbone = torch.nn.Conv2d(3, 32, 4, 4)
    backbone.out_channels = 32
    anchors = {options.pop("anchors"): detection.rpn.AnchorGenerator(((16, 32),), ((0.5, 1, 2),))}
    net = make(backbone, 5, min_size=128, max_size=128, **anchors, **options).double()
    masks = torch.zeros(1, 128, 128, dtype=torch.uint8)
    masks[:, 10:30, 12:38] = 1
    boxes = torch.tensor([[8.0, 8, 40, 40]], dtype=torch.float64)
    targets = [{"boxes": boxes + 9 * at, "labels": torch.tensor([1 + at]), "masks": masks} for at in range(4)]
    return net, torch.rand(4, 3, 128, 128).double(), lambda net, pictures: sum(net(list(pictures), targets).values())


FEW = {"anchors": "rpn_anchor_generator", "box_batch_size_per_image": 16, "rpn_post_nms_top_n_train": 50}
MODELS = {
    "Mixtral with grouped products": lambda: experts("grouped_mm"),
    "Mixtral with a loop": lambda: experts("eager"),
    "RetinaNet": lambda: detector(detection.RetinaNet, anchors="anchor_generator"),
    "Mask R-CNN": lambda: detector(detection.MaskRCNN, **FEW),
}


def gradients(name, mesh=None):
    torch.manual_seed(0)
    net, batch, loss = MODELS[name]()
    weights = list(net.parameters())
    if mesh is None:
        return torch.autograd.grad(loss(net, batch), weights, materialize_grads=True)
    mesh.batch.rows = len(batch)
    with one_batch(mesh), splitting_at(layers_of(net)):
        return torch.autograd.grad(loss(net, sharded(batch, mesh)), weights, materialize_grads=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_model_that_picks_rows_gets_one_devices_gradients(name):
    wanted = gradients(name)
    for found in (
        gradients(name, Mesh(3, [CPU])),
        *on("ddp2", lambda _: gradients(name, Mesh(2, [CPU], group.current))),
    ):
        assert_same(found, wanted, 1e-6 if "Mixtral" in name else 1e-9)  # grouped products have no float64
