"""Each rule against the whole, on torch's own samples for its operators and its modules."""

import copy
import warnings
from itertools import islice, product

import pytest
import torch
from engine import one_batch, sharded, weighted_sum
from harness import CPU
from operators import check_all, partitions, report, seed
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from lockstep.sharding.communication.collectives import full_tensor
from lockstep.sharding.mesh import Mesh
from lockstep.sharding.plan_cache import RULES
from lockstep.sharding.rules.layers.per_sample import per_sample
from lockstep.sharding.rules.table import functions, keeping_placement, rule

GROUPS = 4


@pytest.mark.slow
@pytest.mark.parametrize("group", range(GROUPS))
def test_every_operator_gives_the_values_and_gradients_of_the_whole(group):
    by_rule, faults = check_all(group, GROUPS, [CPU])
    assert not faults, "\n".join(faults)
    assert by_rule > 1000


@pytest.mark.slow
def test_the_check_of_one_function_tells_no_rule_from_a_wrong_one_and_a_right_one(monkeypatch, capsys):
    assert not report("matrix_exp")
    assert "has no rule" in capsys.readouterr().out
    for inner_dims, verdict in ((1, "differs"), (2, "has a rule")):
        for function in functions("linalg_matrix_exp matrix_exp"):
            monkeypatch.setitem(RULES, function, None)  # so that it has none again afterwards
        per_sample("linalg_matrix_exp matrix_exp", inner_dims=inner_dims)
        assert report("matrix_exp") == (inner_dims == 2)
        assert verdict in capsys.readouterr().out


def test_a_name_that_matches_no_function_is_refused_where_the_rule_is_declared():
    with pytest.raises(LookupError, match="names sofmax,"):
        rule("softmax sofmax")(print)


def test_functions_that_share_a_rule_get_their_own_constants_and_run_whole_if_the_call_does_not_fit(monkeypatch):
    for function in functions("cumsum cumprod"):
        monkeypatch.setitem(RULES, function, RULES[function])  # so that the real rule comes back afterwards
    seen = []

    @rule("cumsum", label="sum")
    @rule("cumprod", label="product")
    def along_columns(func, input, dim, *, label):
        seen.append(label)
        return keeping_placement(func, input)

    whole = torch.arange(12.0).view(4, 3)
    mesh = Mesh(2, [CPU])
    with one_batch(mesh):
        x = sharded(whole, mesh)
        assert torch.equal(full_tensor(x.cumsum(1)), whole.cumsum(1))
        assert torch.equal(full_tensor(torch.cumprod(x, 1)), whole.cumprod(1))
        assert torch.equal(full_tensor(x.cumsum(0, dtype=torch.float32)), whole.cumsum(0))
    assert seen == ["sum", "product"]


def module_outcome(module, arguments, has_gradients, place=None):
    """`place` is a dimension, a length and a partition. Every argument that is so long there is sharded."""
    module = copy.deepcopy(module)
    leaves = tree_map_only(torch.Tensor, lambda x: x.detach().clone().requires_grad_(x.requires_grad), arguments)
    mesh = Mesh(3 if place and len(place[2]) == 3 else 2, [CPU])

    def given(x):
        return sharded(x, mesh, place[0], place[2]) if place and x.shape[place[0] :][:1] == (place[1],) else x.clone()

    seed(CPU)
    with one_batch(mesh), torch.set_grad_enabled(has_gradients):
        args, kwargs = tree_map_only(torch.Tensor, given, leaves)
        results = [full_tensor(y) for y in tree_leaves(module(*args, **kwargs)) if isinstance(y, torch.Tensor)]
        tracked = [y for y in results if y.requires_grad]
        if tracked:
            sum(map(weighted_sum, tracked)).backward()
    inputs = [x for x in tree_leaves(leaves) if isinstance(x, torch.Tensor)]
    return results, [x.grad for x in (*inputs, *module.parameters())], module.state_dict()


def module_samples(info, training):
    samples = info.module_inputs_func(info, device="cpu", dtype=torch.float64, requires_grad=True, training=training)
    samples = [each for each in samples if each.forward_input is not None]
    for sample in islice(samples, 0, None, max(1, len(samples) // 8)):
        module = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)
        yield module.double().train(training), (sample.forward_input.args, sample.forward_input.kwargs)
    if info.module_cls is nn.TransformerEncoder:
        yield padded_encoder_sample(training)


def padded_encoder_sample(training):
    """None of torch's samples pads at the end alone, and only then does the encoder leave the padding out."""
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
    padding = torch.arange(5) >= torch.tensor([[5], [2], [4], [3]])
    return encoder.double().train(training), ((torch.randn(4, 5, 8).double(),), {"src_key_padding_mask": padding})


@pytest.mark.slow
@pytest.mark.parametrize("training", [True, False])
def test_every_module_gives_the_values_gradients_and_buffers_of_the_whole(training):
    """In eval mode without gradients, since torch's modules then take quicker paths, and only for plain tensors."""
    from torch.testing._internal.common_modules import module_db

    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    compared = 0
    faults = {}
    for info in module_db:
        for module, arguments in module_samples(info, training):
            first = next((x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor)), torch.zeros(()))
            try:
                want = module_outcome(module, arguments, training)
            except RuntimeError:
                continue  # torch itself cannot, in float64 or with these gradients
            for dim, kind in product(range(min(first.ndim, 2)), range(3)):
                length = first.shape[dim]
                if length < 2:
                    continue
                place = (dim, length, partitions(length)[kind])
                compared += 1
                try:
                    found = module_outcome(module, arguments, training, place)
                    torch.testing.assert_close(found, want, equal_nan=True)
                except Exception as error:
                    faults[info.name] = f"{module!s:.100} {first.shape} {place}: {error!r:.200}"
    assert not faults, "\n".join(faults.values())
    assert compared > 1500
