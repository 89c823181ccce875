"""Runs a function on each local shard's plain tensors, and joins the results.

arguments.py takes the tensors across the boundary on the way in, and outlines.py and joining.py on the way out. For
the backward pass, see Note [One graph on all ranks].
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from lockstep.messages import UsageError
from lockstep.sharding import batch_state
from lockstep.sharding.batch_state import Samples
from lockstep.sharding.lifetime import NeedsWhole
from lockstep.sharding.lines import user_line
from lockstep.sharding.local_map import tying
from lockstep.sharding.local_map.arguments import Arguments, ShardInputs
from lockstep.sharding.local_map.joining import Joiner
from lockstep.sharding.local_map.outlines import Outline, outline
from lockstep.sharding.mesh import Mesh
from lockstep.sharding.tensor import version


@dataclass
class _Report:
    """What a rank tells the others of its calls."""

    outlines: list[Outline] = field(default_factory=list)
    problem: str | None = None  # why the function needs the whole batch
    has_written: bool = False  # to an argument or a buffer
    used_inputs: set[int] = field(default_factory=set)  # indices into `ShardInputs.tensors`
    draws: int = 0  # calls of `lockstep.randn_like`


def on_shards(mesh: Mesh, function: Callable[..., object], arguments: Arguments) -> Any:
    """Call the function for each shard, and return the whole batch's result. All ranks call this together.

    Raises NeedsWhole, on every rank, if the function turns out not to be able to run on a shard.
    """
    inputs = ShardInputs(mesh, arguments)
    first_number = tying.take_sequence_number()
    results: dict[int, list[Tensor]] = {}
    own_report = _run_local_shards(mesh, function, inputs, results, first_number)

    mesh.sync.begin_op(len(inputs.tensors))
    reports = mesh.sync.all_gather_object(own_report)
    _raise_problems(reports)

    used = sorted(set().union(*[report.used_inputs for report in reports]))
    tie = None
    if used:
        used_shards = [shard for index in used for shard in inputs.tensors[index]]
        tie = tying.tie_to(mesh, used_shards, first_number)
    outlines = [each for report in reports for each in report.outlines]
    result = Joiner(mesh, results, tie).join(outlines)
    if batch_state.samples is not None:
        batch_state.samples.draws = max(report.draws for report in reports)
    return result


def _raise_problems(reports: list[_Report]) -> None:
    if any(report.has_written for report in reports):  # too late to run it on the whole batch instead
        raise UsageError(
            f"The function of per_shard at {user_line()} changes an argument or a buffer, as BatchNorm does when it "
            "trains. Call it without per_shard."
        )
    for report in reports:
        if report.problem:
            raise NeedsWhole(report.problem)


def _run_local_shards(
    mesh: Mesh,
    function: Callable[..., object],
    inputs: ShardInputs,
    results: dict[int, list[Tensor]],
    first_number: int,
) -> _Report:
    """Call the function for each local shard that has rows, and put the tensors that it returns into `results`.

    A problem is reported and not raised, since the other ranks must learn of it too.
    """
    watched = [*inputs.argument_shards, *mesh.batch.model.module.buffers()]
    versions = [version(x) for x in watched]
    generators = _default_generators(mesh)
    states = [generator.get_state() for generator in generators]

    report = _Report()
    try:
        for local_index, shard_id in enumerate(mesh.local_ids):
            rows = inputs.partition.runs[shard_id]
            if not rows:
                continue
            args, kwargs = inputs.arguments_for(local_index, shard_id)
            samples = samples_in(inputs.rows_of(shard_id))
            results[shard_id] = []
            with (
                inputs.weights_for(local_index),
                _on_device(mesh, mesh.devices[local_index]),
                _inside_function(mesh, samples),
            ):
                value = outline(function(*args, **kwargs), results[shard_id], with_small=True)
            report.outlines.append(Outline(shard_id, rows, value))
            if samples is not None:
                report.draws = max(report.draws, samples.draws)
        report.used_inputs = tying.used_inputs(list(chain(*results.values())), inputs.tensors, first_number)
    except NeedsWhole as reason:
        report.problem = str(reason)

    for generator, state in zip(generators, states, strict=True):
        if not torch.equal(generator.get_state(), state):
            report.problem = "it draws random numbers, other than by lockstep.randn_like"
            generator.set_state(state)  # so that the call on the whole batch draws what one device would
    report.has_written = versions != [version(x) for x in watched]
    return report


def samples_in(rows: slice) -> Samples | None:
    """Return the running step's samples, narrowed to these rows."""
    samples = batch_state.samples
    if samples is None:
        return None
    return replace(samples, indices=samples.indices[rows])


def _default_generators(mesh: Mesh) -> list[torch.Generator]:
    gpus = [device for device in dict.fromkeys(mesh.devices) if device.type == "cuda"]
    return [torch.default_generator, *(torch.cuda.default_generators[gpu.index] for gpu in gpus)]


@contextmanager
def _inside_function(mesh: Mesh, samples: Samples | None) -> Iterator[None]:
    """Leave the step for a while: the ranks run different code here, so no rule applies."""
    outer_samples = batch_state.samples
    batch_state.samples = samples
    mesh.batch.in_per_shard = True
    mesh.batch.in_step = False
    try:
        with torch.compiler.set_stance("default"):  # these tensors are plain, so code on them can be compiled
            yield
    finally:
        batch_state.samples = outer_samples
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
