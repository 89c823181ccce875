"""The example in Note [Rules and plans], and that the engine leaves torch as it found it."""

import re
import textwrap
from collections.abc import Callable

import torch
from engine import one_batch, sharded, weighted_sum
from torch.nn import functional as F

from lockstep.sharding import plans
from lockstep.sharding.draws import rnn_dropout
from lockstep.sharding.mesh import Mesh
from lockstep.sharding.plan_cache import RULES
from lockstep.sharding.rules.table import rule

CPU = torch.device("cpu")


def test_the_example_of_a_rule_does_what_its_note_says(monkeypatch):
    [example] = re.findall(r"^    @rule.*?\n\n", plans.__doc__, re.MULTILINE | re.DOTALL)
    namespace = vars(plans) | {"rule": rule, "Callable": Callable}
    monkeypatch.delitem(RULES, F.linear)
    exec(textwrap.dedent(example), namespace)
    assert RULES[F.linear].func is namespace["linear"]

    x = torch.randn(8, 3)
    weight = torch.randn(5, 3, requires_grad=True)
    expected = F.linear(x, weight)
    with one_batch(Mesh(2, [CPU])) as mesh:
        y = F.linear(sharded(x, mesh), weight)
        assert [shard.shape for shard in y.local_shards] == [(4, 5), (4, 5)]
        assert mesh.batch.gathered == 0
        gradients = torch.autograd.grad(weighted_sum(y), weight)
        split_features = F.linear(sharded(x, mesh, dim=1), weight)
    torch.testing.assert_close(y, expected)
    torch.testing.assert_close(split_features, expected)
    torch.testing.assert_close(gradients, torch.autograd.grad(weighted_sum(expected), weight))


def test_graphs_show_their_source_lines_again_after_a_batch_that_was_traced():
    with one_batch(Mesh(2, [CPU])) as mesh:
        torch.jit.trace(lambda x: x.sin(), sharded(torch.ones(4, 2), mesh))
        assert not torch.Graph.global_print_source_ranges
    assert torch.Graph.global_print_source_ranges


def test_rnn_functions_are_replaced_until_the_outermost_context_ends():
    with rnn_dropout.in_layers():
        with rnn_dropout.in_layers():
            pass
        assert torch._VF.lstm is not torch.lstm
    assert torch._VF.lstm is torch.lstm
