"""Each rule against the whole, on torch's own samples for its operators."""

import warnings
from itertools import islice, product

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from lockstep.sharding import collectives, fallback, steps, strides
from lockstep.sharding.mesh import Mesh
from lockstep.sharding.tensor import Sharded, from_local

CPU = torch.device("cpu")
GROUPS = 4
run_replicated = fallback.run_replicated
# Their results are uninitialised memory, or depend on where a sample lies in its storage.
UNDEFINED = ("empty", "new_empty", "resize", "as_strided", "jiterator")


def cuts(length):
    """Uneven parts; a part of one row and one of none; and parts that take turns."""
    return [(length - length // 2, length // 2), (1, 0, length - 1), (1, length // 2, length - length // 2 - 1, 0)]


def scatter(x, axis, runs):
    mesh = Mesh(3 if len(runs) == 3 else 2, [CPU])
    cut = mesh.partition(runs)
    order = strides.order_of(x.stride())
    return mesh, from_local([part.clone() for part in collectives.scatter(x, axis, cut)], axis, cut, order)


def outcome(op, arguments, place=None):
    """The results, and the gradients of a weighted sum of them. `place` says which argument is cut, and how."""
    leaves = tree_map_only(torch.Tensor, lambda x: x.detach().clone().requires_grad_(x.requires_grad), arguments)
    inputs = [x for x in tree_leaves(leaves) if isinstance(x, torch.Tensor)]
    mesh, target, replacement = Mesh(2, [CPU]), None, None
    if place:
        target = inputs[place[0]]
        mesh, replacement = scatter(target, *place[1:])
    first, args, kwargs = tree_map_only(torch.Tensor, lambda x: replacement if x is target else x.clone(), leaves)
    torch.manual_seed(0)
    with steps.stepping(mesh):
        results = op(first, *args, **kwargs)
        results = tree_map_only(Sharded, collectives.full_tensor, results)
        tracked = [y for y in tree_leaves(results) if isinstance(y, torch.Tensor) and y.requires_grad]
        tracked = [y for y in tracked if y.layout == torch.strided and y.is_floating_point()]
        wanted = [x for x in inputs if x.requires_grad]
        loss = sum((y * torch.arange(y.numel()).cos().view(y.shape)).sum() for y in tracked)
        gradients = torch.autograd.grad(loss, wanted, materialize_grads=True) if tracked else ()
    return results, gradients


def check(op, samples, monkeypatch):
    """Returns how many calls ran by rules alone, and the faults."""
    by_rule, faults = 0, []
    for sample in samples:
        arguments = (sample.input, sample.args, sample.kwargs)
        tensors = [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor)]
        if any(x.layout != torch.strided for x in tensors):
            continue
        try:
            want = outcome(op, arguments)
        except (RuntimeError, NotImplementedError):
            continue  # torch has no gradient for it
        for at, x in enumerate(tensors[:3]):
            for axis, kind in product(range(x.ndim), range(3)):
                if x.shape[axis] < 2:
                    continue
                wholes = []
                monkeypatch.setattr(
                    fallback, "run_replicated", lambda *a, seen=wholes: seen.append(1) or run_replicated(*a)
                )
                place = (at, axis, cuts(x.shape[axis])[kind])
                try:
                    torch.testing.assert_close(outcome(op, arguments, place), want, equal_nan=True)
                except Exception as error:
                    faults.append(f"{op.name} {place} {sample.summary()[:300]}: {error!r:.200}")
                by_rule += not wholes
    return by_rule, faults


@pytest.mark.slow
@pytest.mark.parametrize("group", range(GROUPS))
def test_every_operator_gives_the_values_and_gradients_of_the_whole(group, monkeypatch):
    from torch.testing._internal.common_methods_invocations import op_db

    warnings.simplefilter("ignore")
    by_rule, faults = 0, []
    for op in op_db[group::GROUPS]:
        kinds = op.supported_dtypes("cpu")
        kind = torch.float64 if torch.float64 in kinds else torch.int64
        if kind not in kinds or op.name.startswith(UNDEFINED):
            continue
        tracked = op.supports_autograd and kind.is_floating_point
        samples = list(islice(op.sample_inputs("cpu", kind, requires_grad=tracked), 24))
        has_rule = any(check(op, [each], monkeypatch)[0] for each in samples[:: max(1, len(samples) // 3)])
        count, found = check(op, samples if has_rule else samples[:2], monkeypatch)
        by_rule, faults = by_rule + count, faults + found[:1]
    assert not faults, "\n".join(faults)
    assert by_rule > 1000
