"""Runs a function on each shard's plain tensors, as one piece of autograd's graph.

Inside, the ranks' graphs may differ, and a shard without rows has none. Outside they must not, or the ranks would start
different collectives. So the ranks agree on which inputs and weights were used anywhere, and `_Tie` makes every result
depend on those. They get a gradient on every rank, and the others on none.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, chain
from typing import Any, NamedTuple

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import CheckpointFunction

from lockstep.messages import UsageError
from lockstep.sharding import batch_state, views
from lockstep.sharding.batch_state import Samples
from lockstep.sharding.communication import collectives
from lockstep.sharding.lifetime import NeedsWhole
from lockstep.sharding.lines import user_line
from lockstep.sharding.local_map.joining import Joiner, Outline, outline
from lockstep.sharding.mesh import Mesh
from lockstep.sharding.tensor import Context, LocalShards, Sharded, version

Arguments = tuple[tuple | list, dict]


def is_rows(value: object, rows: int) -> bool:
    """Whether an argument is split. Every shard gets all of any other."""
    if isinstance(value, Tensor):
        is_split = type(value) is Sharded and value.replicated is None
        return is_split or (not isinstance(value, nn.Parameter) and value.shape[:1] == (rows,))
    if not (type(value) is list or type(value) is tuple) or len(value) != rows:
        return False
    return not all(type(item) is Sharded and item.partition is item.partition.mesh.even(rows) for item in value)


def map_rows(function: Callable, arguments: Arguments, rows: int, other: Callable = lambda x: x) -> Arguments:
    """Apply `function` to the arguments that are split, and `other` to the rest."""
    args, kwargs = arguments

    def mapped(value: object) -> object:
        return tree_map(
            lambda x: function(x) if is_rows(x, rows) else other(x), value, is_leaf=partial(is_rows, rows=rows)
        )

    return tuple(map(mapped, args)), {key: mapped(value) for key, value in kwargs.items()}


@dataclass
class _Column:
    """Stands for a tensor, of which each local shard gets its own."""

    shards: LocalShards


class _Items(list):
    """A list with an item for each sample."""


class _Inputs:
    """A call's arguments and the model's weights, for each local shard."""

    def __init__(self, mesh: Mesh, arguments: Arguments) -> None:
        self.partition = mesh.even(mesh.batch.rows)
        self.edges = list(accumulate(self.partition.runs, initial=0))
        self.columns: list[LocalShards] = []
        self._template = map_rows(self._split, arguments, mesh.batch.rows, self._replicate)
        self.of_arguments = list(chain(*self.columns))
        self._weights: list[tuple[dict, str, _Column]] = [
            (table, name, self._replicate(held))
            for layer in mesh.batch.model.module.modules()
            for table in (layer._parameters, layer._buffers)
            for name, held in table.items()
            if held is not None and _is_plain(held)  # not a slice under fsdp
            if mesh.spans_devices or (held.requires_grad and torch.is_grad_enabled())
        ]

    def rows_of(self, shard_id: int) -> slice:
        return slice(self.edges[shard_id], self.edges[shard_id + 1])

    def arguments_for(self, at: int, shard_id: int) -> Arguments:
        def own(x: object) -> object:
            if type(x) is _Items:
                return apply_to_collection(x[self.rows_of(shard_id)], _Column, lambda column: column.shards[at])
            return x.shards[at] if type(x) is _Column else x

        return tree_map(own, self._template)

    @contextmanager
    def weights_for(self, at: int) -> Iterator[None]:
        """As `torch.func.functional_call`, for any function that uses the model."""
        before = [(table, name, table[name]) for table, name, _ in self._weights]
        try:
            for table, name, column in self._weights:
                table[name] = column.shards[at]
            yield
        finally:
            for table, name, value in before:
                table[name] = value

    def _column(self, shards: Any) -> Any:
        if type(shards) is not LocalShards:
            return shards
        self.columns.append(shards)
        return _Column(shards)

    def _replicate(self, x: object) -> Any:
        return self._column(collectives.local_shards_of(x, None, self.partition))

    def _split(self, x: Any) -> Any:
        if not isinstance(x, Tensor):
            pairs = zip(self.partition.owners, x, strict=True)
            return _Items(apply_to_collection(item, Tensor, self._of_sample, shard_id) for shard_id, item in pairs)
        x = _linked(x)
        if len(x) == self.partition.length:
            return self._column(collectives.local_shards_of(x, 0, self.partition))
        if type(x) is not Sharded or x.shard_dim or not x.partition.in_order:
            raise NeedsWhole("an argument's first dimension is not the samples")
        return self._column(x.local_shards)

    def _of_sample(self, x: Tensor, shard_id: int) -> Any:
        x = _linked(x)
        if type(x) is Sharded and x.partition.extents[shard_id] == x.partition.length:
            return self._column(x.local_shards)
        return self._replicate(x)


def _is_plain(x: Tensor) -> bool:
    return type(x) is Tensor or type(x).__torch_function__ is nn.Parameter.__torch_function__


def _linked(x: Tensor) -> Tensor:
    return views.refresh_link(x) if type(x) is Sharded and x.link_is_stale else x


class _Report(NamedTuple):
    """What a rank tells the others of its calls."""

    outlines: list[Outline]
    problem: str | None  # why the function needs the whole batch
    has_written: bool
    used: set[int]  # the columns that the results were computed from
    draws: int  # calls of `lockstep.randn_like`


def on_shards(mesh: Mesh, function: Callable, arguments: Arguments) -> Any:
    """Raises NeedsWhole, on every rank, if the function turns out not to be able to run on a shard."""
    inputs = _Inputs(mesh, arguments)
    first_number = _take_sequence_number()
    tensors: dict[int, list[Tensor]] = {}  # of the results, by shard
    own = _run(mesh, function, inputs, tensors, first_number)

    mesh.sync.begin_op(len(inputs.columns))
    reports = mesh.sync.all_gather_object(own)
    if any(report.has_written for report in reports):
        raise UsageError(
            f"The function of per_shard at {user_line()} changes an argument or a buffer, as BatchNorm does when it "
            "trains. Call it without per_shard."
        )
    if problems := [report.problem for report in reports if report.problem]:
        raise NeedsWhole(problems[0])

    joiner = Joiner(mesh, tensors)
    if used := sorted(set().union(*[report.used for report in reports])):
        token = _Tie.apply(mesh, *[shard for number in used for shard in inputs.columns[number]])
        token.grad_fn._set_sequence_nr(first_number)  # so that it runs after all of the function's own nodes
        joiner.tie = partial(_Leave.apply, token)
    result = joiner.join([each for report in reports for each in report.outlines])
    if batch_state.samples:
        batch_state.samples.draws = max(report.draws for report in reports)
    return result


def _run(mesh: Mesh, function: Callable, inputs: _Inputs, tensors: dict[int, list[Tensor]], first: int) -> _Report:
    """Call the function for each local shard that has rows. `first` is below the numbers of the nodes that it makes."""
    watched = [*inputs.of_arguments, *mesh.batch.model.module.buffers()]
    versions = list(map(version, watched))
    generators = _generators(mesh)
    states = [generator.get_state() for generator in generators]
    outlines = []
    problem = None
    used: set[int] = set()
    draws = 0
    try:
        for at, shard_id in enumerate(mesh.local_ids):
            rows = inputs.partition.runs[shard_id]
            if not rows:
                continue
            args, kwargs = inputs.arguments_for(at, shard_id)
            samples = batch_state.samples
            samples = samples and replace(samples, indices=samples.indices[inputs.rows_of(shard_id)])
            with inputs.weights_for(at), _on_device(mesh, mesh.devices[at]), _inside(mesh, samples):
                result = outline(function(*args, **kwargs), tensors.setdefault(shard_id, []), True)
            outlines.append(Outline(shard_id, rows, result))
            draws = max(draws, samples.draws if samples else 0)
        used = _columns_behind(list(chain(*tensors.values())), inputs.columns, first)
    except NeedsWhole as error:
        problem = str(error)
    for generator, state in zip(generators, states, strict=True):
        if not torch.equal(generator.get_state(), state):
            problem = "it draws random numbers, other than by lockstep.randn_like"
            generator.set_state(state)
    return _Report(outlines, problem, versions != list(map(version, watched)), used, draws)


def _generators(mesh: Mesh) -> list[torch.Generator]:
    gpus = [device for device in dict.fromkeys(mesh.devices) if device.type == "cuda"]
    return [torch.default_generator, *(torch.cuda.default_generators[gpu.index] for gpu in gpus)]


@contextmanager
def _inside(mesh: Mesh, samples: Samples | None) -> Iterator[None]:
    outer = batch_state.samples
    batch_state.samples = samples
    mesh.batch.in_per_shard = True
    mesh.batch.in_step = False
    try:
        with torch.compiler.set_stance("default"):  # these tensors are plain, so they can be compiled for
            yield
    finally:
        batch_state.samples = outer
        mesh.batch.in_per_shard = False
        mesh.batch.in_step = True


@contextmanager
def _on_device(mesh: Mesh, device: torch.device) -> Iterator[None]:
    """Under dp, make a shard's device the current GPU, and the `device` of LightningModules and metrics."""
    if device == mesh.device:
        yield
        return
    with ExitStack() as undo:
        if device.type == "cuda":
            undo.enter_context(torch.cuda.device(device))
        for layer in mesh.batch.model.module.modules():
            if vars(layer).get("_device") == mesh.device:
                undo.callback(vars(layer).update, _device=mesh.device)
                vars(layer).update(_device=device)
        if torch._C._autograd._top_saved_tensors_default_hooks(True) is None:
            # A checkpoint would run its layers again in the backward pass, with the first device's weights.
            undo.enter_context(torch.autograd.graph.disable_saved_tensors_hooks("it uses activation checkpointing"))
        try:
            yield
        except RuntimeError as error:
            # It has run on the first device. If it is a bug after all, the whole batch will meet it again.
            said = str(error).partition("\n")[0]
            raise NeedsWhole(f"it fails on {device}, where only its arguments and weights are ({said})") from error


