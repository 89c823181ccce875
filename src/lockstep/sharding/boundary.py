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
from lockstep.sharding import moves, views
from lockstep.sharding import world as worlds
from lockstep.sharding.joining import Joiner, Outline, outline
from lockstep.sharding.lifetime import NeedsWhole
from lockstep.sharding.tensor import Parts, Sharded
from lockstep.sharding.world import World, user_line


@dataclass
class _Column:
    number: int


class _Items(list):
    """A list with an item for each sample."""


def is_rows(value: Any, rows: int) -> bool:
    """Whether an argument is cut. Every shard gets all of any other."""
    if isinstance(value, Tensor):
        is_cut = type(value) is Sharded and value.kept is None
        return is_cut or (not isinstance(value, nn.Parameter) and value.shape[:1] == (rows,))
    if type(value) not in (list, tuple) or len(value) != rows:
        return False
    return not all(type(item) is Sharded and item.cut is item.cut.world.even(rows) for item in value)


def map_rows(function: Callable, arguments: Any, rows: int, other: Callable = lambda x: x) -> Any:
    """Apply `function` to the arguments that are cut, and `other` to the rest."""
    args, kwargs = arguments

    def mapped(value: Any) -> Any:
        return tree_map(
            lambda x: function(x) if is_rows(x, rows) else other(x), value, is_leaf=partial(is_rows, rows=rows)
        )

    return tuple(map(mapped, args)), {key: mapped(value) for key, value in kwargs.items()}


