"""Runs torch's own samples for its operators with one argument sharded, and compares them with the whole.

python tests/operators.py conv2d  # whether this function has a rule, and whether that is right
"""

import sys
import warnings
from itertools import islice, product

import torch
from engine import sharded, weighted_sum
from torch.utils._pytree import tree_leaves, tree_map_only

from lockstep.sharding import fallback, steps
from lockstep.sharding.communication import collectives
from lockstep.sharding.mesh import Mesh
from lockstep.sharding.tensor import Sharded

RUN_REPLICATED = fallback.run_replicated
# Their results are uninitialised memory, or depend on where a sample lies in its storage.
UNDEFINED = ("empty", "new_empty", "resize", "as_strided", "jiterator")


def partitions(length):
    """Uneven shards; a shard of one row and one of none; and shards that take turns."""
    return [(length - length // 2, length // 2), (1, 0, length - 1), (1, length // 2, length - length // 2 - 1, 0)]


def seed(device):
    """`torch.manual_seed` takes a millisecond, to note its stack for GPUs that may start later."""
    (torch.default_generator if device.type == "cpu" else torch.cuda.default_generators[device.index]).manual_seed(0)


def with_rows(x):
    """Many samples are batches of one, which nothing would shard."""
    if not isinstance(x, torch.Tensor) or x.layout != torch.strided or x.ndim < 3 or len(x) != 1:
        return x
    return torch.cat([x, x.flip(-1), x.flip(-2)]).detach().requires_grad_(x.requires_grad)


def outcome(op, arguments, devices, place=None):
    """The results, and the gradients of a weighted sum of them. `place` says which argument is sharded, and how."""
    leaves = tree_map_only(
        torch.Tensor, lambda x: x.detach().to(devices[0], copy=True).requires_grad_(x.requires_grad), arguments
    )
    inputs = [x for x in tree_leaves(leaves) if isinstance(x, torch.Tensor)]
    mesh = Mesh(3 if place and len(place[2]) == 3 else 2, devices)
    target = inputs[place[0]] if place else None
    replacement = sharded(target, mesh, *place[1:]) if place else None
    first, args, kwargs = tree_map_only(torch.Tensor, lambda x: replacement if x is target else x.clone(), leaves)
    seed(devices[0])
    with steps.stepping(mesh):
        results = tree_map_only(Sharded, collectives.full_tensor, op(first, *args, **kwargs))
        tracked = [y for y in tree_leaves(results) if isinstance(y, torch.Tensor) and y.requires_grad]
        tracked = [y for y in tracked if y.layout == torch.strided and y.is_floating_point()]
        wanted = [x for x in inputs if x.requires_grad]
        loss = sum(map(weighted_sum, tracked))
        gradients = torch.autograd.grad(loss, wanted, materialize_grads=True) if tracked else ()
    return tree_map_only(torch.Tensor, lambda x: (x.get_device(), x.detach().cpu()), (results, gradients))


def check(op, samples, devices, every):
    """Returns how many calls ran by rules alone, and the faults. Of the ways to shard a sample, takes `every` nth."""
    by_rule, faults = 0, []
    for number, sample in enumerate(samples):
        arguments = (with_rows(sample.input), sample.args, sample.kwargs)
        tensors = [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor)]
        if any(x.layout != torch.strided for x in tensors):
            continue
        places = [
            (at, dim, partitions(x.shape[dim])[kind])
            for at, x in enumerate(tensors[:3])
            for dim, kind in product(range(x.ndim), range(3))
            if x.shape[dim] > 1
        ]
        if not places:
            continue
        try:
            want = outcome(op, arguments, devices)
        except (RuntimeError, NotImplementedError, ValueError, IndexError, TypeError):
            continue  # torch has no gradient for it, or cannot take more rows, or the simulator has no kernel
        for place in places[number % every :: every] or places[:1]:
            wholes = []
            fallback.run_replicated = lambda *call, seen=wholes: seen.append(1) or RUN_REPLICATED(*call)
            try:
                torch.testing.assert_close(outcome(op, arguments, devices, place), want, equal_nan=True)
            except Exception as error:
                faults.append(f"{op.name} {place} {sample.summary()[:300]}: {error!r:.200}")
            finally:
                fallback.run_replicated = RUN_REPLICATED
            by_rule += not wholes
    return by_rule, faults


def check_all(group, groups, devices, most_samples=24, every=1):
    """One group of torch's operators."""
    return check_each(all_operators()[group::groups], devices, most_samples, every)


def all_operators():
    from torch.testing._internal.common_methods_invocations import op_db

    return op_db


def check_each(operators, devices, most_samples=24, every=1):
    """One that has no rule gets three samples. Returns what `check` does."""
    warnings.simplefilter("ignore")
    by_rule, faults = 0, []
    for op in operators:
        kinds = op.supported_dtypes(devices[0].type)
        kind = torch.float64 if torch.float64 in kinds else torch.int64
        if kind not in kinds or op.name.startswith(UNDEFINED):
            continue
        tracked = op.supports_autograd and kind.is_floating_point
        samples = list(islice(op.sample_inputs("cpu", kind, requires_grad=tracked), 24))
        samples = samples[:: max(1, -(-len(samples) // most_samples))]
        first = samples[:: max(1, -(-len(samples) // 3))]
        count, found = check(op, first, devices, every)
        if count:
            more, later = check(op, [each for each in samples if not any(each is e for e in first)], devices, every)
            count, found = count + more, found + later
        by_rule, faults = by_rule + count, faults + found[:1]
    return by_rule, faults


def report(name):
    """Print what the samples of one function show, and return whether it has a rule that is right on all of them."""
    chosen = []
    for op in all_operators():
        names = [op.name, *(alias.name for alias in op.aliases)]
        if any(f".{each}".endswith(f".{name}") for each in names):
            chosen.append(op)
    if not chosen:
        print(f"torch has no samples for {name}. Add a case to USES in tests/sharding/test_rows.py.")
        return False
    by_rule, faults = check_each(chosen, [torch.device("cpu")])
    if faults:
        print(f"{name} differs from the whole batch's result:", *faults, sep="\n")
    elif by_rule:
        print(f"{name} has a rule: {by_rule} calls ran on shards, with the whole batch's values and gradients.")
    else:
        print(f"{name} has no rule for torch's samples: every call ran on the whole batch.")
    return bool(by_rule) and not faults


if __name__ == "__main__":
    sys.exit(0 if all([report(name) for name in sys.argv[1:]]) else 1)