def _take_sequence_number() -> int:
    """Autograd numbers its nodes as they are made. This is a number that no node of any graph has."""
    with torch.inference_mode(False), torch.enable_grad():
        node = torch.zeros((), requires_grad=True, device="cpu").clone().grad_fn
    return node._sequence_nr()  # type: ignore[union-attr]


def _columns_behind(results: list[Tensor], columns: list[LocalShards], first: int) -> set[int]:
    """The numbers of the columns that the results were computed from, with a gradient."""
    entries = {
        (shard.grad_fn, shard.output_nr): number
        for number, shards in enumerate(columns)
        for shard in shards
        if shard.grad_fn is not None
    }
    edges: list[tuple] = [(x.grad_fn, x.output_nr) for x in results if x.requires_grad]
    found = set()
    seen = set()
    for edge in edges:
        node = edge[0]
        if edge in entries:
            found.add(entries[edge])
        elif node is None or not node.next_functions or node._sequence_nr() < first:
            raise NeedsWhole("it uses a tensor with a gradient that is neither an argument nor a weight of the model")
        elif getattr(node, "_forward_cls", None) is CheckpointFunction:
            raise NeedsWhole("it uses activation checkpointing with use_reentrant=True")
        elif node not in seen:
            seen.add(node)
            edges += [each for each in node.next_functions if each[0] is not None]
    return found


class _Tie(torch.autograd.Function):
    """Gives each input a gradient of zeros, to which the function's own nodes add theirs."""

    @staticmethod
    def forward(ctx: Context, mesh: Mesh, *shards: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.mesh = mesh
        ctx.kinds = [(shard.shape, shard.dtype, shard.device) for shard in shards]
        return torch.zeros((), device="cpu")

    @staticmethod
    def backward(ctx: Context, _: None) -> tuple:
        ctx.mesh.batch.in_per_shard = False
        return None, *[torch.zeros(shape, dtype=dtype, device=device) for shape, dtype, device in ctx.kinds]


class _Leave(torch.autograd.Function):
    """Makes a result depend on `_Tie`'s token."""

    @staticmethod
    def forward(ctx: Context, token: Tensor, shard: Tensor) -> Tensor:
        ctx.tie = token.grad_fn
        return shard.detach()

    @staticmethod
    def backward(ctx: Context, gradient: Tensor) -> tuple:
        # Until `_Tie` has run, a checkpoint may run the function's layers again, and they must not split their input.
        ctx.tie.mesh.batch.in_per_shard = torch._C._will_engine_execute_node(ctx.tie)
        return None, gradient
