"""Runs a function on each shard's plain tensors, as one node for autograd.

Inside, the ranks' graphs may differ, and a shard without rows has none. Outside they must not, or the ranks would start
different collectives. So every input and weight passes through `_Enter`, every result through `_Leave`, and the ranks
agree on which inputs were used anywhere. Those get a gradient on every rank, and the others on none.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, chain
from typing import Any

import numpy as np
import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import CheckpointFunction

from lockstep.messages import UsageError
from lockstep.sharding import batch_state, collectives, views
from lockstep.sharding.joining import Joiner, Outline, outline
from lockstep.sharding.lifetime import NeedsWhole
from lockstep.sharding.lines import user_line
from lockstep.sharding.mesh import Mesh
from lockstep.sharding.tensor import LocalShards, Sharded


@dataclass
class _Column:
    number: int


class _Items(list):
    """A list with an item for each sample."""


def is_rows(value: Any, rows: int) -> bool:
    """Whether an argument is cut. Every shard gets all of any other."""
    if isinstance(value, Tensor):
        is_cut = type(value) is Sharded and value.replicated is None
        return is_cut or (not isinstance(value, nn.Parameter) and value.shape[:1] == (rows,))
    if type(value) not in (list, tuple) or len(value) != rows:
        return False
    return not all(type(item) is Sharded and item.partition is item.partition.mesh.even(rows) for item in value)


def map_rows(function: Callable, arguments: Any, rows: int, other: Callable = lambda x: x) -> Any:
    """Apply `function` to the arguments that are cut, and `other` to the rest."""
    args, kwargs = arguments

    def mapped(value: Any) -> Any:
        return tree_map(
            lambda x: function(x) if is_rows(x, rows) else other(x), value, is_leaf=partial(is_rows, rows=rows)
        )

    return tuple(map(mapped, args)), {key: mapped(value) for key, value in kwargs.items()}


def on_shards(mesh: Mesh, function: Callable, arguments: Any) -> Any:
    """Raises NeedsWhole, on every rank, if the function turns out not to be able to run on a shard."""
    partition, columns = mesh.even(mesh.batch.rows), []
    edges = list(accumulate(partition.runs, initial=0))

    def column(shards: Any) -> Any:
        if type(shards) is not LocalShards:
            return shards
        columns.append(shards)
        return _Column(len(columns) - 1)

    def of_sample(shard_id: int, x: Any) -> Any:
        x = views.refresh_link(x) if type(x) is Sharded and x.link_is_stale else x
        is_owned = type(x) is Sharded and x.partition.extents[shard_id] == x.partition.length
        return column(x.local_shards if is_owned else collectives.local_shards_of(x, None, partition))

    def rows_of(x: Any) -> Any:
        if not isinstance(x, Tensor):
            pairs = zip(partition.owners, x, strict=True)
            return _Items(apply_to_collection(item, Tensor, partial(of_sample, shard_id)) for shard_id, item in pairs)
        x = views.refresh_link(x) if type(x) is Sharded and x.link_is_stale else x
        if len(x) != mesh.batch.rows and (x.shard_dim or not x.partition.in_order):
            raise NeedsWhole("an argument's first dimension is not the samples")
        return column(collectives.local_shards_of(x, 0, partition) if len(x) == mesh.batch.rows else x.local_shards)

    template = map_rows(
        rows_of, arguments, mesh.batch.rows, lambda x: column(collectives.local_shards_of(x, None, partition))
    )
    given = len(columns)
    places = [
        (table, name, column(collectives.replicate(mesh, held)))
        for layer in mesh.batch.model.module.modules()
        for table in (layer._parameters, layer._buffers)
        for name, held in table.items()
        if held is not None and not torch.overrides.has_torch_function_unary(held)  # not a slice under fsdp
        if mesh.spans_devices or (held.requires_grad and torch.is_grad_enabled())
    ]
    tracked = [at for at, shards in enumerate(columns) if shards[0].requires_grad and torch.is_grad_enabled()]
    used: set[int] = set()
    token = None
    if tracked:
        token, *entered = _Enter.apply(mesh, used, *[shard for at in tracked for shard in columns[at]])
        for number, at in enumerate(tracked):
            columns[at] = LocalShards(
                entered[number * len(partition.local_extents) : (number + 1) * len(partition.local_extents)]
            )

    def own(at: int, shard_id: int, x: Any) -> Any:
        if type(x) is _Items:
            return apply_to_collection(x[edges[shard_id] : edges[shard_id + 1]], _Column, partial(own, at, shard_id))
        return columns[x.number][at] if type(x) is _Column else x

    tensors: dict[int, list[Tensor]] = {}
    outlines, problem, samples, draws = [], None, batch_state.samples, 0
    watched = [*(shard for shards in columns[:given] for shard in shards), *mesh.batch.model.module.buffers()]
    versions, generator = list(map(views.version, watched)), _generators(mesh)
    try:
        for at, shard_id in enumerate(mesh.local_ids):
            if partition.runs[shard_id]:
                args, kwargs = tree_map(partial(own, at, shard_id), template)
                own_samples = samples and replace(
                    samples, indices=samples.indices[edges[shard_id] : edges[shard_id + 1]]
                )
                with _inside(
                    mesh, own_samples, [(table, name, columns[place.number][at]) for table, name, place in places]
                ):
                    result = outline(function(*args, **kwargs), tensors.setdefault(shard_id, []), True)
                outlines.append(Outline(shard_id, partition.runs[shard_id], result))
                draws = max(draws, own_samples.draws if own_samples else 0)
        used |= {number // len(partition.local_extents) for number in _inputs_of(list(chain(*tensors.values())), token)}
    except NeedsWhole as error:
        problem = str(error)
    if not all(map(np.array_equal, generator, _generators(mesh))):
        problem = "it draws random numbers, other than by lockstep.randn_like"
        torch.set_rng_state(generator[0])
        for device, state in zip(dict.fromkeys(mesh.devices), generator[1:], strict=False):
            torch.cuda.set_rng_state(state, device)

    mesh.sync.begin_op(len(columns))
    changed = versions != list(map(views.version, watched))
    all_outlines, problems, changes, uses, counts = zip(
        *mesh.sync.all_gather_object((outlines, problem, changed, used, draws)), strict=True
    )
    if any(changes):
        raise UsageError(
            f"The function of per_shard at {user_line()} changes an argument or a buffer, as BatchNorm does when it "
            "trains. Call it without per_shard."
        )
    if any(problems):
        raise NeedsWhole(next(filter(None, problems)))
    used.update(*uses)
    tie = (lambda shard: shard) if token is None else partial(_Leave.apply, token)
    result = Joiner(mesh, tensors, tie).join(list(chain(*all_outlines)))
    if samples:
        samples.draws = max(counts)
    return result


def _generators(mesh: Mesh) -> list[Tensor]:
    on_gpus = [torch.cuda.get_rng_state(device) for device in dict.fromkeys(mesh.devices) if device.type == "cuda"]
    return [torch.get_rng_state(), *on_gpus]


@contextmanager
def _inside(mesh: Mesh, samples: Any, weights: list[tuple]) -> Iterator[None]:
    """As `torch.func.functional_call`, for any function that uses the model."""
    before, outer = [(table, name, table[name]) for table, name, _ in weights], batch_state.samples
    mesh.batch.in_per_shard, mesh.batch.in_step, batch_state.samples = True, False, samples
    try:
        for table, name, value in weights:
            table[name] = value
        with torch.compiler.set_stance("default"):  # these tensors are plain, so they can be compiled for
            yield
    finally:
        mesh.batch.in_per_shard, mesh.batch.in_step, batch_state.samples = False, True, outer
        for table, name, value in before:
            table[name] = value


def _inputs_of(results: list[Tensor], token: Tensor | None) -> set[int]:
    """Which of `_Enter`'s tensors the results were computed from."""
    edges = [(x.grad_fn, x.output_nr) for x in results if x.requires_grad]
    entry: Any = None if token is None else token.grad_fn
    found, seen = set(), set()
    for node, number in edges:
        if node is entry and node is not None:
            found.add(number - 1)
        elif node is None or entry is None or not node.next_functions or node._sequence_nr() < entry._sequence_nr():
            raise NeedsWhole("it uses a tensor with a gradient that is neither an argument nor a weight of the model")
        elif getattr(node, "_forward_cls", None) is CheckpointFunction:
            raise NeedsWhole("it uses activation checkpointing with use_reentrant=True")
        elif node not in seen:
            seen.add(node)
            edges += [edge for edge in node.next_functions if edge[0] is not None]
    return found


class _Enter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, mesh: Mesh, used: set[int], *shards: Tensor) -> tuple:
        ctx.set_materialize_grads(False)
        ctx.mesh, ctx.used, ctx.kinds = mesh, used, [(shard.shape, shard.dtype, shard.device) for shard in shards]
        return torch.zeros(()), *[shard.detach() for shard in shards]

    @staticmethod
    def backward(ctx: Any, _: Any, *gradients: Any) -> tuple:
        ctx.mesh.batch.in_per_shard = False
        results = [
            torch.zeros(shape, dtype=dtype, device=device)
            if each is None and at // len(ctx.mesh.local_ids) in ctx.used
            else each
            for at, (each, (shape, dtype, device)) in enumerate(zip(gradients, ctx.kinds, strict=True))
        ]
        return None, None, *results


class _Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, token: Any, shard: Tensor) -> Tensor:
        ctx.mesh = token.grad_fn.mesh
        return shard.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple:
        ctx.mesh.batch.in_per_shard = True  # a checkpoint may run its layers again, and they must not cut their inputs
        return None, gradient
