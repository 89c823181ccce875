"""`lockstep.per_shard`, and the rehearsal that checks its claim."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import is_dataclass, replace
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map

from lockstep.messages import UsageError, notice
from lockstep.sharding import batch_state, steps, transforms
from lockstep.sharding.communication import collectives
from lockstep.sharding.lifetime import NeedsWhole
from lockstep.sharding.lines import user_line
from lockstep.sharding.local_map import boundary
from lockstep.sharding.memory import without_repeats
from lockstep.sharding.mesh import Mesh
from lockstep.sharding.tensor import Sharded, version


class PerShard:
    """What `per_shard` returns. The loaders know a collate function by this class."""

    def __init__(self, function: Callable) -> None:
        self.function = function

    def __get__(self, instance: Any, owner: type) -> "PerShard":
        """So that it can decorate a method."""
        return PerShard(self.function.__get__(instance, owner)) if hasattr(self.function, "__get__") else self

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        mesh, function = batch_state.current, self.function
        if mesh is None or mesh.batch.in_per_shard or mesh.batch.rows < 2 or transforms.are_active(mesh):
            return function(*args, **kwargs)
        # Which arguments are cut is told by their lengths, so each new pattern is rehearsed.
        pattern = tuple(
            tree_leaves(boundary.map_rows(lambda _: True, (args, kwargs), mesh.batch.rows, lambda _: False))
        )
        key = (
            user_line(),
            name_of(function),
            pattern,
            mesh.batch.model.module.training,
            torch.is_grad_enabled(),
        )
        try:
            if key not in mesh.batch.model.verdicts and mesh.rehearse:
                rehearse(mesh, function, (args, kwargs))
            if mesh.batch.model.verdicts.setdefault(key, True):
                return boundary.on_shards(mesh, function, (args, kwargs))
        except NeedsWhole as reason:
            mesh.batch.model.verdicts[key] = False
            give_up(mesh, f"{name_of(function)} at {key[0]}", str(reason))
        return function(*args, **kwargs)


def per_shard(function: Callable) -> Callable:
    """Declare that a function treats each sample alone, so that each device may run it on its own samples.

    It gets plain tensors, and the items of lists, of one shard. Tensors come back as rows, lists end to end, and a
    scalar as a mean over rows. This changes only the speed: a function that looks across samples runs whole.
    """
    return PerShard(function)


def name_of(function: Any) -> str:
    function = getattr(function, "func", function)
    return getattr(function, "__qualname__", type(function).__name__)


def give_up(mesh: Mesh, what: str, reason: str) -> None:
    problem = f"per_shard cannot run {what} on one shard at a time, since {reason}."
    if mesh.strict:
        raise UsageError(f"{problem} Change the function, or call it without per_shard.")
    notice(f"{problem} It runs on the whole batch, which gives the right result more slowly.", once=True)


def rehearse(mesh: Mesh, function: Callable, arguments: Any) -> None:
    """Run the first shard's samples whole and as two shards, on copies, and raise NeedsWhole if that differs."""
    runs = mesh.even(mesh.batch.rows).runs
    rows = runs[0] if runs[0] > 1 else sum(runs[:2])

    def copied(x: Tensor) -> Tensor:
        return collectives.full_tensor(x).detach().clone().requires_grad_(x.requires_grad).clone()

    def first_rows(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return apply_to_collection(x[:rows], Tensor, copied)
        if len(x) != mesh.batch.rows and (x.shard_dim or len(x) % mesh.batch.rows):  # type: ignore[attr-defined]
            raise NeedsWhole("an argument's first dimension is not the samples")
        return copied(x[: len(x) // mesh.batch.rows * rows])

    sample = boundary.map_rows(first_rows, arguments, mesh.batch.rows, lambda x: copied(x) if type(x) is Sharded else x)
    stage, problem = Mesh(2, [mesh.device]), None
    stage.batch.model.module, stage.batch.rows = mesh.batch.model.module, rows

    def halved(original: Any, x: Any) -> Any:
        is_longer = isinstance(original, Tensor) and boundary.is_rows(original, mesh.batch.rows) and len(x) != rows
        return steps.split(stage, x.view(rows, -1, *x.shape[1:])).flatten(0, 1) if is_longer else x

    tensors = [x for x in tree_leaves(sample) if isinstance(x, Tensor)] + list(mesh.batch.model.module.buffers())
    versions = list(map(version, tensors))
    try:
        with _without_effects(mesh, rows), steps.stepping(Mesh(1, [mesh.device])):
            batch_state.current = None
            want = function(*sample[0], **sample[1])
            if versions != list(map(version, tensors)):
                raise NeedsWhole("it changes an argument or a buffer, as BatchNorm does when it trains")
        with _without_effects(mesh, rows), steps.stepping(stage):
            args = [halved(*each) for each in zip(arguments[0], sample[0], strict=True)]
            check_same(boundary.on_shards(stage, function, (args, sample[1])), want)
    except NeedsWhole as reason:
        problem = str(reason)
    mesh.sync.begin_op()
    if problem := next(filter(None, mesh.sync.all_gather_object(problem)), None):
        raise NeedsWhole(problem)


@contextmanager
def _without_effects(mesh: Mesh, rows: int) -> Iterator[None]:
    samples, buffers = (
        batch_state.samples,
        [(each, each.clone()) for each in map(without_repeats, mesh.batch.model.module.buffers())],
    )
    batch_state.samples = samples and replace(samples, indices=samples.indices[:rows])
    try:
        with torch.random.fork_rng([mesh.device] if mesh.device.type == "cuda" else []):
            yield
    finally:
        batch_state.samples = samples
        for buffer, values in buffers:
            buffer.data.copy_(values)


def _as_dicts(value: Any) -> Any:
    """torch's trees know neither dataclasses nor mappings of other libraries."""

    def opened(leaf: Any) -> Any:
        if is_dataclass(leaf) and not isinstance(leaf, type):
            return _as_dicts(vars(leaf))
        return _as_dicts(dict(leaf)) if isinstance(leaf, Mapping) else leaf

    return tree_map(opened, value)


def check_same(got: Any, want: Any) -> None:
    """Up to rounding, which the narrowest dtype among the results sets."""
    (ours, form), (theirs, wanted_form) = tree_flatten(_as_dicts(got)), tree_flatten(_as_dicts(want))
    if form != wanted_form:
        raise NeedsWhole("the shards' results do not join into the form of the whole batch's")
    is_mixed = torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu")
    for one, other in zip(map(collectives.full_tensor, ours), theirs, strict=True):
        if isinstance(other, float | Tensor) and isinstance(one, float | Tensor):
            one, other = torch.as_tensor(one).detach(), torch.as_tensor(other).detach()
            same = one.shape == other.shape and one.dtype == other.dtype
            if same and other.is_floating_point() and other.numel():
                share = 0.05 if is_mixed or other.itemsize < 4 else 1e-3 if other.itemsize == 4 else 1e-6
                size = other.nan_to_num(0, 0, 0).abs().max().item()
                same = torch.allclose(one.to(other.device), other, 0, share * size + 1e-12, equal_nan=True)
            elif same:
                same = torch.equal(one.to(other.device), other)
        else:
            same = type(one) is type(other) and (one == other) is not False
        if not same:
            raise NeedsWhole("its result for some samples depends on the others")
