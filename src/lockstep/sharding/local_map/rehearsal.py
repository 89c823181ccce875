"""Checks the claim of `per_shard`, that a function treats each sample alone.

The function runs on copies of a few samples, once whole and once as two shards. The results must agree.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import is_dataclass
from functools import partial

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map

from lockstep import trees
from lockstep.sharding import batch_state, splitting, steps
from lockstep.sharding.communication import collectives
from lockstep.sharding.lifetime import NeedsWhole
from lockstep.sharding.local_map import boundary
from lockstep.sharding.local_map.arguments import Arguments, PerSample, is_rows, map_arguments
from lockstep.sharding.memory import without_repeats
from lockstep.sharding.mesh import Mesh
from lockstep.sharding.tensor import Sharded, version


def rehearse(mesh: Mesh, function: Callable[..., object], arguments: Arguments) -> None:
    """Raise NeedsWhole, on every rank, if the function gives another result on shards. All ranks call this together."""
    # The first shard's samples, so that they fit a device. Two shards need two samples.
    runs = mesh.even(mesh.batch.rows).runs
    rows = runs[0] if runs[0] > 1 else sum(runs[:2])
    first_rows = partial(_copy_first_rows, rows=rows, batch_rows=mesh.batch.rows)
    copies = map_arguments(arguments, mesh.batch.rows, first_rows, _copy_if_sharded)

    own_problem = None
    try:
        want = _run_whole(mesh, function, copies, rows)
        two_shards = Mesh(2, [mesh.device])
        two_shards.batch.model.module = mesh.batch.model.module
        two_shards.batch.rows = rows
        with _without_effects(mesh, rows), steps.stepping(two_shards):
            args = []
            for original, copy in zip(arguments.args, copies.args, strict=True):
                if isinstance(copy, Tensor) and is_rows(original, mesh.batch.rows) and len(copy) != rows:
                    copy = _split_by_sample(two_shards, copy)
                args.append(copy)
            got = boundary.on_shards(two_shards, function, Arguments(tuple(args), copies.kwargs))
            check_same(got, want)
    except NeedsWhole as reason:
        own_problem = str(reason)

    mesh.sync.begin_op()
    for problem in mesh.sync.all_gather_object(own_problem):
        if problem:
            raise NeedsWhole(problem)


def _copy(x: Tensor) -> Tensor:
    """Return a plain copy that is cut off from the graph. It is no leaf, so the function may write to it."""
    return collectives.full_tensor(x).detach().clone().requires_grad_(x.requires_grad).clone()


def _copy_if_sharded(value: object) -> object:
    return _copy(value) if type(value) is Sharded else value


def _copy_first_rows(value: PerSample, rows: int, batch_rows: int) -> object:
    """Return a copy of the first `rows` samples. A tensor may have several rows for each."""
    if not isinstance(value, Tensor):
        return trees.map_leaves(Tensor, _copy, trees.copy_containers(value[:rows]))
    if len(value) != batch_rows:
        assert type(value) is Sharded  # no other tensor of this length is split
        if value.shard_dim != 0 or len(value) % batch_rows != 0:
            raise NeedsWhole("an argument's first dimension is not the samples")
    rows_per_sample = len(value) // batch_rows
    return _copy(value[: rows_per_sample * rows])


def _split_by_sample(mesh: Mesh, x: Tensor) -> Tensor:
    """Shard a tensor that has several rows for each sample. Its length alone would not get it split."""
    by_sample = x.view(mesh.batch.rows, -1, *x.shape[1:])
    return splitting.split(mesh, by_sample).flatten(0, 1)


def _run_whole(mesh: Mesh, function: Callable[..., object], arguments: Arguments, rows: int) -> object:
    """Call the function as one device would."""
    watched = [x for x in tree_leaves(arguments) if isinstance(x, Tensor)]
    watched += mesh.batch.model.module.buffers()
    versions = [version(x) for x in watched]
    with _without_effects(mesh, rows), steps.stepping(Mesh(1, [mesh.device])):
        batch_state.current = None  # so that no layer splits its input
        result = function(*arguments.args, **arguments.kwargs)
        if versions != [version(x) for x in watched]:
            raise NeedsWhole("it changes an argument or a buffer, as BatchNorm does when it trains")
    return result


@contextmanager
def _without_effects(mesh: Mesh, rows: int) -> Iterator[None]:
    """Run on the first `rows` samples, and restore the buffers and the random generators afterwards."""
    buffers = [without_repeats(buffer) for buffer in mesh.batch.model.module.buffers()]
    saved_values = [buffer.clone() for buffer in buffers]
    outer_samples = batch_state.samples
    batch_state.samples = boundary.samples_in(slice(rows))
    gpus = [mesh.device] if mesh.device.type == "cuda" else []
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        batch_state.samples = outer_samples
        for buffer, values in zip(buffers, saved_values, strict=True):
            buffer.data.copy_(values)


def check_same(got: object, want: object) -> None:
    """Raise NeedsWhole unless the shards' joined result is the whole batch's, up to rounding."""
    got_leaves, got_structure = tree_flatten(_as_dicts(got))
    want_leaves, want_structure = tree_flatten(_as_dicts(want))
    if got_structure != want_structure:
        raise NeedsWhole("the shards' results do not join into the form of the whole batch's")
    for got_leaf, want_leaf in zip(got_leaves, want_leaves, strict=True):
        if not _is_close(collectives.full_tensor(got_leaf), want_leaf):
            raise NeedsWhole("its result for some samples depends on the others")


def _as_dicts(value: object) -> object:
    """Turn dataclasses and other libraries' mappings into dicts, so that torch's pytree compares their structure."""

    def opened(leaf: object) -> object:
        if is_dataclass(leaf) and not isinstance(leaf, type):
            return _as_dicts(vars(leaf))
        if isinstance(leaf, Mapping):
            return _as_dicts(dict(leaf))
        return leaf

    return tree_map(opened, value)


def _is_close(got: object, want: object) -> bool:
    if not (isinstance(got, float | Tensor) and isinstance(want, float | Tensor)):
        return type(got) is type(want) and (got == want) is not False  # an array's `==` gives an array
    actual = torch.as_tensor(got).detach()
    expected = torch.as_tensor(want).detach()
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return False
    actual = actual.to(expected.device)
    if not expected.is_floating_point() or not expected.numel():
        return torch.equal(actual, expected)
    largest = expected.nan_to_num(0, 0, 0).abs().max().item()
    tolerance = _relative_tolerance(expected.dtype) * largest + 1e-12
    return torch.allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=True)


def _relative_tolerance(dtype: torch.dtype) -> float:
    """Return the rounding to allow, as a share of the tensor's largest value."""
    is_autocast = torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu")
    if is_autocast or dtype.itemsize < 4:
        return 0.05
    if dtype.itemsize == 4:
        return 1e-3
    return 1e-6