def on_shards(world: World, function: Callable, arguments: Any) -> Any:
    """Raises NeedsWhole, on every rank, if the function turns out not to be able to run on a shard."""
    cut, columns = world.even(world.rows), []
    edges = list(accumulate(cut.runs, initial=0))

    def column(parts: Any) -> Any:
        if type(parts) is not Parts:
            return parts
        columns.append(parts)
        return _Column(len(columns) - 1)

    def of_sample(shard: int, x: Any) -> Any:
        x = views.settled(x) if type(x) is Sharded and x.unsettled else x
        is_owned = type(x) is Sharded and x.cut.extents[shard] == x.cut.length
        return column(x.parts if is_owned else moves.parts_of(x, None, cut))

    def rows_of(x: Any) -> Any:
        if not isinstance(x, Tensor):
            pairs = zip(cut.owners, x, strict=True)
            return _Items(apply_to_collection(item, Tensor, partial(of_sample, shard)) for shard, item in pairs)
        x = views.settled(x) if type(x) is Sharded and x.unsettled else x
        if len(x) != world.rows and (x.axis or not x.cut.in_order):
            raise NeedsWhole("an argument's first dimension is not the samples")
        return column(moves.parts_of(x, 0, cut) if len(x) == world.rows else x.parts)

    template = map_rows(rows_of, arguments, world.rows, lambda x: column(moves.parts_of(x, None, cut)))
    given = len(columns)
    places = [
        (table, name, column(moves.spread(world, held)))
        for layer in world.model.modules()
        for table in (layer._parameters, layer._buffers)
        for name, held in table.items()
        if held is not None and not torch.overrides.has_torch_function_unary(held)  # not a slice under fsdp
        if world.copies or (held.requires_grad and torch.is_grad_enabled())
    ]
    tracked = [at for at, parts in enumerate(columns) if parts[0].requires_grad and torch.is_grad_enabled()]
    used: set[int] = set()
    token = None
    if tracked:
        token, *entered = _Enter.apply(world, used, *[part for at in tracked for part in columns[at]])
        for number, at in enumerate(tracked):
            columns[at] = Parts(entered[number * len(cut.own) : (number + 1) * len(cut.own)])

    def own(at: int, shard: int, x: Any) -> Any:
        if type(x) is _Items:
            return apply_to_collection(x[edges[shard] : edges[shard + 1]], _Column, partial(own, at, shard))
        return columns[x.number][at] if type(x) is _Column else x

    tensors: dict[int, list[Tensor]] = {}
    outlines, problem, samples, draws = [], None, worlds.samples, 0
    watched = [*(part for parts in columns[:given] for part in parts), *world.model.buffers()]
    versions, generator = list(map(views.version, watched)), _generators(world)
    try:
        for at, shard in enumerate(world.mine):
            if cut.runs[shard]:
                args, kwargs = tree_map(partial(own, at, shard), template)
                mine = samples and replace(samples, indices=samples.indices[edges[shard] : edges[shard + 1]])
                with _inside(world, mine, [(table, name, columns[place.number][at]) for table, name, place in places]):
                    result = outline(function(*args, **kwargs), tensors.setdefault(shard, []), True)
                outlines.append(Outline(shard, cut.runs[shard], result))
                draws = max(draws, mine.draws if mine else 0)
        used |= {number // len(cut.own) for number in _inputs_of(list(chain(*tensors.values())), token)}
    except NeedsWhole as error:
        problem = str(error)
    if not all(map(np.array_equal, generator, _generators(world))):
        problem = "it draws random numbers, other than by lockstep.randn_like"
        torch.set_rng_state(generator[0])
        for device, state in zip(dict.fromkeys(world.devices), generator[1:], strict=False):
            torch.cuda.set_rng_state(state, device)

    world.origin = len(columns)
    changed = versions != list(map(views.version, watched))
    all_outlines, problems, changes, uses, counts = zip(
        *world.meet((outlines, problem, changed, used, draws)), strict=True
    )
    if any(changes):
        raise UsageError(
            f"The function of per_shard at {user_line()} changes an argument or a buffer, as BatchNorm does when it "
            "trains. Call it without per_shard."
        )
    if any(problems):
        raise NeedsWhole(next(filter(None, problems)))
    used.update(*uses)
    tie = (lambda part: part) if token is None else partial(_Leave.apply, token)
    result = Joiner(world, tensors, tie).join(list(chain(*all_outlines)))
    if samples:
        samples.draws = max(counts)
    return result


def _generators(world: World) -> list[Tensor]:
    on_gpus = [torch.cuda.get_rng_state(device) for device in dict.fromkeys(world.devices) if device.type == "cuda"]
    return [torch.get_rng_state(), *on_gpus]


@contextmanager
def _inside(world: World, samples: Any, weights: list[tuple]) -> Iterator[None]:
    """As `torch.func.functional_call`, for any function that uses the model."""
    before, outer = [(table, name, table[name]) for table, name, _ in weights], worlds.samples
    world.inside, world.in_step, worlds.samples = True, False, samples
    try:
        for table, name, value in weights:
            table[name] = value
        with torch.compiler.set_stance("default"):  # these tensors are plain, so they can be compiled for
            yield
    finally:
        world.inside, world.in_step, worlds.samples = False, True, outer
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
    def forward(ctx: Any, world: World, used: set[int], *parts: Tensor) -> tuple:
        ctx.set_materialize_grads(False)
        ctx.world, ctx.used, ctx.kinds = world, used, [(part.shape, part.dtype, part.device) for part in parts]
        return torch.zeros(()), *[part.detach() for part in parts]

    @staticmethod
    def backward(ctx: Any, _: Any, *gradients: Any) -> tuple:
        ctx.world.inside = False
        results = [
            torch.zeros(shape, dtype=dtype, device=device)
            if each is None and at // len(ctx.world.mine) in ctx.used
            else each
            for at, (each, (shape, dtype, device)) in enumerate(zip(gradients, ctx.kinds, strict=True))
        ]
        return None, None, *results


class _Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, token: Any, part: Tensor) -> Tensor:
        ctx.world = token.grad_fn.world
        return part.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple:
        ctx.world.inside = True  # a checkpoint may run its layers again, and they must not cut their inputs
        return None, gradient
